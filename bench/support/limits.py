"""The least time that a row could take: from its FLOPs, its bytes and the card's limits."""

import functools
import math
from typing import Literal, NamedTuple

import mlx.core as mx

import mlx_steelkit as sk
from mlx_steelkit.runtime.plan import footprint
from mlx_steelkit.runtime.timing import in_turns

# Dense 16-bit FLOPs and bytes in a microsecond, from the data sheets of the SXM cards.
PEAKS = {"h100": (989.4e6, 3.35e6), "h200": (989.4e6, 4.8e6)}


class Aim(NamedTuple):
    """The time of `rival` over the kit's kernel time should be at least `least`."""

    least: float
    rival: Literal["peer", "stock", "floor", "bandwidth"]


def floor_us(plan: sk.Plan, work: float = 1) -> float:
    """`work` scales its FLOPs, and a padded batch's bytes. NaN on a chip of unknown limits."""
    flops, rate = PEAKS.get(plan.chip.name if plan.chip else "", (math.nan, math.nan))
    read = footprint(plan.problem) * (work if getattr(plan.problem, "ranged", False) else 1)
    return max(work * plan.problem.flops / flops, read / rate)


@functools.cache
def bandwidth(size: int = 2**30) -> float:
    """Bytes in a microsecond, as measured: by the faster of a read and a copy."""
    mx.eval(x := mx.contiguous(mx.ones(size // 4)))
    seconds = in_turns({"read": mx.sum, "copy": mx.negative}, [(x,)], room=4 * size)
    return 1e-6 * size * max(1 / seconds["read"], 2 / seconds["copy"])
