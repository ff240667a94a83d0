"""Print the plan for an op and shape, or what a whole model would run, on any chip.

Nothing is compiled or run, except by --profile. Stored tuning results and first-use verdicts count.
A model needs no weights, only its config.
"""

import argparse

from mlx_steelkit.cli import explain_model, problems
from mlx_steelkit.cli.terminal import Report, Terminal
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.context import current_route


def configure(parser: argparse.ArgumentParser) -> None:
    problems.add_one_problem(parser, optional=True)
    explain_model.configure(parser)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Report:
    if arguments.model is not None:
        return explain_model.run(arguments, terminal)
    if arguments.shape is None:
        raise argparse.ArgumentError(None, "give an op and a shape, or --model")
    if arguments.context or arguments.profile:
        raise ValueError(f"--{'context' if arguments.context else 'profile'} goes with --model")
    problem = problems.one_problem(arguments)
    plan = routing.foresee(problem, problems.named_chip(arguments), current_route().policy)
    report = problems.plan_report(plan)
    terminal.fields(report | {"tile": plan.tile, "extras": ", ".join(report["extras"]) or None})
    return report
