"""Print the plan for an op and shape, on any chip.

Nothing is compiled or run. Stored tuning results and first-use verdicts count.
"""

import argparse

from mlx_steelkit.cli import problems
from mlx_steelkit.cli.terminal import Report, Terminal
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.context import current_route

configure = problems.add_one_problem


def run(arguments: argparse.Namespace, terminal: Terminal) -> Report:
    problem = problems.one_problem(arguments)
    plan = routing.foresee(problem, problems.named_chip(arguments), current_route().policy)
    report = problems.plan_report(plan)
    text = report | {"tile": plan.tile, "extras": ", ".join(report["extras"]) or None}
    for key, value in text.items():
        if value is not None:
            terminal.say(f"{key:8} {value}")
    return report
