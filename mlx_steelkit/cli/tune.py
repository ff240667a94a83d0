"""Search tiles for some shapes, or a model's, and store the winners.

Every candidate is checked before it is timed. A winner then serves all products of its size class
on this chip. Each is stored as soon as it is found, so an interrupted search loses only one shape.
"""

import argparse

import mlx.core as mx

from mlx_steelkit.cli import machine, problems
from mlx_steelkit.cli.terminal import Report, Terminal
from mlx_steelkit.runtime import tuner, tuning
from mlx_steelkit.runtime.registry import family_of
from mlx_steelkit.runtime.warm import forget_plans


def configure(parser: argparse.ArgumentParser) -> None:
    problems.add_many_problems(
        parser,
        "also this model's products, plain and fused",
        "token counts for --model (default: 1,16,512)",
    )
    parser.add_argument(
        "--budget",
        type=problems.count,
        default=24,
        help="the most candidates to try for each shape (default: %(default)s)",
    )


def run(arguments: argparse.Namespace, terminal: Terminal) -> Report:
    if not arguments.shapes and arguments.model is None:
        raise ValueError("give shapes, as in `tune 512x4096x4096`, or --model")
    if not (family := problems.named_family(arguments)).tunable_loops:
        raise ValueError(f"{family.name} has one tile for each size, so there is nothing to tune")
    chip = machine.measurable_chip()
    classes = {x.size_class: x for x in problems.many_problems(arguments, fused=True)}
    for problem in classes.values():
        if obstacle := family_of(problem).why_unsupported(problem, chip):
            raise ValueError(obstacle)
    tuning.require_writable()

    rows, results = [], []
    for problem in classes.values():
        with terminal.progress(str(problem), arguments.budget) as step:
            found = tuner.search(problem, chip, arguments.budget, step)
        assert found.plan.schedule is not None
        measured = {"problem": str(found.timed), **found.microseconds}
        path = tuning.store(problem, chip, found.plan.schedule, measured)
        forget_plans()
        mx.clear_cache()
        results.append(
            problems.plan_report(found.plan)
            | found.microseconds
            | {"timed": str(found.timed), "file": str(path)}
        )
        times = (f"{value:.1f}" for value in found.microseconds.values())
        note = f", timed as {found.timed}" * (str(found.timed) != str(problem))
        rows.append((f"{problem.op} {problem}{note}", found.plan.schedule, *times))

    terminal.say(machine.hardware(chip) + "\n")
    terminal.table(("problem", "winner", "winner us", "default us", "stock us"), rows)
    terminal.say(f"\nStored in {tuning.folder()}")
    return {"hardware": machine.hardware(chip), "results": results}
