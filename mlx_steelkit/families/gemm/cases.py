"""The cases of a product's first-use check.

Inputs are small whole numbers, so every sum is exact and one wrong element shows. After a norm they
are still much closer than one term. The reference is computed on the CPU.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.families.gemm import compare, reduction, samples, stock, tile_rules
from mlx_steelkit.families.gemm.problem import Gathering, Gemm, Masking, resized_batch
from mlx_steelkit.families.gemm.source.variant import variant_of
from mlx_steelkit.families.gemm.stock import densified
from mlx_steelkit.runtime import budget
from mlx_steelkit.runtime.family import Case
from mlx_steelkit.runtime.plan import Plan, footprint
from mlx_steelkit.runtime.samples import PITCH, Storage, on_cpu, small_chip, stored_as

# A's and B's, covering each stride branch of every loader.
STORAGES = (
    *itertools.product((Storage("rows"), Storage("columns")), repeat=2),
    (Storage("rows", 1), Storage("columns", 2)),
    (Storage("columns", 4), Storage("rows", 1)),
    (Storage("rows", 2), Storage("rows", 4)),
    (Storage("rows", 8), Storage("rows", 8)),
    (Storage("columns", 1), Storage("strided")),
    (Storage("strided"), Storage("columns", 1)),
)
_WEIGHTS = ("b", "b_scales", "up", "up_biases")  # the rest lie as A does
# A traced function's operations differ from MLX's in their last places.
_FUNCTION_TOLERANCE = 1e-3
_REDUCTION_TOLERANCE = 2e-5
# A floor or a comparison can make a whole step of that, so a result may match any of these.
_NUDGES = (0, -4e-6, 4e-6)


def cases(plan: Plan[Gemm]) -> Iterator[Case]:
    random = np.random.default_rng(0)
    for index, (of_a, of_b) in enumerate(STORAGES):
        small = miniature(plan, shared_b=index % 2 == 0)
        require_suitable(small, variant_of(small) == variant_of(plan))
        problem = small.problem
        values = values_for(problem, random)
        arrays = list(stored(problem, values, of_a, of_b).values())
        judge = on_cpu(count_wrong, problem, values)
        yield Case(f"A by {of_a.order}, B by {of_b.order}", small, arrays, judge)


def require_suitable(small: Plan, has_its_variant: bool) -> None:
    """A tuning file can name any tile. NumPy's values take several times their footprint."""
    if not has_its_variant or footprint(small.problem) > budget.MEMORY / 16:
        raise ValueError(f"no small problem suits the tile {small.tile}")


def values_for(problem: Gemm, random: np.random.Generator) -> dict[str, np.ndarray]:
    return {role: _values(problem, role, random) for role in problem.operands()}


def stored(
    problem: Gemm, values: dict[str, np.ndarray], of_a: Storage, of_b: Storage
) -> dict[str, mx.array]:
    return {
        role: stored_as(values[role], of_b if role in _WEIGHTS else of_a, dtype_named(dtype))
        for role, (_, dtype) in problem.operands().items()
    }


def _values(problem: Gemm, role: str, random: np.random.Generator) -> np.ndarray:
    shape, dtype = problem.operands()[role]
    if role == "segments":
        # Empty, reversed, overlapping and overhanging ones too.
        low = 0 if dtype.startswith("u") else -9
        return random.integers(low, min(problem.k + 9, np.iinfo(dtype).max), shape)
    if (values := samples.structure(problem, role, random)) is not None:
        if role in ("lhs", "rhs") and values.size > 2:
            values.flat[-1 if role == "rhs" else 0] = 100  # names no matrix
        return values
    if problem.reduces and role == "a":
        # In a row of large logits only the peak counts. In a row of small ones, every one does.
        return random.integers(-2, 3, shape) * 0.5 ** (5 * np.arange(problem.m)[:, None] % 13)
    return random.integers(1 if role in problem.input_roles else -2, 3, shape)


def count_wrong(problem: Gemm, values: dict[str, np.ndarray], result: mx.array) -> int:
    lost = np.zeros(problem.batch, bool)
    for role in values.keys() & {"lhs", "rhs"}:
        lost |= values[role] == 100
        values[role] = np.where(values[role] == 100, 0, values[role])
    arrays = {
        role: mx.array(values[role]).astype(dtype_named(dtype))
        for role, (_, dtype) in problem.operands().items()
    }
    dense, weights = densified(problem, arrays)
    sums = stock.sums(dense, weights, mx.float32)
    errors = compare.norm_errors(dense, weights) if problem.norm else []
    is_lost = mx.array(lost)[..., None, None]
    if problem.program is None and errors:
        return int(compare.apart(result, sums[0], errors[0]).sum())
    if problem.program is None and not problem.reduces:
        exact = mx.where(is_lost, math.nan, sums[0]).astype(result.dtype)
        return int(mx.sum(~(mx.equal(result, exact) | (mx.isnan(result) & mx.isnan(exact)))))

    # One 16-bit step of the function may round the other way.
    nodes = problem.program.nodes if problem.program else ()
    narrow = any(node.dtype in ("float16", "bfloat16") and node.args for node in nodes)
    tolerance = 2.0**-6 if narrow else _FUNCTION_TOLERANCE if nodes else _REDUCTION_TOLERANCE
    inputs = [arrays[role] for role in problem.input_roles]
    wrong = mx.array(True)
    drift = compare.drift(problem.program, sums, errors, inputs) if problem.program else 0
    for nudge in _NUDGES:
        reference = problem.program.evaluate(sums, inputs, nudge) if problem.program else sums[0]
        reference = mx.where(is_lost, math.nan, reference)
        if problem.reduces:
            reference = reduction.terms(reference, arrays["targets"])
        wrong &= compare.apart(result, reference, tolerance * (1 + mx.abs(reference)) + drift)
        if not wrong.any():
            break
    return int(wrong.sum())


def miniature(plan: Plan, shared_b: bool) -> Plan:
    """The same variant on 2 x 2 tiles and several K blocks, with edges where it has edge code."""
    assert plan.schedule is not None and plan.chip is not None
    variant, problem, wiring = variant_of(plan), plan.problem, plan.problem.wiring
    parts = {0: 1, 1: 2}.get(variant.ways, 17)
    least = wiring.block if isinstance(wiring, Masking) else 1
    # The axis that B's groups run along is a whole number of them.
    steps = [1, 1, 1]
    steps[2 if problem.weight else 1] = problem.format.group if problem.format else 1
    units = map(max, plan.schedule.tile[:3], steps, [least] * 3)
    # Where simdgroups share out K, some must come round to a second block.
    blocks = max(2, parts, plan.schedule.tile.wn * tile_rules.shares_out_k(plan.schedule))
    blocks += plan.schedule.tile.wn * tile_rules.takes_turns(plan.schedule, problem)
    if plan.loop == "streaming":  # its ring must come round
        blocks = max(blocks, min(parts, 2) * tile_rules.MOST_STREAMED_STAGES)
    m, n, k = (
        count * size + (size if whole else min(size, max(3, step)))
        for count, size, step, whole in zip(
            (1, 1, blocks), units, steps, variant.whole, strict=True
        )
    )
    if plan.loop == "block_scaled":
        # Lines of scales with gaps between them would be decoded, and leave matmul2d's way untried.
        assert problem.format is not None
        k += -k % math.lcm(PITCH * problem.format.group, plan.schedule.tile.bk)
    if plan.loop == "streaming":
        # Otherwise scales would be copied one by one, and leave the usual way untried.
        k += -k % plan.schedule.tile.bk
    batch = resized_batch(problem.batch, 3 if wiring else 2)
    if isinstance(wiring, Gathering):
        wiring = replace(
            wiring,
            a_batch=resized_batch(wiring.a_batch, 2),
            b_batch=resized_batch(wiring.b_batch, 4),
        )
        if wiring.sorted:
            batch, m = (4 * m,), 1
    # A table's extents are among the inputs, and so are made up too: at most 2 on each axis.
    inputs = tuple((spread, max(1024, min(length, 16384))) for spread, length in problem.inputs)
    shared_b = shared_b or math.prod(batch) == 1
    problem = replace(
        variant.form,
        op=problem.op,
        m=m,
        n=n,
        k=k,
        batch=batch,
        shared_b=shared_b,
        wiring=wiring,
        inputs=inputs,
    )
    chip = small_chip(plan.chip, parts, variant.one_tile)
    return Plan(problem, chip, plan.schedule._replace(parts=parts), "the first-use check")
