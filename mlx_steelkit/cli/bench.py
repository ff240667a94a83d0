"""Time kit kernels beside stock MLX on this machine, or a whole model.

--model alone runs a language model patched and unpatched, and says whether it gets faster. For
shapes, each result is verified first. Times are wall clock for each call, with many calls in
flight: the median of rounds in which kit and stock take turns.
"""

import argparse

import mlx.core as mx

from mlx_steelkit.cli import bench_model, machine, problems
from mlx_steelkit.cli.terminal import Report, Terminal
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.runtime import routing, timing
from mlx_steelkit.runtime.binder import executor
from mlx_steelkit.runtime.check import first_failure
from mlx_steelkit.runtime.plan import Problem
from mlx_steelkit.runtime.registry import family_of


def configure(parser: argparse.ArgumentParser) -> None:
    rows_help = "time --model's linear layers one by one instead, at these token counts"
    problems.add_many_problems(parser, "run this model", rows_help)
    bench_model.configure(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Report:
    is_by_op = arguments.shapes or arguments.rows or problems.problem_flags(arguments)
    if arguments.model is not None and not is_by_op and arguments.op == "linear":
        return bench_model.run(arguments, terminal)
    bench_model.refuse_flags(arguments)
    chip = machine.measurable_chip()
    if not arguments.shapes and arguments.model is None:
        arguments.shapes = problems.named_family(arguments).bench_shapes
    wanted = problems.many_problems(arguments)
    rows = []
    with terminal.progress("timing", len(wanted)) as step:
        for problem in wanted:
            step(problem.label)
            rows.append(_measure(problem, chip))
            mx.clear_cache()

    timed = [row for row in rows if "error" not in row]
    terminal.say(machine.hardware(chip) + "\n")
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
        terminal.say()
        terminal.speedups([(row["problem"], row["speedup"], "default") for row in timed])
    for row in rows:
        if "error" in row:
            terminal.say("\n{op} {problem} failed: {error}".format(**row))
    return {"ok": len(timed) == len(rows), "hardware": machine.hardware(chip), "rows": rows}


def _measure(problem: Problem, chip: Chip) -> Report:
    try:
        plan = routing.foresee(problem, chip, "kit")
        cases = family_of(problem).random_cases(plan)
        if failure := first_failure(cases):
            raise RuntimeError(failure.message)
        kit = cases[0].plan
        functions = {"kit": executor(kit), "stock": executor(kit.as_stock("the baseline"))}
        seconds = timing.in_turns(functions, [case.operands for case in cases], rounds=15)
    except (RuntimeError, ValueError) as error:
        return {"op": problem.op, "problem": str(problem), "error": str(error)}
    return problems.plan_report(plan) | {
        "kit_us": 1e6 * seconds["kit"],
        "stock_us": 1e6 * seconds["stock"],
        "kit_tflops": 1e-12 * cases[0].live * problem.flops / seconds["kit"],
        "speedup": seconds["stock"] / seconds["kit"],
    }
