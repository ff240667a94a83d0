"""Command-line arguments that describe problems and chips."""

import argparse
import contextlib
import math
import re
from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.cli.terminal import Report
from mlx_steelkit.core.chips import Chip, local_chip, parse_chip
from mlx_steelkit.core.dtypes import canonical_dtype_name
from mlx_steelkit.core.operands import ITEM_BYTES, Shape
from mlx_steelkit.core.quantized import FORMATS, Format, format_of
from mlx_steelkit.families import FAMILIES
from mlx_steelkit.integrations import models
from mlx_steelkit.integrations.patching import patch
from mlx_steelkit.runtime.context import explain
from mlx_steelkit.runtime.family import Family, Option
from mlx_steelkit.runtime.plan import Plan, Problem
from mlx_steelkit.runtime.registry import family_of

_OPS = {op: family for family in FAMILIES for op in family.ops}
_SHAPE_HELP = ". ".join(["MxNxK or BxMxNxK", *(each.shape_help for each in FAMILIES if each.ops)])
_CHIP_HELP = "such as m3-max, 'M3 Max' or h100 (default: this machine's)"


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text.strip()) or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2^31 - 1")
    return int(text)


def positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def counts(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]


def shape(text: str) -> tuple[int, ...]:
    parts = re.split("[xX\N{MULTIPLICATION SIGN}]", text)
    if len(parts) not in (3, 4):
        raise argparse.ArgumentTypeError(f"{text!r} is not MxNxK or BxMxNxK, such as 16x4096x4096")
    return tuple(map(count, parts))


def _shape_not_op(text: str) -> tuple[int, ...]:
    if text in _OPS:
        raise argparse.ArgumentTypeError(f"this command takes the op as a flag: --op {text}")
    return shape(text)


def add_one_problem(
    parser: argparse.ArgumentParser, optional: bool = False, chip_help: str = _CHIP_HELP
) -> None:
    """For commands that plan, and so work for any chip from any machine."""
    nargs = "?" if optional else None
    parser.add_argument("op", choices=_OPS, nargs=nargs, metavar="OP", help="%(choices)s")
    parser.add_argument("shape", type=shape, nargs=nargs, metavar="SHAPE", help=_SHAPE_HELP)
    _add_options(parser)
    parser.add_argument("--chip", help=chip_help)
    parser.add_argument("--macos", help="such as 26.2 (default: this machine's, or 26.2)")


def add_many_problems(parser: argparse.ArgumentParser, model_help: str, rows_help: str) -> None:
    """For commands that measure on this machine."""
    parser.add_argument("shapes", type=_shape_not_op, nargs="*", metavar="SHAPE", help=_SHAPE_HELP)
    parser.add_argument(
        "--op", choices=_OPS, default="linear", metavar="OP", help="%(choices)s (default: linear)"
    )
    _add_options(parser)
    parser.add_argument("--model", help=f"{model_help}: a hub name or a folder")
    parser.add_argument("--rows", type=counts, metavar="M,M,...", help=rows_help)


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        type=canonical_dtype_name,
        choices=ITEM_BYTES,
        help="or bf16, fp16 or fp32 (default: bfloat16, or a model's own)",
    )
    add_format(parser)
    for family in FAMILIES:
        group = parser.add_argument_group(family.name)
        for option in family.options:
            if option.type is bool:
                group.add_argument(_flag(option), action="store_true", help=option.help)
            else:
                kind = count if option.type is int else positive_number
                group.add_argument(
                    _flag(option), type=kind, metavar=option.metavar, help=option.help
                )


def _flag(option: Option) -> str:
    return "--" + option.name.replace("_", "-")


def add_format(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("quantized weights", "As in mx.quantize, with its defaults.")
    for flag, values in (
        ("--bits", [each.bits for each in FORMATS]),
        ("--group-size", [each.group for each in FORMATS]),
    ):
        group.add_argument(flag, type=int, choices=sorted(set(values)))
    group.add_argument("--mode", choices=sorted({each.mode for each in FORMATS}))


def named_format(arguments: argparse.Namespace) -> Format | None:
    if not (arguments.mode or arguments.bits or arguments.group_size):
        return None
    return format_of("quantize", arguments.mode or "affine", arguments.bits, arguments.group_size)


def named_family(arguments: argparse.Namespace) -> Family:
    return _OPS[arguments.op]


def one_problem(arguments: argparse.Namespace, sizes: Shape | None = None) -> Problem:
    op, chosen, given = arguments.op, named_family(arguments), {}
    for family in FAMILIES:
        for option in family.options:
            if value := getattr(arguments, option.name):
                if family is not chosen:
                    raise ValueError(f"{_flag(option)} goes with {family.name}, not {op}")
                given[option.name] = value
    format = named_format(arguments)
    dtype = arguments.dtype or "bfloat16"
    return chosen.example(op, sizes or arguments.shape, dtype, format, **given)


def problem_flags(arguments: argparse.Namespace) -> list[str]:
    """Those of the given flags that describe one op, and so cannot describe a whole model."""
    options = (option for family in FAMILIES for option in family.options)
    return [_flag(option) for option in options if getattr(arguments, option.name)]


def convert(model: nn.Module, arguments: argparse.Namespace) -> None:
    """Lazily, to the dtype and the format that the flags name."""
    if arguments.dtype:
        models.cast(model, arguments.dtype)
    if format := named_format(arguments):
        models.quantize(model, format)


def many_problems(arguments: argparse.Namespace, fused: bool = False) -> list[Problem]:
    """If `fused`, a model also gives the problems that it poses once it is patched."""
    found = [one_problem(arguments, sizes) for sizes in arguments.shapes]
    if arguments.model is not None:
        model, counts = _model(arguments), arguments.rows or (1, 16, 512)
        found += _layers(model, counts, arguments.lora or 0)
        found += _fused(model, counts) if fused else []
    elif arguments.rows:
        raise ValueError("--rows goes with --model. A shape has its own rows, as M in MxNxK")
    return list(dict.fromkeys(found))


def _model(arguments: argparse.Namespace) -> nn.Module:
    unused = [flag for flag in problem_flags(arguments) if flag != "--lora"]
    unused += [f"--op {arguments.op}"] * (arguments.op != "linear")
    if unused and not arguments.shapes:
        raise ValueError(f"{unused[0]} describes a shape, and does not apply to --model's layers")
    model = models.load_weights(models.locate(arguments.model))
    convert(model, arguments)
    if not models.linear_layers(model):
        raise ValueError(f"{arguments.model} has no linear layers")
    return model


def _layers(model: nn.Module, counts: Sequence[int], lora: int) -> list[Problem]:
    return [
        _OPS["linear"].example("linear", (rows, n, k), dtype, format, bias=bias, lora=lora)
        for n, k, dtype, bias, format in models.linear_layers(model)
        for rows in counts
    ]


def _fused(model: nn.Module, counts: Sequence[int]) -> list[Problem]:
    """Those that have tiles to tune, from dry runs."""
    patch(model)
    plans = [plan for rows in counts for plan in explain(model, mx.zeros((1, rows), mx.int32))]
    return [
        plan.problem
        for plan in plans
        if (family := family_of(plan.problem)).tunable_loops
        and plan.chip
        and not family.why_unsupported(plan.problem, plan.chip)
    ]


def named_chip(arguments: argparse.Namespace) -> Chip:
    if arguments.chip is not None:
        return parse_chip(arguments.chip, arguments.macos)
    chip = local_chip()
    if chip is None:
        raise ValueError("this machine has no Apple or Hopper GPU: name one, as in --chip m3-max")
    return chip if arguments.macos is None else parse_chip(chip.name, arguments.macos)


def plan_report(plan: Plan) -> Report:
    return {
        "op": plan.op,
        "problem": str(plan.problem),
        "extras": plan.problem.extras,
        "chip": plan.chip.name if plan.chip else None,
        "layer": plan.layer,
        "kernel": plan.kernel,
        "loop": plan.loop,
        "tile": plan.tile._asdict() if plan.tile else None,
        "parts": plan.parts,
        "reason": plan.reason,
    }
