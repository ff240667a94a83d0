"""The masks on hand-written scores, as one mask of the kit's.

They differ in a row where every key is masked. There the kit gives zeros, but a softmax gives NaN
if the mask is -inf, and otherwise the mean of the values, since the mask has replaced or swamped
each score. Such a row is unmasked, and its query is set to NaN or to zero, which has that effect.
Unmasking raises a row's logits but not its sink, so with sinks the result is then rescaled.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_steelkit.fuser.graph import Value, make
from mlx_steelkit.fuser.rules.bands import causal_window
from mlx_steelkit.fuser.views import compact, number

# A score that is replaced by this or less has no weight. It is -10,000 in bfloat16.
_HIDDEN = -9984.0


class Mask(NamedTuple):
    """`scores + array`, or with a `fill`, `where(array, scores, fill)`."""

    array: Any  # a Value, and later its array. It broadcasts to the scores, and has their rank
    fill: float | None
    dtype: mx.Dtype  # to which the scores are then rounded
    is_partial: bool = False  # it is on the second product alone, and the first is added to it


class Unmasked(NamedTuple):
    """Operands in which no row is wholly masked."""

    mask: mx.array
    queries: list[mx.array]  # of each product
    sinks: mx.array | None
    fill: mx.array  # what each unmasked row's logits were, and zero for the others


def swamping(dtype: mx.Dtype) -> float:
    """Added to this or less, a score is rounded to a multiple of 16 or more."""
    return -16 / mx.finfo(dtype).eps


def hides(value: Value) -> bool:
    """Whether it is a constant that leaves a key no weight, as its score or added to that."""
    return (number(value) or 0) <= _HIDDEN


def negated(condition: Value) -> Value:
    return make("LogicalNot", [condition], condition.shape, mx.bool_)


def as_window(masks: Sequence[Mask], queries: int, keys: int) -> int | None:
    """The `window_size`, if all that the masks do is what "causal" does."""
    if len(masks) != 1:
        return None
    visible = masks[0].array if masks[0].fill is not None else _zeros_of(masks[0].array)
    return causal_window(visible, queries, keys) if visible else None


def _zeros_of(addend: Value) -> Value | None:
    """Where an additive mask is zero, if it hides every other key."""
    view = addend.made_by("Reshape", "ExpandDims")
    if view and view.inputs[0].shape == addend.shape[-2:]:
        return _zeros_of(view.inputs[0])
    if choice := addend.made_by("Select"):
        condition, first, second = choice.inputs
        if number(first) == 0 and hides(second):
            return compact(condition)
        if number(second) == 0 and hides(first):
            return negated(compact(condition))
    if product := addend.made_by("Multiply"):
        for value, factor in (product.inputs, product.inputs[::-1]):
            cast = value.made_by("AsType")
            if cast and cast.inputs[0].dtype == mx.bool_:
                is_mask = hides(factor) and number(factor) != -math.inf  # 0 * -inf is NaN
                return negated(cast.inputs[0]) if is_mask else None
    return None


def is_boolean(masks: Sequence[Mask]) -> bool:
    fill = masks[0].fill
    return fill is not None and all(each.fill == fill and not each.is_partial for each in masks)


def joined(masks: Sequence[Mask]) -> mx.array:
    """One boolean mask if that will do, or else an additive one."""
    return _visible(masks) if is_boolean(masks) else _applied(masks)


def _applied(masks: Sequence[Mask]) -> mx.array:
    """What they make of scores that are zero."""
    total = None
    for array, fill, dtype, _ in masks:
        if fill is None:
            total = array if total is None else total + array
        else:
            total = mx.where(array, 0 if total is None else total, mx.array(fill, dtype))
        total = total.astype(dtype)
    assert total is not None
    return total


def _visible(masks: Sequence[Mask]) -> mx.array:
    conditions = [each.array for each in masks if each.fill is not None] or [mx.array(True)]
    return math.prod(conditions[1:], start=conditions[0])


def unmasked(
    masks: Sequence[Mask], queries: Sequence[mx.array], sinks: mx.array | None
) -> Unmasked:
    mask, void = joined(masks), math.nan if sinks is None else 0  # the query of a row of -inf
    if is_boolean(masks):
        is_blank = ~mask.any(-1, keepdims=True)
        blank = void if masks[0].fill == -math.inf else 0
        queries = [mx.where(is_blank, blank, q) for q in queries]
        fill = _applied([masks[0]._replace(array=~is_blank)])
        return Unmasked(mask | is_blank, queries, sinks, fill)

    top = mx.stop_gradient(mask.max(-1, keepdims=True))
    is_void, wide = top == -math.inf, top.astype(mx.float32)
    is_swamped = wide <= swamping(masks[-1].dtype)
    for count, dtype in enumerate([each.dtype for each in masks], 1):
        if swamping(dtype) > swamping(masks[-1].dtype):  # only the masks so far were rounded to it
            is_lost = _applied(masks[:count]) <= swamping(dtype)
            is_swamped |= mx.where(is_lost, -math.inf, mask).max(-1, keepdims=True) < top

    def blanked(q: mx.array, own: Sequence[Mask]) -> mx.array:
        # An addend that swamps a float32 score needs no help, and leaves the query its gradient.
        # A score that was replaced must get none, so no such score may have a weight.
        is_added = mx.where(_visible(own), -math.inf, mask).max(-1, keepdims=True) < top
        is_blank = is_void | (is_swamped & ~(is_added & (wide <= swamping(mx.float32))))
        return mx.where(is_blank, mx.where(is_void, void, 0).astype(q.dtype), q)

    first = blanked(queries[0], [each for each in masks if not each.is_partial])
    raised = mx.where(is_void, 0, mask - _excess(top))
    queries = [first, *[blanked(q, masks) for q in queries[1:]]]
    sinks = None if sinks is None else sinks - _excess(sinks)
    return Unmasked(raised, queries, sinks, mx.where(is_void, -math.inf, 0))


def _excess(logits: mx.array) -> mx.array:
    """A kernel may multiply by log2(e), which the lowest numbers survive only once halved."""
    is_low = mx.isfinite(logits) & (logits.astype(mx.float32) < -1e37)
    return mx.stop_gradient(mx.where(is_low, logits / 2, 0))


def rescaled(result: mx.array, rows: Unmasked, keys: int) -> mx.array:
    """If a row's n logits are all t, they share n / (n + exp(sink - t)) of its weight."""
    if rows.sinks is None:
        return result
    sinks = rows.sinks[:, None, None].astype(mx.float32)
    now, before = (mx.logaddexp(math.log(keys), sinks - t) for t in (0, rows.fill))
    return result * mx.where(rows.fill < 0, mx.exp(now - before), 1).astype(result.dtype)
