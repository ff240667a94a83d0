"""Time kit kernels beside stock MLX on this machine.

Each result is verified first. Times are wall clock for each call, with many calls in flight: the
median of rounds in which kit and stock take turns.
"""

import argparse
import math
from dataclasses import replace

import mlx.core as mx

from mlx_steelkit.cli import problems
from mlx_steelkit.cli.terminal import Report, Terminal
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.families.attention import route
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.gemm import compare, trials
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.families.gemm.product import as_function
from mlx_steelkit.runtime import routing, timing
from mlx_steelkit.runtime.plan import Plan

# Decoding, batched decoding and prefill of an 8B model's layers, and a long thin product.
_DEFAULT_SHAPES = (
    (1, 4096, 4096),
    (16, 4096, 4096),
    (512, 4096, 4096),
    (2048, 14336, 4096),
    (4096, 4096, 4096),
    (64, 64, 262144),
)
_ATTENTION_SHAPES = ((1, 32768, 128), (512, 4096, 128), (4096, 4096, 128))
_VERIFIED_QUERIES = 64
_BAR_WIDTH = 48

configure = problems.add_many_problems


def run(arguments: argparse.Namespace, terminal: Terminal) -> Report:
    chip = problems.measurable_chip()
    if not arguments.shapes and arguments.model is None:
        arguments.shapes = _ATTENTION_SHAPES if arguments.op == "attention" else _DEFAULT_SHAPES
    wanted = problems.many_problems(arguments)
    rows = []
    with terminal.progress("timing", len(wanted)) as step:
        for problem in wanted:
            step(problems.label(problem))
            rows.append(_measure(problem, chip))
            mx.clear_cache()

    timed = [row for row in rows if "error" not in row]
    terminal.say(problems.hardware(chip) + "\n")
    terminal.table(
        ("problem", "kernel", "kit us", "stock us", "kit TFLOP/s", "speed-up"),
        (
            (
                f"{row['op']} {row['problem']}",
                f"{row['layer']} {row['kernel']}",
                *(f"{row[key]:.1f}" for key in ("kit_us", "stock_us", "kit_tflops")),
                f"{row['speedup']:.2f}",
            )
            for row in timed
        ),
    )
    if timed:
        terminal.say("\nSpeed-up over stock (| marks parity)\n" + _chart(timed))
    for row in rows:
        if "error" in row:
            terminal.say("\n{op} {problem} failed: {error}".format(**row))
    return {"ok": len(timed) == len(rows), "hardware": problems.hardware(chip), "rows": rows}


def _measure(problem: Gemm | Attention, chip: Chip) -> Report:
    try:
        plan = routing.foresee(problem, chip, "kit")
        is_product = isinstance(problem, Gemm)
        build, verified = (as_function, _product) if is_product else (route.as_function, _attention)
        arguments, flops = verified(plan)
        functions = {"kit": build(plan), "stock": build(plan.as_stock("the baseline"))}
        seconds = timing.in_turns(functions, arguments, rounds=15)
    except (RuntimeError, ValueError) as error:
        return {"op": problem.op, "problem": str(problem), "error": str(error)}
    return problems.plan_report(plan) | {
        "kit_us": 1e6 * seconds["kit"],
        "stock_us": 1e6 * seconds["stock"],
        "kit_tflops": 1e-12 * flops / seconds["kit"],
        "speedup": seconds["stock"] / seconds["kit"],
    }


def _product(plan: Plan[Gemm]) -> tuple[timing.Arguments, int]:
    """Operands on which the plan is right, and its FLOPs."""
    problem = plan.problem
    trials.require_room(problem)
    arguments = trials.fresh_arguments(plan)
    for arrays in arguments[:2]:
        if wrong := compare.count_wrong(problem, as_function(plan)(*arrays), arrays):
            raise RuntimeError(f"{wrong} of {problem.outputs} results differ from stock")
    named = zip(problem.operands(), arguments[0], strict=True)
    live = math.prod(float(x.astype(mx.bool_).mean()) for role, x in named if "mask" in role)
    return arguments, round(live * problem.flops)


def _attention(plan: Plan[Attention]) -> tuple[timing.Arguments, int]:
    """Likewise. Only the last queries are verified, which bounds the reference's memory."""
    from mlx_steelkit.families.attention import (
        check,  # they need NumPy
        samples,  # they need NumPy
    )

    problem = plan.problem
    trials.require_bytes(2 * samples.footprint(problem), problem)
    arrays, count = samples.operands(problem), min(problem.queries, _VERIFIED_QUERIES)
    mx.eval(arrays)
    result = route.as_function(plan)(*arrays.values())[:, :, -count:]
    last = arrays | {"q": arrays["q"][:, :, -count:]}
    if wrong := check.count_wrong(replace(problem, queries=count), [result], last):
        raise RuntimeError(f"{wrong} of {result.size} results differ from stock")
    return [list(arrays.values())], problem.flops


def _chart(rows: list[Report]) -> str:
    scale = _BAR_WIDTH / max(1.25, *(row["speedup"] for row in rows))
    margin = max(len(row["problem"]) for row in rows)
    lines = []
    for row in rows:
        bar, parity = ("#" * round(row["speedup"] * scale)).ljust(_BAR_WIDTH), round(scale)
        lines.append(
            f"{row['problem']:>{margin}} {bar[:parity]}|{bar[parity:]} {row['speedup']:.2f}"
        )
    return "\n".join(lines)
