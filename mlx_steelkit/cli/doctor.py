"""Describe this machine, and check a kernel of every kind against stock MLX.

Paste the output into a bug report. With no GPU, the Metal kernels are checked in the simulator.
The results replace the first-use verdicts of the kernels checked.
"""

import argparse
import importlib.util

from mlx_steelkit import sim
from mlx_steelkit.cli import machine, problems
from mlx_steelkit.cli.terminal import Report, Terminal
from mlx_steelkit.core import cache
from mlx_steelkit.core.chips import local_chip, parse_chip
from mlx_steelkit.core.layers import why_no_layer
from mlx_steelkit.core.schedule import KIT_LAYERS
from mlx_steelkit.families import FAMILIES
from mlx_steelkit.runtime import routing, tuning
from mlx_steelkit.runtime.check import first_failure
from mlx_steelkit.runtime.plan import Plan
from mlx_steelkit.runtime.registry import family_of

_SIMULATED_CHIP = "m5-max"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chip", help="check this chip's kernels in the simulator instead")
    parser.add_argument("--macos", help="the macOS to simulate, such as 26.2")


def run(arguments: argparse.Namespace, terminal: Terminal) -> Report:
    local = local_chip()
    chip, simulation = local, None
    if chip is None or arguments.chip or arguments.macos:
        name = arguments.chip or (local.name if local else _SIMULATED_CHIP)
        chip = parse_chip(name, arguments.macos)
        if chip.is_hopper:
            raise ValueError(f"the simulator runs Metal kernels, so it cannot stand in for {name}")
        simulation = sim.Run(chip=chip.name, macos="{}.{}".format(*chip.macos))

    facts = machine.describe(local) | {
        "cache": str(cache.root()),
        "tuning results": f"{len(list(tuning.folder().glob('*.json')))} in {tuning.folder()}",
    }
    layers = {layer: why_no_layer(layer, local) or "available" for layer in KIT_LAYERS}
    terminal.fields(facts | {f"{name} layer": text for name, text in layers.items()})
    report: Report = {"machine": facts, "layers": layers}
    if simulation and importlib.util.find_spec("ziglang") is None:
        terminal.say("\nNo kernel was checked: the simulator needs mlx_steelkit's [sim] extra.")
        return report | {"ok": False, "checks": []}

    plans = [plan for family in FAMILIES for plan in family.checklist(chip)]
    checks = []
    with terminal.progress("checking", len(plans)) as step:
        for plan in plans:
            step(f"{plan.layer} {plan.kernel} {plan.loop}: {plan.problem.label}")
            failure = _failure(plan, simulation)
            checks.append(problems.plan_report(plan) | {"failure": failure})

    results = ["FAILED" if check["failure"] else "ok" for check in checks]
    where = f"in the simulator, as {chip.name}" if simulation else "on this machine's GPU"
    terminal.say(f"\nKernels, checked {where}:")
    terminal.table(
        ("layer", "kernel", "loop", "tile", "problem", "result"),
        (
            (p.layer, p.kernel, p.loop, p.tile, p.problem.label, result)
            for p, result in zip(plans, results, strict=True)
        ),
    )
    failed = [check for check in checks if check["failure"]]
    for plan, check in zip(plans, checks, strict=True):
        if check["failure"]:
            what = f"{plan.layer} {plan.kernel}, {plan.loop} loop, {plan.problem.label}"
            terminal.say(f"\n{what}:\n{check['failure']}")
    terminal.say(f"\n{len(checks) - len(failed)} of {len(checks)} checks passed")
    return report | {"ok": not failed, "simulated": simulation is not None, "checks": checks}


def _failure(plan: Plan, simulation: sim.Run | None) -> str | None:
    """The first-use check, and then random values at the plan's own size."""
    verdict = routing.check_and_record(plan, simulation)
    if verdict["failure"]:
        return f"{verdict['failure']}: {verdict['message']}"
    failure = first_failure(family_of(plan.problem).random_cases(plan), simulation)
    return f"{failure.kind}: {failure.message}" if failure else None
