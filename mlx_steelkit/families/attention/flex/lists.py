"""From the kinds of a mask's blocks to the lists that attn/block_mask.h walks."""

import threading
import weakref
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.families.attention.problem import MAX_LENGTH, Attention
from mlx_steelkit.runtime.launchers import MIN_DEVICE_SIZE
from mlx_steelkit.runtime.plan import Plan

EMPTY, PARTIAL, FULL = range(3)


class Layout(NamedTuple):
    """What a kernel's tiles need of the lists. The first three count the mask's blocks."""

    heads: int  # that share a tile
    rows: int  # in a row of the lists
    columns: int  # in a listed block
    width: int  # of a listed block
    length: int  # of a row block
    is_transposed: bool
    straddles: bool  # a row block may reach into the next row

    @staticmethod
    def of(plan: Plan) -> "Layout":
        problem, tile = plan.problem, plan.tile
        assert isinstance(problem, Attention) and problem.blocks and tile
        _, heads, size = problem.blocks
        packed = problem.group if plan.loop == "decode" else 1
        height, width = max(tile.bm, size), max(tile.bn, size)
        is_transposed = problem.goal == "keys"
        return Layout(
            min(packed, heads),
            height // size,
            width // size,
            width,
            problem.queries if is_transposed else problem.keys,
            is_transposed,
            straddles=tile.bm % packed != 0 and problem.queries > height,
        )


# By the id of an array of kinds, for as long as that array lives. A list is lazy, and only the
# thread that made it can evaluate it.
_derived: dict[int, threading.local] = {}


def keep_with(kinds: mx.array) -> None:
    """Lists of this very object are then made once in each thread. It must never be assigned to."""
    _derived[id(kinds)] = threading.local()
    weakref.finalize(kinds, _derived.pop, id(kinds))


def listed(kinds: mx.array, layout: Layout) -> mx.array:
    own = _derived.get(id(kinds))
    known: dict[Layout, mx.array] = vars(own).setdefault("lists", {}) if own else {}
    if layout not in known:
        known[layout] = _derive(kinds, layout)
    return known[layout]


def _derive(kinds: mx.array, layout: Layout) -> mx.array:
    kinds = kinds.swapaxes(2, 3) if layout.is_transposed else kinds
    for axis, count in enumerate(layout[:3], 1):
        kinds = merged(kinds, axis, count)
    kinds = mx.repeat(kinds, layout.heads, 1) if layout.heads > 1 else kinds
    if layout.straddles:
        following = mx.concatenate([kinds[:, :, 1:], kinds[:, :, -1:]], 2)
        kinds = mx.where(kinds == following, kinds, PARTIAL)

    firsts, is_live = mx.arange(0, layout.length, layout.width), kinds != EMPTY
    widths = mx.where(is_live, mx.minimum(layout.length - firsts, layout.width), 0)
    entries = mx.sort(mx.where(is_live, firsts + (kinds == FULL), MAX_LENGTH), axis=3)
    rows = mx.concatenate([widths.sum(3, keepdims=True), entries], 3)
    if rows.shape[3] < MIN_DEVICE_SIZE:
        rows = mx.pad(rows, [(0, 0)] * 3 + [(0, MIN_DEVICE_SIZE - rows.shape[3])])
    return mx.contiguous(rows)


def merged(kinds: mx.array, axis: int, count: int) -> mx.array:
    """Each `count` blocks along an axis as one, which is partial unless they agree."""
    if count == 1:
        return kinds
    extent = kinds.shape[axis]
    members = mx.minimum(mx.arange(extent + -extent % count), extent - 1).reshape(-1, count)
    groups = mx.take(kinds, members, axis)
    least = groups.min(axis + 1)
    return mx.where(least == groups.max(axis + 1), least, PARTIAL)
