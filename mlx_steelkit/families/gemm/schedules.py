"""The schedules that a chip's tables name, and those that the tuner can reach from them."""

import itertools

from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.layers import why_no_layer
from mlx_steelkit.core.operands import ceil_div
from mlx_steelkit.core.schedule import Layer, Schedule
from mlx_steelkit.families.gemm import planner, tables, tile_rules
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.runtime.plan import Plan

# Float32 sums for each thread. Beyond this a tile is certain to spill.
_MAX_ACCUMULATORS = 128


def table_schedules(chip: Chip, quantized: bool = False) -> list[Schedule]:
    """Each distinct row of the tables of the chip's layers."""
    found = (Schedule(layer, row.loop, row.tile) for layer, row in table_rows(chip, quantized))
    return list(dict.fromkeys(found))


def table_rows(chip: Chip, quantized: bool) -> list[tuple[Layer, tables.Row]]:
    by_layer = tables.QUANTIZED_BY_LAYER if quantized else tables.BY_LAYER
    return [
        (layer, row)
        for layer, rows in by_layer.items()
        if why_no_layer(layer, chip) is None
        for row in rows
        if planner.has_loop(chip, row.loop)
    ]


def starting_points(defaults: list[Plan]) -> list[Schedule]:
    """The tables' choices, then one schedule for each other main loop that could serve."""
    problem, chip = defaults[0].problem, defaults[0].chip
    assert chip is not None
    starts = [plan.schedule for plan in defaults if plan.schedule]
    schedules = table_schedules(chip, quantized=bool(problem.format))
    for schedule in sorted(schedules, key=lambda each: problem.tiles(each.tile)):
        is_new = all(schedule[:2] != start[:2] for start in starts)
        if is_new and schedule.layer in planner.layers(problem, chip) and _fits(schedule, problem):
            starts.append(schedule)
    return starts


def neighbours(plan: Plan) -> list[Schedule]:
    """One step from the plan: K split further or less, or a tile twice or half as large."""
    assert plan.schedule is not None
    schedule, tile = plan.schedule, plan.schedule.tile
    moves = (("bn",), ("bm",), ("bk",), ("bm", "wm"), ("bn", "wn"), ("wm",), ("wn",))
    found = [schedule._replace(parts=parts) for parts in (plan.parts * 2, plan.parts // 2)]
    for names, factor in itertools.product(moves, (2, 0.5)):
        sizes = {name: int(getattr(tile, name) * factor) for name in names}
        found.append(schedule._replace(tile=tile._replace(**sizes)))
    return [each for each in found if _fits(each, plan.problem)]


def _fits(schedule: Schedule, problem: Gemm) -> bool:
    """Whether a schedule is worth compiling for the problem."""
    bm, bn, bk, wm, wn = schedule.tile
    if not all(0 < size <= 1024 for size in (*schedule.tile, schedule.parts, 32 * wm * wn)):
        return False
    if not planner.suits(problem, schedule) or not tile_rules.compiles(schedule, problem):
        return False
    if schedule.loop == "gemv" and min(problem.rows, problem.n) > 2 * min(bm, bn):
        return False
    if schedule.loop == "unaligned" and problem.k % 16 == 0:
        return False
    is_thin = tile_rules.shares_out_k(schedule) or schedule.loop == "streaming"
    if is_thin and problem.rows > 2 * bm:
        return False
    return (
        tile_rules.sums_per_thread(schedule, problem) <= _MAX_ACCUMULATORS
        and bm < max(2 * problem.rows, 65)
        and bn < max(2 * problem.n, 65)
        and schedule.parts <= ceil_div(problem.k, bk)
    )
