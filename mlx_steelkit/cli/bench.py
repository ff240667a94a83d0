"""Time kit kernels beside stock MLX on this machine.

Each result is verified first. Times are wall clock for each call, with many calls in flight: the
median of rounds in which kit and stock take turns.
"""

import argparse

import mlx.core as mx

from mlx_steelkit.cli import problems
from mlx_steelkit.cli.terminal import Report, Terminal
from mlx_steelkit.dispatch.chips import Chip
from mlx_steelkit.dispatch.problem import Gemm
from mlx_steelkit.ops.product import as_function
from mlx_steelkit.runtime import compare, routing, timing

# Decoding, batched decoding and prefill of an 8B model's layers, and a long thin product.
_DEFAULT_SHAPES = (
    (1, 4096, 4096),
    (16, 4096, 4096),
    (512, 4096, 4096),
    (2048, 14336, 4096),
    (4096, 4096, 4096),
    (64, 64, 262144),
)
_BAR_WIDTH = 48

configure = problems.add_many_problems


def run(arguments: argparse.Namespace, terminal: Terminal) -> Report:
    chip = problems.measurable_chip()
    if not arguments.shapes and arguments.model is None:
        arguments.shapes = _DEFAULT_SHAPES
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


def _measure(problem: Gemm, chip: Chip) -> Report:
    try:
        plan = routing.foresee(problem, chip, "kit")
        timing.require_room(problem)
        kit, stock = as_function(plan), as_function(plan.as_stock("the baseline"))
        arguments = timing.fresh_arguments(plan)
        for arrays in arguments[:2]:
            if wrong := compare.count_wrong(problem, kit(*arrays), arrays):
                raise RuntimeError(f"{wrong} of {problem.outputs} results differ from stock")
        seconds = timing.in_turns({"kit": kit, "stock": stock}, arguments, rounds=15)
    except (RuntimeError, ValueError) as error:
        return {"op": problem.op, "problem": str(problem), "error": str(error)}
    return problems.plan_report(plan) | {
        "kit_us": 1e6 * seconds["kit"],
        "stock_us": 1e6 * seconds["stock"],
        "kit_tflops": 2e-12 * problem.outputs * problem.k / seconds["kit"],
        "speedup": seconds["stock"] / seconds["kit"],
    }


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
