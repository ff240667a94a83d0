"""Keeps hidden positions out of derivatives, where a score function may be infinite or NaN.

`mx.where` will not do: its derivatives multiply by the condition, and zero times NaN is NaN.
"""

from collections.abc import Sequence
from typing import cast

import mlx.core as mx

from mlx_steelkit.core.derivatives import with_rules


def masked(x: mx.array, seen: mx.array) -> mx.array:
    """`x` where `seen` and zero elsewhere, as is each of its derivatives."""
    return cast(mx.array, _masked(*mx.broadcast_arrays(x, mx.stop_gradient(seen))))


def _mapped(inputs: Sequence[mx.array], axes: Sequence[int | None]) -> tuple[mx.array, int]:
    pairs = zip(inputs, axes, strict=True)
    return masked(*(x if axis is None else mx.moveaxis(x, axis, 0) for x, axis in pairs)), 0


_masked = with_rules(
    lambda x, seen: mx.where(seen, x, 0),
    lambda primals, cotangent, _: (masked(cotangent, primals[1]), mx.zeros_like(primals[1])),
    lambda primals, tangents: masked(tangents[0], primals[1]),
    _mapped,
)


def moved_into_sight(arrays: Sequence[mx.array], seen: mx.array) -> list[mx.array]:
    """Each array in the shape of `seen`, with one seen position's value at every hidden one."""
    found = [mx.broadcast_to(x, seen.shape) for x in arrays]
    anchors, rest = [mx.stop_gradient(x) for x in found], seen
    for axis in range(seen.ndim):
        others = [each for each in range(seen.ndim) if each != axis]
        first = mx.stop_gradient(rest.any(others).argmax(keepdims=True))
        rest, *anchors = (mx.take(x, first, axis) for x in (rest, *anchors))
    return [mx.where(seen, x, anchor) for x, anchor in zip(found, anchors, strict=True)]
