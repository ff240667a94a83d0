"""The command line. Only --load runs where MLX is not installed, so imports wait until needed."""

import argparse
import json
import lzma
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import bench.metal
from bench.metal import report

if TYPE_CHECKING:
    from bench.metal.rows import Row

Data = dict[str, Any]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.metal",
        description=bench.metal.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--slots", action="store_true", help="compare in the profiler")
    mode.add_argument("--registers", action="store_true", help="report registers and spills")
    mode.add_argument("--save", type=Path, metavar="FILE", help="compile the rows, and stop")
    mode.add_argument("--load", type=Path, metavar="FILE", help="time the rows that --save wrote")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    arguments, rest = parser.parse_known_args(argv)
    table: report.Table | None
    try:
        if arguments.load and not rest:
            table = _timed(_loaded(arguments.load))
        else:
            table = _from_rows(parser, argv)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    if table is None:
        return 0
    print(json.dumps(table._asdict(), indent=1) if arguments.json else table)
    return 1 if table.misses else 0


def _from_rows(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> report.Table | None:
    from bench.metal import export, judging, rows
    from mlx_steelkit.cli import problems
    from mlx_steelkit.core.chips import parse_chip
    from mlx_steelkit.runtime.profiling import require_room
    from mlx_steelkit.sim.profiler import rates

    parser.add_argument("-h", "--help", action="help")
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows that hold this text")
    parser.add_argument("--held-out", action="store_true", help="two models that were not tuned on")
    problems.add_one_problem(parser, optional=True, chip_help="whose plans (default: m3-max)")
    arguments = parser.parse_args(argv)
    if arguments.load:
        parser.error("--load times all that was saved: choose the rows with --save")
    if bool(arguments.op) != bool(arguments.shape):
        parser.error("give both an op and a shape, or neither")
    chosen = rows.held_out() if arguments.held_out else rows.tuned()
    chosen = (
        [rows.Row("given", cast(Any, problems.one_problem(arguments)))] if arguments.op else chosen
    )
    chosen = [row for row in chosen if arguments.only.lower() in f"{row.group} {row.name}".lower()]
    if not chosen:
        parser.error(f"no row holds {arguments.only!r}")
    for row in chosen:
        require_room(row.problem)
    if arguments.chip:
        rates.hardware(parse_chip(arguments.chip).name)

    if arguments.slots:
        names = [arguments.chip] if arguments.chip else ["m3-max", "m5-max"]
        chips = [parse_chip(name, arguments.macos) for name in names]
        found = [judging.slots(row, chip) for chip in chips for row in _shown(chosen)]
        return report.of_slots(found)
    # NVIDIA has nothing like the neural accelerators, and macOS 15 does not offer them.
    chip = parse_chip(arguments.chip or "m3-max", "15")
    if arguments.registers:
        return report.of_registers([judging.registers(row, chip) for row in _shown(chosen)])
    programs: dict[str, str] = {}
    saved = [export.exported(row, chip, programs) for row in _shown(chosen)]
    if arguments.save:
        bundle = json.dumps({"rows": saved, "programs": programs})
        arguments.save.write_bytes(lzma.compress(bundle.encode(), preset=1))
        return None
    return _timed({"rows": saved, "programs": programs})


def _loaded(path: Path) -> Data:
    try:
        bundle = json.loads(lzma.decompress(path.read_bytes()))
        return {key: bundle[key] for key in ("rows", "programs")}
    except (lzma.LZMAError, KeyError, TypeError, ValueError):
        raise ValueError(f"{path} was not written by --save") from None


def _timed(bundle: Data) -> report.Table:
    try:
        from bench.metal import race
    except ImportError as error:
        raise ImportError(
            f"timing needs an NVIDIA GPU, with PyTorch and CuPy ({error}). "
            "Without one, use --slots, --registers or --save."
        ) from None
    return report.of_times(list(race.raced(bundle["rows"], bundle["programs"])), race.hardware())


def _shown(rows: Sequence["Row"]) -> Iterable["Row"]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(rows, "rows", console=console, transient=True, disable=not console.is_terminal)
