"""Recognises a causal mask, with or without a window, that a function builds from `mx.arange`."""

from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.fuser.graph import Value
from mlx_steelkit.fuser.views import is_reshape, number, order_of
from mlx_steelkit.tracer.graph import without_ones

_MAX_DEPTH = 12
# `left - right` times the first number, plus the second, is at most zero.
_COMPARISONS = {"LessEqual": (1, 0), "Less": (1, 1), "GreaterEqual": (-1, 0), "Greater": (-1, 1)}


class Affine(NamedTuple):
    """An array of integers: the sum of each index times its step, plus `start`."""

    steps: tuple[int, ...]  # zero for an axis of length 1
    start: int

    def plus(self, other: "Affine", sign: int = 1) -> "Affine":
        steps = tuple(a + sign * b for a, b in zip(self.steps, other.steps, strict=True))
        return Affine(steps, self.start + sign * other.start)

    def times(self, sign: int, shift: int = 0) -> "Affine":
        return Affine(tuple(sign * step for step in self.steps), sign * self.start + shift)


def causal_window(visible: Value, queries: int, keys: int) -> int | None:
    """The `window_size` with which "causal" means this mask: -1 for none. None if it is another."""
    bounds = _bounds(visible, 0)
    if not bounds or queries > keys or visible.shape[-2:] != (queries, keys):
        return None
    # Key j is visible to query i if lowest <= j - i <= highest.
    lowest, highest = -queries, keys
    for (*outer, row, column), start in bounds:
        if any(outer) or abs(column) != 1 or row != -column * (queries > 1):
            return None
        if column == 1:
            highest = min(highest, -start)
        else:
            lowest = max(lowest, start)
    if highest != keys - queries or lowest > highest:
        return None
    return -1 if lowest <= 1 - queries else highest - lowest + 1


def _bounds(mask: Value, depth: int) -> list[Affine] | None:
    """The mask is true where none of these is positive."""
    node = mask.maker
    if node is None or mask.dtype != mx.bool_ or depth > _MAX_DEPTH:
        return None
    if node.name in _COMPARISONS:
        sign, shift = _COMPARISONS[node.name]
        small, large = node.inputs[::sign]
        magnitude = small.made_by("Abs")
        left = _affine(magnitude.inputs[0] if magnitude else small, depth)
        if not left or not (right := _affine(large, depth)):
            return None
        signs = (1, -1) if magnitude else (1,)
        return [left.times(each, shift).plus(right, -1) for each in signs]

    if node.name == "LogicalAnd" or (node.name, *node.arguments[:1]) == ("BitwiseBinary", 0):
        first, second = (_bounds(value, depth + 1) for value in node.inputs)
        return first + second if first and second else None
    if not node.inputs or not (bounds := _bounds(node.inputs[0], depth + 1)):
        return None
    if node.name == "LogicalNot":
        return [bounds[0].times(-1, 1)] if len(bounds) == 1 else None
    viewed = [found for each in bounds if (found := _viewed(each, mask))]
    return viewed or None


def _affine(value: Value, depth: int) -> Affine | None:
    """Only of signed integers that are too small to wrap."""
    if value.dtype not in (mx.int32, mx.int64) or depth > _MAX_DEPTH:
        return None
    node, found = value.maker, None
    if (constant := number(value)) is not None:
        found = Affine((0,) * len(value.shape), int(constant))
    elif node and node.name == "Arange":
        start, _, step = node.arguments
        found = Affine((int(value.size > 1),), int(start)) if step == 1 and start % 1 == 0 else None
    elif node and node.name in ("Add", "Subtract"):
        left, right = (_affine(each, depth + 1) for each in node.inputs)
        found = left and right and left.plus(right, 1 if node.name == "Add" else -1)
    elif node and len(node.inputs) == 1 and (inner := _affine(node.inputs[0], depth + 1)):
        found = _viewed(inner, value)
    return found if found and abs(found.start) < 2**29 else None


def _viewed(inner: Affine, view: Value) -> Affine | None:
    assert view.maker
    node, steps = view.maker, inner.steps
    before = node.inputs[0].shape
    if node.name == "Broadcast":
        return inner._replace(steps=(0,) * (len(view.shape) - len(steps)) + steps)
    if node.name == "Transpose":
        return inner._replace(steps=tuple(steps[axis] for axis in order_of(node)))
    if is_reshape(node) and without_ones(before) == without_ones(view.shape):
        kept = iter([step for step, size in zip(steps, before, strict=True) if size != 1])
        return inner._replace(steps=tuple(0 if size == 1 else next(kept) for size in view.shape))
    return None
