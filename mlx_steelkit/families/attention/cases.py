"""The cases of attention's first-use check. The reference is computed on the CPU, in float32."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_steelkit import sim
from mlx_steelkit.core.dtypes import is_floating
from mlx_steelkit.core.operands import ceil_div
from mlx_steelkit.families.attention import gradients, ragged, samples
from mlx_steelkit.families.attention.launches import preprocess
from mlx_steelkit.families.attention.paged import gathered
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.attention.source import variant_of
from mlx_steelkit.families.attention.unfused import Unfused
from mlx_steelkit.runtime.family import Case
from mlx_steelkit.runtime.plan import Plan, footprint
from mlx_steelkit.runtime.samples import Storage, on_cpu, require_bytes, small_chip, stored_as

# How the arrays lie, whether the mask is causal, and its window.
_CASES = (
    (Storage("rows"), True, 0),
    (Storage("rows"), False, 0),
    (Storage("rows", 1), True, 50),
    (Storage("columns"), False, 50),
)
# Weights are rounded to 16 bits. Logits are spread so that losing a key shows in some row.
_TOLERANCE = 2.0**-6
_LSE_TOLERANCE = 2.0**-9
_LOGIT_SPREAD = 1.5
_VERIFIED_QUERIES = 64


def cases(plan: Plan[Attention], run: sim.Run | None) -> Iterator[Case]:
    for index, (storage, causal, window) in enumerate(_CASES):
        with mx.stream(mx.cpu):
            small, arrays, forward = _posed(_miniature(plan, causal, window, is_long=index == 0))
            spoiled = arrays | _with_nan_in_unused_keys(small.problem, arrays)
            mx.eval(arrays, forward, spoiled)
        flat = {"row_stats", *small.problem.flex_operands()}
        stored = {role: x if role in flat else _stored(x, storage) for role, x in spoiled.items()}
        if small.problem.goal == "queries":
            given = (_stored(x, storage) for x in forward[:3])
            launch = preprocess(small, run, poison=True)
            stored["row_stats"], stored["cotangent"] = launch(*given, forward[3])
        judge = on_cpu(count_wrong, small.problem, arrays)
        yield Case(f"by {storage.order}", small, list(stored.values()), judge)


def random_cases(plan: Plan[Attention]) -> list[Case]:
    """Where it can, it verifies only the last queries, which bounds the reference's memory."""
    require_bytes(2 * (footprint(plan.problem) + samples.scratch(plan.problem)), plan.problem)
    plan, arrays, _ = _posed(plan)
    mx.eval(arrays)
    problem, judge = plan.problem, functools.partial(count_wrong, plan.problem, arrays)
    count = min(problem.queries, _VERIFIED_QUERIES)

    def of_last(results: Sequence[mx.array]) -> int:
        last = arrays | {"q": arrays["q"][:, :, -count:]}
        return count_wrong(
            replace(problem, queries=count), last, [x[:, :, -count:] for x in results]
        )

    by_position = problem.mask or problem.extra_dim or problem.flex_operands() or problem.paging
    by_position = by_position or problem.goal != "result"
    return [Case("random values", plan, list(arrays.values()), judge if by_position else of_last)]


def _stored(x: mx.array, storage: Storage) -> mx.array:
    with mx.stream(mx.cpu):
        wide = x.astype(mx.float32) if is_floating(x) else x
        mx.eval(wide)
    return stored_as(np.array(wide), storage, x.dtype)


def _with_nan_in_unused_keys(
    problem: Attention, arrays: Mapping[str, mx.array]
) -> dict[str, mx.array]:
    """The parts of a ragged batch's K and V. A finite key would hide a stray read once masked."""
    if not problem.is_ragged:
        return {}
    keys = np.arange(problem.keys)
    if paging := problem.paging:
        is_used = np.zeros((paging.pages, paging.size, 1, 1), bool)
        sequence, key = np.nonzero(keys < np.array(arrays["lengths"])[:, None])
        pages = np.array(arrays["block_tables"])[sequence, key // paging.size]
        is_used[pages, key % paging.size] = True
    else:
        ranges = np.array(arrays["key_ranges"])
        is_used = ((keys >= ranges[:, :1]) & (keys < ranges[:, 1:]))[:, None, :, None]
    return {
        role: mx.where(mx.array(is_used), x, mx.nan)
        for role, x in arrays.items()
        if role.partition("_")[0] in ("k", "v") and is_floating(x)
    }


def _miniature(plan: Plan[Attention], causal: bool, window: int, is_long: bool) -> Plan[Attention]:
    """The same variant on two tiles for each of several matrices, and a few ragged blocks."""
    assert plan.schedule is not None and plan.chip is not None
    problem, (bm, bn, *_), parts = plan.problem, plan.schedule.tile, min(plan.parts, 2)
    group = min(problem.group, 3)
    rows, lines = bm + 3, (2 * parts + 1) * bn + 5
    rows = ceil_div(rows, group) if plan.loop == "decode" else rows
    lines = max(lines, rows + 5)
    if is_long and problem.is_ragged and parts > 1:
        # The device splits only a sequence that is long enough.
        lines = max(lines, (parts * ragged.least_blocks(plan) + 1) * bn + 5)
    queries, keys = (lines, rows) if problem.goal == "keys" else (rows, lines)
    batch = 4 if problem.is_ragged else 2
    problem = samples.resized(
        problem, batch=batch, heads=2 * group, kv_heads=2, queries=queries, keys=keys
    )
    if not problem.flex_operands():
        causal = causal or bool(problem.paging)
        problem = replace(problem, causal=causal, window=window, softcap=3 * bool(problem.softcap))
    chip = small_chip(plan.chip, 3 * parts, variant_of(plan).one_tile)
    small = Plan(problem, chip, plan.schedule._replace(parts=parts), "the first-use check")
    assert variant_of(small) == variant_of(plan)
    return small


def _posed(plan: Plan[Attention]) -> tuple[Plan[Attention], dict[str, mx.array], list[mx.array]]:
    """Operands, a scale that suits them, and what a backward pass's row stats were made from."""
    problem, given = plan.problem, []
    arrays = samples.operands(problem, (problem.batch, problem.heads))
    k = Unfused(problem, arrays).densified(mx.float32).arrays["k"]
    scale = _LOGIT_SPREAD / float(mx.sqrt(mx.square(k).sum(3).mean()))
    problem = replace(problem, scale=scale * problem.form.scale)
    if problem.goal != "result":
        forward = replace(problem, sinks=False)
        result, lse_parts = Unfused(forward, arrays).densified(mx.float32).results()
        cotangent = arrays["cotangent"]
        d_lse = cotangent[..., 0].astype(mx.float32)
        given = [result.astype(cotangent.dtype), lse_parts, cotangent, d_lse]
        arrays["row_stats"] = gradients.row_stats(*given)
    return replace(plan, problem=problem), arrays, given


def count_wrong(
    problem: Attention, arrays: Mapping[str, mx.array], results: Sequence[mx.array]
) -> int:
    """How many results are further from float32's than rounding explains."""
    if problem.goal != "result":
        whole = Unfused(problem, arrays).densified(mx.float32)
        roles = ["q"] if problem.goal == "queries" else ["k", "v"]
        return sum(map(_count_apart, results, gradients.in_chunks(whole, roles).values()))
    if problem.paging:
        expected = gathered.results(problem, arrays, _in_float32)
    else:
        expected = _in_float32(Unfused(problem, arrays))
    wrong = _count_apart(results[0], expected[0])
    if problem.has_lse:
        lse, exact = results[1].sum(-1), expected[1].sum(-1)
        wrong += int(
            (~mx.isclose(lse, exact, _LSE_TOLERANCE, _LSE_TOLERANCE, equal_nan=True)).sum()
        )
    return wrong


def _in_float32(whole: Unfused) -> list[mx.array]:
    return whole.densified(mx.float32).results()


def _count_apart(result: mx.array, reference: mx.array) -> int:
    """An error follows the size of its own element, of its row, and of rows at large."""
    known = mx.where(mx.isfinite(reference), mx.abs(reference), 0)
    rows = mx.sqrt(mx.square(known).mean(-1, keepdims=True))
    is_near = mx.abs(result - reference) <= _TOLERANCE * (known + rows + rows.mean())
    return int((~(is_near | (mx.isnan(result) & mx.isnan(reference)))).sum())
