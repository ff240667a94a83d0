"""Enumerations of a chip's kernels: to emit them, to check them, and to search among them."""

import dataclasses
import itertools
from collections.abc import Iterator

from mlx_steelkit.attention import examples as attention
from mlx_steelkit.dispatch import planner, tables, tile_rules
from mlx_steelkit.dispatch.chips import Chip
from mlx_steelkit.dispatch.plan import Layer, Plan, Schedule
from mlx_steelkit.dispatch.problem import ITEM_BYTES, Format, Gemm, ceil_div
from mlx_steelkit.ops import examples
from mlx_steelkit.ops.weights import FORMATS

# Float32 sums for each thread. Beyond this a tile is certain to spill.
_MAX_ACCUMULATORS = 128


def table_schedules(chip: Chip, quantized: bool = False) -> list[Schedule]:
    """Each distinct row of the tables of the chip's layers."""
    found = (Schedule(layer, row.loop, row.tile) for layer, row in _rows(chip, quantized))
    return list(dict.fromkeys(found))


def _rows(chip: Chip, quantized: bool) -> list[tuple[Layer, tables.Row]]:
    by_layer = tables.QUANTIZED_BY_LAYER if quantized else tables.BY_LAYER
    return [
        (layer, row)
        for layer, rows in by_layer.items()
        if planner.why_no_layer(layer, chip) is None
        for row in rows
        if planner.has_loop(chip, row.loop)
    ]


def formats_in_turn() -> Iterator[Format]:
    """Every format, without end. The modes come first, and then neighbours differ in width."""
    first = [next(same) for _, same in itertools.groupby(FORMATS, lambda each: each.mode)]
    rest = sorted(set(FORMATS) - set(first), key=lambda each: (each.group, each.bits))
    return itertools.cycle(first + rest)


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


def every_quantized_row(chip: Chip) -> list[Plan]:
    """The same for quantized weights. Formats take turns, and so do the layouts that a row has."""
    plans, formats = [], formats_in_turn()
    for (layer, row), dtype in itertools.product(_rows(chip, quantized=True), ITEM_BYTES):
        for form in ("whole", "ragged", "deep"):
            plans += _quantized_plans(chip, layer, row, dtype, form, formats)
    return plans


def _quantized_plans(
    chip: Chip, layer: Layer, row: tables.Row, dtype: str, form: str, formats: Iterator[Format]
) -> list[Plan]:
    """The row in the next format that it takes, or nothing if it cannot have this form."""
    weight = bool(row.gated) or (form != "deep" if row.weight is None else row.weight)
    op = "linear" if weight and form == "whole" else "quantized_matmul"
    op = "gated_linear" if row.gated else op
    schedule = Schedule(layer, row.loop, row.tile, 3 if form == "deep" else 1)
    for format in itertools.islice(formats, len(FORMATS)):
        # The axis that groups run along is a whole number of them.
        line = planner.line_step(format, schedule)
        steps = (1, 1, line) if weight else (1, line, 1)
        m, n, k = (
            max(size, step) * count + (form != "whole") * max(3, step)
            for size, step, count in zip(row.tile, steps, (1, 1, schedule.parts), strict=False)
        )
        batch = (2,) if form == "ragged" else ()
        problem = examples.problem(
            op, (*batch, m, n, k), dtype, op == "linear", format=format, transposed=weight
        )
        takes_dtype = row.half in (None, problem.half) and layer in planner.layers(problem, chip)
        if takes_dtype and planner.suits(problem, schedule):
            return [planner.scheduled(problem, chip, schedule, "a table row")]
    return []


def every_wiring(chip: Chip, dtype: str = "bfloat16") -> list[Plan]:
    """The other wirings and a traced epilogue, on each layer as the tables would run them."""
    return [plan for each in examples.every_wiring(dtype) for plan in planner.plans(each, chip)]


def every_quantized_wiring(chip: Chip, dtype: str = "bfloat16") -> list[Plan]:
    """Gated, gathered and LoRA products, likewise."""
    problems = examples.every_quantized_wiring(dtype, formats_in_turn())
    return [plan for each in problems for plan in planner.plans(each, chip)]


def every_kernel(chip: Chip) -> list[Plan]:
    groups = (every_row, every_wiring, every_quantized_row, every_quantized_wiring)
    return [plan for group in (*groups, attention.every_tile) for plan in group(chip)]


def every_family(chip: Chip) -> list[Plan]:
    """One plan, with edges, for each layer and wiring; for dense ones, in each loop and dtype."""
    families: dict[tuple[object, ...], Plan] = {}
    for plan in every_row(chip):
        if plan.op != "linear":
            problem = dataclasses.replace(plan.problem, scaled=False)
            key = (plan.layer, plan.loop, plan.kernel, problem.dtype)
            families[key] = dataclasses.replace(plan, problem=problem)
    others = (every_wiring, _quantized_families, attention.every_family)
    return [*families.values(), *(plan for group in others for plan in group(chip))]


def _quantized_families(chip: Chip) -> list[Plan]:
    """Formats take turns: one plan for each loop, then each layer's experts and LoRA."""
    formats = formats_in_turn()
    loops = {(layer, row.loop): row for layer, row in _rows(chip, quantized=True)}
    plans = [
        plan
        for (layer, _), row in loops.items()
        for dtype in ["float16" if row.loop == "block_scaled" else "bfloat16"]
        for plan in _quantized_plans(chip, layer, row, dtype, "ragged", formats)
    ]
    for problem in (
        examples.problem("gather_qmm", (3, 131, 131, 384), "bfloat16", format=next(formats)),
        examples.problem("linear", (131, 131, 384), "bfloat16", format=next(formats), rank=8),
    ):
        plans += planner.plans(problem, chip)
    return plans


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
    if not planner.suits(problem, schedule):
        return False
    if problem.format and not tile_rules.can_decode(schedule, problem):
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
