"""All that a plan's source depends on. Sizes are not part of it."""

import itertools
from dataclasses import replace
from typing import NamedTuple

from mlx_steelkit.core.schedule import Layer, Loop, Tile
from mlx_steelkit.families.gemm.planner import FEW_PARTS
from mlx_steelkit.families.gemm.problem import Gemm, Masking, Segmenting
from mlx_steelkit.families.gemm.tables import PIPELINED_LOOPS
from mlx_steelkit.runtime.launchers import has_one_tile
from mlx_steelkit.runtime.plan import Plan

# The Metal loops that leave out the edge code of an axis whose tiles are all whole.
_SPECIALISED = ("staged", "fragments", "thin", "whole_tile", "decoded", "block_scaled")


class Variant(NamedTuple):
    layer: Layer
    loop: Loop
    tile: Tile
    form: Gemm  # the problem, without its sizes
    axes: int  # batch axes that the kernel walks
    rank: int  # of the result, where an input besides A and B has the batch's axes
    whole: tuple[bool, bool, bool]
    ways: int  # threads that share one split-K sum; 0 without split-K
    one_tile: bool  # the grid has a threadgroup for every tile, whatever the strides

    def strides(self, role: str) -> str:
        """Of an input with the result's rank. A constant rank saves a buffer."""
        assert self.rank, f"variant_of does not know that {role} has the batch's axes"
        return f"{{&{role}_strides[0], {self.rank}}}"

    @property
    def is_persistent(self) -> bool:
        return self.loop in PIPELINED_LOOPS


def variant_of(plan: Plan) -> Variant:
    assert plan.schedule is not None
    layer, loop, tile, parts = plan.schedule
    problem = plan.problem
    spreads = {problem.addend, problem.up_addend, *(spread for spread, _ in problem.inputs)}
    is_ranked = problem.wiring is not None or spreads & {"row", "full"}
    has_edges = layer == "hopper" or loop not in _SPECIALISED
    return Variant(
        layer,
        loop,
        tile,
        problem.without_sizes(),
        axes=_axes(problem, layer),
        rank=len(problem.batch) + 2 if is_ranked else 0,
        whole=(False, False, False) if has_edges else _whole(problem, tile),
        ways=0 if parts == 1 else 8 if parts > FEW_PARTS else 1,
        one_tile=has_one_tile(plan, most_tiles(problem, tile), launched_tiles(plan)),
    )


def launched_tiles(plan: Plan) -> int:
    """Whether a batch stacks depends on strides, which only the kernel sees. Where it costs few
    idle threadgroups, a Metal grid provides for a batch that does not."""
    assert plan.tile is not None
    stacked, most = plan.problem.tiles(plan.tile), most_tiles(plan.problem, plan.tile)
    return most if plan.layer != "hopper" and most <= 2 * stacked else stacked


def most_tiles(problem: Gemm, tile: Tile) -> int:
    return replace(problem, shared_b=False).tiles(tile)


def _axes(problem: Gemm, layer: Layer) -> int:
    """On Hopper, one and two share a kernel. On Metal each costs 64-bit multiplies."""
    if layer == "hopper":
        return problem.batch_axes and max(2, problem.batch_axes)
    return max(len(list(itertools.dropwhile((1).__eq__, batch))) for batch in problem.batches)


def _whole(problem: Gemm, tile: Tile) -> tuple[bool, bool, bool]:
    wiring = problem.wiring
    span = wiring.block if isinstance(wiring, Masking) else int(isinstance(wiring, Segmenting))
    return (
        problem.m % tile.bm == 0,
        problem.n % tile.bn == 0,
        problem.k % tile.bk == 0 and span % tile.bk == 0,
    )
