"""A ragged batch's work list: how much room it needs, and the launch that makes it.

kernels/attention_schedule.h says how it is made, and why it fits.
"""

import functools
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core.operands import ceil_div
from mlx_steelkit.core.quirks.residency import lasting
from mlx_steelkit.families.attention.planner import LAYERS
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.runtime.binder import Launch, Step
from mlx_steelkit.runtime.launchers import MIN_DEVICE_SIZE, threadgroups
from mlx_steelkit.runtime.plan import Plan

_ITEM_WORDS = 16  # as WorkItem in attn/work_list.h
_MAX_SCHEDULERS = 1024  # since each of them sums over all the sequences


class Room(NamedTuple):
    """The most that any contents of the tables can need."""

    items: int
    tiles: int  # an item is one for each head, or for each group of heads
    slots: int  # of partial results, each for all of a token's heads


def room(plan: Plan[Attention]) -> Room:
    assert plan.tile is not None
    problem, bm, packed = plan.problem, plan.tile.bm, _packed(plan)
    row_blocks, most_queries = (
        problem.batch * ceil_div(problem.queries * packed, bm),
        problem.queries,
    )
    if problem.paging and problem.paging.has_starts:
        # Each sequence may end in a short block, as may the tokens before and after them all.
        row_blocks = problem.tokens * packed // bm + min(problem.tokens, problem.batch + 2)
        most_queries = problem.tokens
    more = row_blocks * plan.parts * (plan.parts > 1)
    slots = problem.tokens + more * min(most_queries, ceil_div(bm, packed))
    return Room(row_blocks + more, (row_blocks + more) * problem.heads // packed, slots)


def _packed(plan: Plan[Attention]) -> int:
    return plan.problem.group if is_grouped(plan.problem, plan.layer, plan.loop) else 1


def is_grouped(problem: Attention, layer: str, loop: str | None) -> bool:
    """Whether a group's heads share a tile. Among prompts, that keeps a lone query's tiles few."""
    return loop == "decode" or (problem.paging is not None and layer != "nax")


def scheduling(plan: Plan[Attention], source: KernelSource, views: dict[str, list[Step]]) -> Launch:
    """Its "tiling" carries two sizes in its shape: as values, each size would need an upload."""
    assert plan.chip is not None
    problem = plan.problem
    sizes = (
        (problem.tokens, problem.paging.pages)
        if problem.paging
        else (problem.queries, problem.keys)
    )
    shaped: Step = functools.partial(mx.broadcast_to, shape=(*sizes, MIN_DEVICE_SIZE))
    outputs = {
        "work_list": (1 + room(plan).items, _ITEM_WORDS),
        "token_splits": (*problem.by_token, 2),
    }
    sequences = problem.batch + 2 * bool(problem.paging and problem.paging.has_starts)
    grid = threadgroups(plan.chip, min(sequences, _MAX_SCHEDULERS))
    return Launch(source, grid, outputs, views | {"tiling": [shaped]}, spare=-(2**30))


def tiling(plan: Plan[Attention]) -> mx.array:
    """As Tiling in kernels/attention_schedule.h."""
    assert plan.tile is not None
    bm, bn = plan.tile[:2]
    return _numbers(bm, bn, _packed(plan), plan.parts, least_blocks(plan), *plan.problem.reach, 0)


def least_blocks(plan: Plan[Attention]) -> int:
    """Of a split."""
    assert plan.tile is not None
    return ceil_div(LAYERS[plan.layer].least_keys(plan.tile, plan.loop == "decode"), plan.tile.bn)


@functools.lru_cache(maxsize=256)
def _numbers(*values: int) -> mx.array:
    return lasting(mx.array(values, mx.int32))
