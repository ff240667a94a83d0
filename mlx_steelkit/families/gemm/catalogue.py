"""Enumerations of a chip's product kernels: to emit them and to check them."""

import dataclasses
import itertools
from collections.abc import Iterator

from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.operands import ITEM_BYTES
from mlx_steelkit.core.quantized import FORMATS, Format
from mlx_steelkit.core.schedule import Layer, Schedule
from mlx_steelkit.families.gemm import examples, planner, tables, tile_rules
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.families.gemm.schedules import table_rows, table_schedules
from mlx_steelkit.runtime.plan import Plan, scheduled


def formats_in_turn() -> Iterator[Format]:
    """Every format, without end. The modes come first, and then neighbours differ in width."""
    first = [next(same) for _, same in itertools.groupby(FORMATS, lambda each: each.mode)]
    rest = sorted(set(FORMATS) - set(first), key=lambda each: (each.group, each.bits))
    return itertools.cycle(first + rest)


def every_row(chip: Chip) -> list[Plan]:
    """Every row in every dtype: with whole tiles, with edges and a batch, and with K split."""
    plans = []
    for schedule, dtype in itertools.product(table_schedules(chip), ITEM_BYTES):
        for problem, parts in zip(dense_forms(schedule, dtype), (1, 1, 3), strict=True):
            if schedule.layer in planner.layers(problem, chip):
                split = schedule._replace(parts=parts)
                plans.append(scheduled(problem, chip, split, "a table row"))
    return plans


def dense_forms(schedule: Schedule, dtype: str) -> tuple[Gemm, Gemm, Gemm]:
    """Whole, ragged and deep problems that the schedule takes."""
    bm, bn, bk = schedule.tile[:3]
    whole = Gemm("linear", bm, bn, bk, dtype, weight=True, addend="column")
    weight = not planner.suits(dataclasses.replace(whole, weight=False), schedule)
    tail = 3 if planner.suits(dataclasses.replace(whole, k=bk + 3), schedule) else 0
    m, n = bm + 3, bn + 3
    ragged = Gemm("addmm", m, n, bk + tail, dtype, (2,), weight=weight, addend="full", alpha=2)
    return whole, ragged, Gemm("matmul", m, n, 3 * bk + tail, dtype, weight=weight)


def every_quantized_row(chip: Chip) -> list[Plan]:
    """The same for quantized weights. Formats take turns, and so do the layouts that a row has."""
    plans, formats = [], formats_in_turn()
    for (layer, row), dtype in itertools.product(table_rows(chip, quantized=True), ITEM_BYTES):
        for form in ("whole", "ragged", "deep"):
            plans += _quantized_plans(chip, layer, row, dtype, form, formats)
    return plans


def _quantized_plans(
    chip: Chip, layer: Layer, row: tables.Row, dtype: str, form: str, formats: Iterator[Format]
) -> list[Plan]:
    """The row in the next format that it takes, or nothing if it cannot have this form."""
    schedule = Schedule(layer, row.loop, row.tile, 3 if form == "deep" else 1)
    shares_out_k = tile_rules.shares_out_k(schedule)
    weight = row.gated or shares_out_k or (form != "deep" if row.weight is None else row.weight)
    op = "linear" if weight and form == "whole" else "quantized_matmul"
    op = "gated_linear" if row.gated else op
    for format in itertools.islice(formats, len(FORMATS)):
        # The axis that groups run along is a whole number of them.
        line = max(planner.line_step(format, schedule), row.tile.bk * shares_out_k)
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
            return [scheduled(problem, chip, schedule, "a table row")]
    return []


def every_wiring(chip: Chip, dtype: str = "bfloat16") -> list[Plan]:
    """The other wirings and traced epilogues, on each layer as the tables would run them."""
    return [plan for each in examples.every_wiring(dtype) for plan in planner.plans(each, chip)]


def every_quantized_wiring(chip: Chip, dtype: str = "bfloat16") -> list[Plan]:
    """Gated, gathered and LoRA products, likewise."""
    problems = examples.every_quantized_wiring(dtype, formats_in_turn())
    return [plan for each in problems for plan in planner.plans(each, chip)]


def every_reduction(chip: Chip) -> list[Plan]:
    """The loss's forward pass on each layer, with a dense head and a quantized one."""
    problems = [
        examples.problem("linear_cross_entropy", (131, 195, 128), "bfloat16", True, format=format)
        for format in (None, FORMATS[0])
    ]
    return [plan for each in problems for plan in planner.plans(each, chip)]


def every_kernel(chip: Chip) -> list[Plan]:
    groups = (every_row, every_wiring, every_quantized_row, every_quantized_wiring, every_reduction)
    return [plan for group in groups for plan in group(chip)]


def checklist(chip: Chip) -> list[Plan]:
    """One plan, with edges, for each layer and wiring; for dense ones, in each loop and dtype."""
    kinds: dict[tuple[object, ...], Plan] = {}
    for plan in every_row(chip):
        if plan.problem.batch or plan.parts > 1:
            problem = dataclasses.replace(plan.problem, alpha=1)
            key = (plan.layer, plan.loop, plan.kernel, problem.dtype)
            kinds[key] = dataclasses.replace(plan, problem=problem)
    others = (_filling_widths, every_wiring, _quantized_kinds, every_reduction)
    return [*kinds.values(), *(plan for group in others for plan in group(chip))]


def _filling_widths(chip: Chip) -> list[Plan]:
    """Each of Hopper's widths between powers of two has an instruction of its own."""
    return [
        scheduled(dense_forms(schedule, "bfloat16")[0], chip, schedule, "a table row")
        for schedule in table_schedules(chip)
        if schedule.tile.bn.bit_count() > 1
    ]


def _quantized_kinds(chip: Chip) -> list[Plan]:
    """Formats take turns: one plan for each loop, then each layer's experts and LoRA."""
    formats = formats_in_turn()
    loops = {(layer, row.loop): row for layer, row in table_rows(chip, quantized=True)}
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
