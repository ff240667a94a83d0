"""Print the complete kernel source for an op and shape, on any chip.

Apple chips get a .metal file that compiles on its own, and Hopper a .cu file.
"""

import argparse
from pathlib import Path

from mlx_steelkit.cli import problems
from mlx_steelkit.cli.terminal import Report, Terminal
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.families import FAMILIES
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.plan import Plan


def configure(parser: argparse.ArgumentParser) -> None:
    problems.add_one_problem(parser, optional=True)
    parser.add_argument(
        "-o", "--output", default="-", metavar="FILE", help="(default: -, for standard output)"
    )
    parser.add_argument(
        "--all",
        type=Path,
        metavar="FOLDER",
        help="in place of an op and shape: write every row of the chip's tables, wiring and format",
    )


def run(arguments: argparse.Namespace, terminal: Terminal) -> Report:
    chip = problems.named_chip(arguments)
    if arguments.all is not None:
        narrowed = arguments.op or arguments.dtype or problems.named_format(arguments)
        if narrowed or problems.problem_flags(arguments) or arguments.output != "-":
            raise ValueError("--all writes every kind of kernel, and takes only --chip and --macos")
        return _emit_all(arguments.all, chip, terminal)
    if arguments.shape is None:
        raise ValueError("give an op and a shape, as in `emit linear 16x4096x4096`, or --all")

    problem = problems.one_problem(arguments)
    plan = routing.foresee(problem, chip, "kit")
    source = _source(plan)
    if arguments.output != "-":
        Path(arguments.output).write_text(source)
    elif not arguments.json:
        print(source, end="")
    return problems.plan_report(plan) | {"source": source}


def _source(plan: Plan) -> str:
    return f"// {plan}\n{plan.source}"


def _emit_all(folder: Path, chip: Chip, terminal: Terminal) -> Report:
    folder.mkdir(parents=True, exist_ok=True)
    files: list[Path] = []
    for plan in (plan for family in FAMILIES for plan in family.catalogue(chip)):
        tile = str(plan.tile).replace("/", "-")
        name = "-".join((plan.layer, plan.kernel, str(plan.loop), tile, plan.problem.slug))
        if any(file.stem == name for file in files):  # a wiring's example can match a table row
            name = f"{len(files)}-{name}"
        files.append(folder / f"{name}.{'cu' if chip.is_hopper else 'metal'}")
        files[-1].write_text(_source(plan))
    terminal.say(f"wrote {len(files)} files to {folder}")
    return {"files": [str(file) for file in files]}
