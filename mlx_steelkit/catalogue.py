"""Enumerations of a chip's kernels: to emit them, to check them, and to search among them."""

import dataclasses
import itertools

from mlx_steelkit.dispatch import planner, tables
from mlx_steelkit.dispatch.chips import Chip
from mlx_steelkit.dispatch.plan import Plan, Schedule
from mlx_steelkit.dispatch.problem import ITEM_BYTES, Gemm, ceil_div
from mlx_steelkit.ops import examples

# Float32 sums for each thread. Beyond this a tile is certain to spill.
_MAX_ACCUMULATORS = 128


def table_schedules(chip: Chip) -> list[Schedule]:
    """Each distinct row of the tables of the chip's layers."""
    found = (
        Schedule(layer, row.loop, row.tile)
        for layer, rows in tables.BY_LAYER.items()
        if planner.why_no_layer(layer, chip) is None
        for row in rows
    )
    return list(dict.fromkeys(found))


def every_row(chip: Chip) -> list[Plan]:
    """Every row in every dtype: with whole tiles, with edges and a batch, and with K split."""
    plans = []
    for schedule, dtype in itertools.product(table_schedules(chip), ITEM_BYTES):
        bm, bn, bk = schedule.tile[:3]
        whole = Gemm("linear", bm, bn, bk, dtype, weight=True, addend="column")
        ragged = Gemm("addmm", bm + 3, bn + 3, bk + 3, dtype, (2,), addend="full", scaled=True)
        deep = Gemm("matmul", bm + 3, bn + 3, 3 * bk + 3, dtype)
        for problem, parts in ((whole, 1), (ragged, 1), (deep, 3)):
            if schedule.layer in planner.layers(problem, chip):
                split = schedule._replace(parts=parts)
                plans.append(planner.scheduled(problem, chip, split, "a table row"))
    return plans


def every_wiring(chip: Chip, dtype: str = "bfloat16") -> list[Plan]:
    """The other wirings and a traced epilogue, on each layer as the tables would run them."""
    return [plan for each in examples.every_wiring(dtype) for plan in planner.plans(each, chip)]


def every_family(chip: Chip) -> list[Plan]:
    """One plan, with edges, for each layer and wiring; for dense ones, in each loop and dtype."""
    families: dict[tuple[object, ...], Plan] = {}
    for plan in every_row(chip):
        if plan.op != "linear":
            problem = dataclasses.replace(plan.problem, scaled=False)
            key = (plan.layer, plan.loop, plan.kernel, problem.dtype)
            families[key] = dataclasses.replace(plan, problem=problem)
    return [*families.values(), *every_wiring(chip)]


def starting_points(defaults: list[Plan]) -> list[Schedule]:
    """The tables' choices, then one schedule for each other main loop that could serve."""
    problem, chip = defaults[0].problem, defaults[0].chip
    assert chip is not None
    starts = [plan.schedule for plan in defaults if plan.schedule]
    by_size = sorted(table_schedules(chip), key=lambda each: problem.tiles(each.tile))
    for schedule in by_size:
        is_new = all(schedule.loop != start.loop for start in starts)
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
    if not planner.suits(problem, schedule):
        return False
    if schedule.loop == "gemv" and min(problem.rows, problem.n) > 2 * min(bm, bn):
        return False
    if schedule.layer == "nax" and (bm % (16 * wm) or bn % (32 * wn) or bk % 32):
        return False
    return (
        (1 + problem.gated) * bm * bn <= _MAX_ACCUMULATORS * 32 * wm * wn
        and bm < max(2 * problem.rows, 65)
        and bn < max(2 * problem.n, 65)
        and schedule.parts <= ceil_div(problem.k, bk)
    )
