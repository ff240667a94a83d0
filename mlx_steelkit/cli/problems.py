"""Command-line arguments that describe problems and chips."""

import argparse
import contextlib
import math
import re

import mlx.core as mx

from mlx_steelkit.cli.terminal import Report
from mlx_steelkit.core.chips import MLX_VERSION, Chip, local_chip, parse_chip
from mlx_steelkit.core.dtypes import canonical_dtype_name
from mlx_steelkit.core.operands import ITEM_BYTES
from mlx_steelkit.core.quantized import FORMATS, Format, format_of
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.gemm.examples import OPS, problem
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.integrations import models
from mlx_steelkit.runtime.plan import Plan

_SHAPE_HELP = (
    "MxNxK for (M, K) @ (K, N), or BxMxNxK for a batch of B, or B experts or segments. "
    "Attention has M queries, N keys and a head dim of K"
)
_CHIP_HELP = "such as m3-max, 'M3 Max' or h100 (default: this machine's)"
_OPS = (*OPS, "attention")
_ATTENTION_FLAGS = ("heads", "kv_heads", "causal", "window", "softcap")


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


def add_one_problem(
    parser: argparse.ArgumentParser, optional: bool = False, chip_help: str = _CHIP_HELP
) -> None:
    """For commands that plan, and so work for any chip from any machine."""
    nargs = "?" if optional else None
    parser.add_argument("op", choices=_OPS, nargs=nargs)
    parser.add_argument("shape", type=shape, nargs=nargs, help=_SHAPE_HELP)
    _add_options(parser)
    parser.add_argument("--chip", help=chip_help)
    parser.add_argument("--macos", help="such as 26.2 (default: this machine's, or 26.2)")


def add_many_problems(parser: argparse.ArgumentParser) -> None:
    """For commands that measure on this machine."""
    parser.add_argument("shapes", type=shape, nargs="*", metavar="SHAPE", help=_SHAPE_HELP)
    parser.add_argument("--op", choices=_OPS, default="linear", help="(default: %(default)s)")
    _add_options(parser)
    parser.add_argument("--model", help="also this model's linear layers: a hub name or a folder")
    parser.add_argument(
        "--rows",
        type=counts,
        default=[1, 16, 512],
        metavar="M,M,...",
        help="token counts for --model (default: 1,16,512)",
    )


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        type=canonical_dtype_name,
        choices=ITEM_BYTES,
        default="bfloat16",
        help="or bf16, fp16 or fp32 (default: %(default)s)",
    )
    parser.add_argument("--bias", action="store_true", help="give linear or gated_linear a bias")
    parser.add_argument(
        "--lora", type=count, default=0, metavar="RANK", help="give them a low-rank update"
    )
    add_format(parser).add_argument(
        "--untransposed",
        action="store_true",
        help="transpose=False, for quantized_matmul and gather_qmm",
    )
    group = parser.add_argument_group("attention", "A format is that of its keys and values.")
    group.add_argument("--heads", type=count, help="(default: 32)")
    group.add_argument("--kv-heads", type=count, help="(default: a quarter as many)")
    group.add_argument("--causal", action="store_true")
    group.add_argument("--window", type=count, metavar="SIZE")
    group.add_argument("--softcap", type=positive_number, metavar="CAP")


def add_format(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("quantized weights", "As in mx.quantize, with its defaults.")
    for flag, values in (
        ("--bits", [each.bits for each in FORMATS]),
        ("--group-size", [each.group for each in FORMATS]),
    ):
        group.add_argument(flag, type=int, choices=sorted(set(values)))
    group.add_argument("--mode", choices=sorted({each.mode for each in FORMATS}))
    return group


def named_format(arguments: argparse.Namespace) -> Format | None:
    if not (arguments.mode or arguments.bits or arguments.group_size):
        return None
    return format_of("quantize", arguments.mode or "affine", arguments.bits, arguments.group_size)


def one_problem(
    arguments: argparse.Namespace, sizes: tuple[int, ...] | None = None
) -> Gemm | Attention:
    if arguments.op == "attention":
        return _attention(arguments, sizes or arguments.shape)
    for flag in _ATTENTION_FLAGS:
        if getattr(arguments, flag):
            raise ValueError(f"--{flag.replace('_', '-')} goes with attention, not {arguments.op}")
    return problem(
        arguments.op,
        sizes or arguments.shape,
        arguments.dtype,
        arguments.bias,
        format=named_format(arguments),
        transposed=not arguments.untransposed,
        rank=arguments.lora,
    )


def _attention(arguments: argparse.Namespace, sizes: tuple[int, ...]) -> Attention:
    for flag in ("bias", "lora", "untransposed"):
        if getattr(arguments, flag):
            raise ValueError(f"--{flag} does not go with attention")
    batch, queries, keys, dim = (1, *sizes)[-4:]
    heads, format = arguments.heads or 32, named_format(arguments)
    kv_heads = arguments.kv_heads or heads // math.gcd(heads, 4)
    if heads % kv_heads:
        raise ValueError(f"{heads} heads are not a multiple of --kv-heads {kv_heads}")
    if format and dim % format.group:
        raise ValueError(f"in {format}, the dim must be a multiple of {format.group}, not {dim}")
    return Attention(
        *("scaled_dot_product_attention", batch, heads, kv_heads, queries, keys, dim, dim),
        *(arguments.dtype, dim**-0.5, 0, format, format),
        causal=arguments.causal,
        window=arguments.window or 0,
        softcap=float(arguments.softcap or 0),
    )


def many_problems(arguments: argparse.Namespace) -> list[Gemm | Attention]:
    found = [one_problem(arguments, sizes) for sizes in arguments.shapes]
    if arguments.model is not None:
        wanted = named_format(arguments)
        model, _ = models.load(arguments.model, lazy=True)
        if wanted:
            models.quantize(model, wanted)
        layers = models.linear_layers(model)
        if not layers:
            raise ValueError(f"{arguments.model} has no linear layers")
        found += [
            problem("linear", (rows, n, k), dtype, bias, format=format, rank=arguments.lora)
            for n, k, dtype, bias, format in layers
            for rows in arguments.rows
        ]
    return list(dict.fromkeys(found))


def named_chip(arguments: argparse.Namespace) -> Chip:
    if arguments.chip is not None:
        return parse_chip(arguments.chip, arguments.macos)
    chip = local_chip()
    if chip is None:
        raise ValueError("this machine has no Apple or Hopper GPU: name one, as in --chip m3-max")
    return chip if arguments.macos is None else parse_chip(chip.name, arguments.macos)


def measurable_chip() -> Chip:
    chip = local_chip()
    if chip is None:
        raise RuntimeError(
            "timing needs an Apple or Hopper GPU, and this machine has neither. The simulator's "
            "speed says nothing about a GPU's."
        )
    return chip


def hardware(chip: Chip) -> str:
    return f"{mx.device_info().get('device_name', chip.name)}, MLX {MLX_VERSION}"


def extras(problem: Gemm | Attention) -> list[str]:
    """What sets a kernel apart, and its op, sizes and format do not show."""
    has: dict[str, object]
    if isinstance(problem, Attention):
        has = {name: getattr(problem, name) for name in ("causal", "window", "softcap", "mask")}
        has["traced"] = problem.score or problem.test
    else:
        has = {
            "untransposed": problem.format and not problem.weight,
            "lora": any(problem.low_ranks),
            "traced": problem.program and not problem.gated,
        }
    return [name for name, present in has.items() if present]


def label(problem: Gemm | Attention) -> str:
    op = "attention" if isinstance(problem, Attention) else problem.op
    return ", ".join([f"{op} {problem}", *extras(problem)])


def plan_report(plan: Plan) -> Report:
    return {
        "op": plan.op,
        "problem": str(plan.problem),
        "extras": extras(plan.problem),
        "chip": plan.chip.name if plan.chip else None,
        "layer": plan.layer,
        "kernel": plan.kernel,
        "loop": plan.loop,
        "tile": plan.tile._asdict() if plan.tile else None,
        "parts": plan.parts,
        "reason": plan.reason,
    }
