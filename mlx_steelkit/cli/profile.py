"""Print what a kernel would cost on an Apple chip, beside MLX's best one.

The figures come from the simulator's model of the chip, so no GPU is needed. They are not timings.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mlx_steelkit.cli import problems
from mlx_steelkit.cli.terminal import Bar, Report, Terminal
from mlx_steelkit.core.chips import Chip, local_chip, parse_chip
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.family import Baseline
from mlx_steelkit.runtime.registry import family_of
from mlx_steelkit.sim.profiler import rates

if TYPE_CHECKING:
    from mlx_steelkit.runtime.profiling import Side

_DEFAULT_CHIP = "m3-max"
_DISCLAIMER = "These figures are a model of the chip, not a Mac's timings."
_TITLES = ("kit", "MLX")
_BAR_WIDTH = 16


def configure(parser: argparse.ArgumentParser) -> None:
    chips = f"an M-series chip, such as m5-pro (default: this machine's, or {_DEFAULT_CHIP})"
    problems.add_one_problem(parser, chip_help=chips)


def run(arguments: argparse.Namespace, terminal: Terminal) -> Report:
    chip = _chip(arguments)
    cores, hertz, bytes_per_second = rates.hardware(chip.name)
    plan = routing.foresee(problems.one_problem(arguments), chip, "kit")

    from mlx_steelkit.runtime import profiling  # it needs NumPy

    ways = [profiling.as_baseline(plan), *family_of(plan.problem).baselines(plan.problem, chip)]
    for way in ways:
        profiling.require_room(way.problem)
    profiled = []
    with terminal.progress("profiling", len(ways)) as step:
        for way in ways:
            step(way.name)
            profiled.append(profiling.profiled(way, chip))
    kit, *rivals = profiled
    best = profiling.fastest(rivals)
    sides, notes = [kit, best] if best else [kit], _notes(ways[1:])

    terminal.say(plan.problem.label)
    speeds = f"{cores} cores at {hertz / 1e9:.2f} GHz, {bytes_per_second / 1e9:.0f} GB/s"
    terminal.say(f"on {chip.name}: {speeds}\n{_DISCLAIMER}\n")
    for title, side in zip(_TITLES, sides, strict=False):
        terminal.say(f"{title}  {side.name}")
    for table in (_totals, _limits, _instructions):
        terminal.say()
        table(sides, terminal)
    if notes:
        terminal.say("\n" + "\n".join(notes))
    return problems.plan_report(plan) | {
        "notes": [_DISCLAIMER, *notes],
        "kit": kit.as_dict(),
        "mlx": best and best.as_dict(),
    }


def _chip(arguments: argparse.Namespace) -> Chip:
    local = local_chip()
    if arguments.chip is None and (local is None or local.is_hopper):
        return parse_chip(_DEFAULT_CHIP, arguments.macos)
    chip = problems.named_chip(arguments)
    if chip.is_hopper:
        raise ValueError(
            f"the profiler models Apple's GPUs, not the {chip.name}. Name one, as in --chip "
            f"{_DEFAULT_CHIP}, or time the kernel on the {chip.name} with `steelkit bench`."
        )
    return chip


def _notes(rivals: Sequence[Baseline]) -> list[str]:
    if not rivals:
        return ["The profiler has no kernel of MLX's for this problem, so the kit's stands alone."]
    notes = [f"MLX's is the best of {len(rivals)} that could serve."] * (len(rivals) > 1)
    return notes + [rivals[0].note] * bool(rivals[0].note)


def _totals(sides: Sequence["Side"], terminal: Terminal) -> None:
    def row(title: str, unit: str, figure: Callable[["Side"], float]) -> list[str]:
        values = [figure(side) for side in sides]
        ratio = [f"{values[0] / theirs:.2f}" if theirs else "-" for theirs in values[1:]]
        return [title, *(_amount(value, unit) for value in values), *ratio]

    rows = [
        row("estimated time", "s", lambda side: side.seconds),
        ["bound by", *(side.bound for side in sides)],
        ["launches", *(str(len(side.profiles)) for side in sides)],
        row("issue slots", "", lambda side: side.slots),
        row("instructions", "", lambda side: sum(side.instructions.values())),
        row("MMA work", "FLOP", lambda side: side.mma_flops),
        row("bytes read", "B", lambda side: sum(x.counters.device_read for x in side.profiles)),
        row("  of weights or cache", "B", lambda side: side.streamed_bytes),
        row("distinct bytes moved", "B", lambda side: sum(x.memory_bytes for x in side.profiles)),
        row("threadgroup memory", "B", lambda s: max(x.threadgroup_memory for x in s.profiles)),
        row("code size", "B", lambda side: sum(x.code_bytes for x in side.profiles)),
    ]
    header = ["", *_TITLES[: len(sides)], *["kit / MLX"] * (len(sides) - 1)]
    terminal.table(header, rows, numeric=True)


def _limits(sides: Sequence["Side"], terminal: Terminal) -> None:
    """The longest bar sets the time."""
    longest = max(seconds for side in sides for seconds in side.limits.values())
    rows = [
        [name, *_charted([(_amount(x.limits[name], "s"), x.limits[name] / longest) for x in sides])]
        for name in sides[0].limits
        if any(side.limits[name] for side in sides)
    ]
    terminal.table(["time if bound by", *_chart_header(sides, "")], rows, numeric=True)


def _instructions(sides: Sequence["Side"], terminal: Terminal) -> None:
    """The number is of instructions, and the bar of the slots that they take."""
    counts = {kind: [side.instructions[kind] for side in sides] for kind in rates.RATES}
    slots = {kind: max(found) * rates.RATES[kind].slots for kind, found in counts.items()}
    most, rows = max(slots.values()), []
    for kind in sorted(filter(slots.get, slots), key=slots.__getitem__, reverse=True):
        cost = rates.RATES[kind].slots
        cells = _charted([(_amount(count), cost * count / most) for count in counts[kind]])
        rows.append([f"{kind} ({cost})", *cells])
    terminal.table(["class (slots each)", *_chart_header(sides, "slots")], rows, numeric=True)


def _chart_header(sides: Sequence["Side"], over_bars: str) -> list[str]:
    return [cell for title in _TITLES[: len(sides)] for cell in (title, over_bars)]


def _charted(figures: Sequence[tuple[str, float]]) -> list[object]:
    """For each side, its figure and then a bar that fills that share of the column."""
    cells: list[object] = []
    for (text, share), colour in zip(figures, ("cyan", "magenta"), strict=False):
        cells += [text, Bar(share, _BAR_WIDTH, colour)]
    return cells


def _amount(value: float, unit: str = "") -> str:
    """To three figures, as in 82.6 us or 1.21M."""
    if not value:
        return "0"
    rounded = float(f"{value:.3g}")
    prefixes = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
    prefix = next((name for name, size in prefixes.items() if rounded >= size), "n")
    return f"{rounded / prefixes[prefix]:g}{' ' * bool(unit)}{prefix}{unit}"
