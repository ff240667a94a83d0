"""Products at sizes that are safe to time, and operands for them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_steelkit.core.operands import Shape
from mlx_steelkit.families.gemm.compare import count_wrong
from mlx_steelkit.families.gemm.problem import Gathering, Gemm, Segmenting, resized_batch
from mlx_steelkit.families.gemm.samples import random_operands
from mlx_steelkit.runtime import budget
from mlx_steelkit.runtime.family import Case, Trial
from mlx_steelkit.runtime.plan import Plan, footprint
from mlx_steelkit.runtime.samples import require_bytes
from mlx_steelkit.runtime.timing import Arguments

_STEP = 512  # sizes keep their remainders modulo any tile
_LEAST = 1024  # a shorter axis would change what limits the kernel


def bounded(plan: Plan[Gemm], limit: float = math.inf, memory: int | None = None) -> Gemm:
    tile = plan.tile
    assert tile is not None
    tables = tuple((spread, min(length, 2**16)) for spread, length in plan.problem.inputs)
    plan = replace(plan, problem=replace(plan.problem.touched, inputs=tables))
    return budget.shrunk(
        plan, limit, smaller, lambda x: x.tiles(tile), lambda x: scratch(x, plan.parts), memory
    )


def smaller(problem: Gemm) -> Iterator[Gemm]:
    """Fewer matrices of the same kind, and else the longest axis by a quarter."""
    wiring = problem.wiring
    if isinstance(wiring, Gathering):
        wiring = replace(wiring, a_batch=_halved(wiring.a_batch), b_batch=_halved(wiring.b_batch))
    fewer = replace(problem, batch=_halved(problem.batch), wiring=wiring)
    if fewer.batches != problem.batches:
        yield replace(fewer, k=_less(problem.k, 2)) if isinstance(wiring, Segmenting) else fewer
    sizes = {"k": problem.k, "n": problem.n, "m": problem.m}
    for axis, size in sorted(sizes.items(), key=lambda each: -each[1]):
        if size >= _LEAST + _STEP:
            shorter: dict[str, Any] = {axis: min(_less(size, 4), size - _STEP)}
            yield replace(problem, **shorter)


def _less(size: int, share: int) -> int:
    return size - size // share // _STEP * _STEP


def scratch(problem: Gemm, parts: int = 1) -> int:
    """Float32 sums, any steps after them that do not fuse, and stock's copies of operands."""
    steps = min(len(problem.program.nodes), 4) if problem.program else 0
    is_one_op = replace(problem, format=None).is_plain and not (
        problem.addend or any(problem.global_scales)
    )
    arrays = 0 if is_one_op else 2 * len(problem.sides) + steps
    sums = 4 * problem.outputs * (arrays + (parts if parts > 1 else 0))
    is_decoded = problem.format is not None and problem.format.bits == 1
    copies = 8 if is_decoded else 3 if problem.out_dtype or problem.wiring else 0
    return sums + copies * footprint(replace(problem, format=None) if is_decoded else problem)


def _halved(batch: Shape) -> Shape:
    count = math.prod(batch)
    return resized_batch(batch, max(2, count // 2)) if count > 2 else batch


def trial(plan: Plan[Gemm], limit: float, memory: int | None) -> Trial:
    problem = bounded(plan, limit, memory)
    return Trial(
        [replace(plan, problem=problem)], _arguments(problem), scratch(problem, plan.parts)
    )


def random_cases(plan: Plan[Gemm]) -> list[Case]:
    """Verifying a result takes float32 copies of everything, several times over."""
    problem = plan.problem
    require_bytes(12 * footprint(replace(problem, format=None)), problem)

    def case(arrays: Sequence[mx.array]) -> Case:
        named = zip(problem.operands(), arrays, strict=True)
        live = math.prod(float(x.astype(mx.bool_).mean()) for role, x in named if "mask" in role)
        return Case("random values", plan, arrays, lambda y: count_wrong(problem, y, arrays), live)

    return [case(arrays) for arrays in _arguments(problem)]


def _arguments(problem: Gemm) -> Arguments:
    """Random operands from their own key. Where the op implies no layout, B comes in both."""
    a, b, *c = random_operands(problem)
    arguments = [(a, b, *c)]
    if not (problem.weight or problem.format):
        by_columns = b.reshape(*b.shape[:-2], b.shape[-1], b.shape[-2]).swapaxes(-1, -2)
        arguments.append((a, by_columns, *c))
    mx.eval(arguments)
    return arguments
