"""Builds views of a graph's values, and sees through those that are there."""

import math
from collections.abc import Sequence

import mlx.core as mx

from mlx_steelkit.core.operands import Shape
from mlx_steelkit.fuser.graph import Node, Value, make
from mlx_steelkit.tracer.graph import RESHAPES

_RESHAPES = RESHAPES - {"Broadcast"}
# What kernels multiply and write.
FLOATS = (mx.float32, mx.float16, mx.bfloat16)
SUM, MAX = 2, 5  # among Reduce's kinds


def is_reshape(node: Node | None) -> bool:
    """Whether it keeps the elements in their order."""
    if node is None or node.name != "Transpose":
        return node is not None and node.name in _RESHAPES
    moved = [axis for axis in order_of(node) if node.inputs[0].shape[axis] != 1]
    return moved == sorted(moved)


def order_of(transpose: Node) -> list[int]:
    order = transpose.arguments[0]
    return [axis % len(order) for axis in order]


def unreshaped(value: Value) -> Value:
    while value.maker and is_reshape(value.maker):
        value = value.maker.inputs[0]
    return value


def after_reshapes(value: Value) -> tuple[Value, Node | None]:
    """The value after any reshapes that alone read it, and then its reader if it has only one."""
    while (reader := value.only_reader) and is_reshape(reader):
        value = reader.output
    return value, reader


def is_same(left: Value | None, right: Value | None) -> bool:
    if left is None or right is None:
        return left is right
    return left.shape == right.shape and unreshaped(left) is unreshaped(right)


def reshape(value: Value, shape: Shape) -> Value:
    if value.shape != shape:
        value = unreshaped(value)
    return value if value.shape == shape else make("Reshape", [value], shape, value.dtype)


def broadcast(value: Value, shape: Shape) -> Value:
    return value if value.shape == shape else make("Broadcast", [value], shape, value.dtype)


def transpose(value: Value, order: Sequence[int]) -> Value:
    if inner := value.made_by("Transpose"):
        value, order = inner.inputs[0], [order_of(inner)[axis] for axis in order]
    if list(order) == sorted(order):
        return value
    shape = tuple(value.shape[axis] for axis in order)
    return make("Transpose", [value], shape, value.dtype, list(order))


def swapped(value: Value) -> Value:
    """Each of its matrices, transposed."""
    rank = len(value.shape)
    return transpose(value, [*range(rank - 2), rank - 1, rank - 2])


def sliced(value: Value, slices: Sequence[slice]) -> Value:
    ranges = [range(size)[each] for size, each in zip(value.shape, slices, strict=True)]
    if (shape := tuple(map(len, ranges))) == value.shape:
        return value
    bounds = zip(*[(each.start, each.stop, each.step) for each in ranges], strict=True)
    return make("Slice", [value], shape, value.dtype, *bounds)


def cast(value: Value, dtype: mx.Dtype) -> Value:
    return value if value.dtype == dtype else make("AsType", [value], value.shape, dtype, dtype)


def times(value: Value, factor: float) -> Value:
    if factor == 1:
        return value
    scalar = broadcast(Value((), value.dtype, constant=mx.array(factor, value.dtype)), value.shape)
    return make("Multiply", [value, scalar], value.shape, value.dtype)


def number(value: Value) -> float | None:
    """The number that it is everywhere, if that is a constant."""
    dtypes = []
    while (maker := value.maker) and maker.name in (*RESHAPES, "Transpose", "Full", "AsType"):
        dtypes += [value.dtype] * (maker.name == "AsType")
        value = maker.inputs[0]
    if (constant := value.constant) is None or constant.size != 1:
        return None
    for dtype in reversed(dtypes):
        constant = constant.astype(dtype)
    found = constant.item()
    return None if isinstance(found, complex) else found


def usual_factor(value: Value) -> float | None:
    """The number that it is everywhere, if that is positive and not extreme."""
    found = number(value)
    return found if found and 1e-6 < found < 1e6 else None


def scaling(node: Node | None) -> tuple[Value, float] | None:
    """The value that a node multiplies by a constant, and that constant."""
    if node and node.name in ("Multiply", "Divide") and node.output.dtype in FLOATS:
        for value, other in (node.inputs, node.inputs[::-1])[: 1 + (node.name == "Multiply")]:
            if factor := usual_factor(other):
                return value, factor if node.name == "Multiply" else 1 / factor
    return None


def takes_rows(gather: Node) -> bool:
    """Whether it is `x[indices]`."""
    x, axes, sizes = gather.inputs[0], *gather.arguments
    return list(axes) == [0] and tuple(sizes) == (1, *x.shape[1:])


def reduced_rows(value: Value, kind: int) -> Value | None:
    """The array that has one of these totals for each of its rows."""
    value = compact(value)
    reduction = unreshaped(value).made_by("Reduce")
    if not reduction or value.shape != reduction.output.shape:
        return None
    is_of_rows = list(reduction.arguments) == [kind, [len(value.shape) - 1]]
    return reduction.inputs[0] if is_of_rows else None


def compact(value: Value) -> Value:
    """The value before it was broadcast, with its rank."""
    maker = value.maker
    if maker is None or maker.name not in (*RESHAPES, "Transpose"):
        return value
    source = compact(maker.inputs[0])
    if maker.name == "Broadcast":
        return reshape(source, (1,) * (len(value.shape) - len(source.shape)) + source.shape)
    if source.shape == maker.inputs[0].shape:
        return value
    if maker.name == "Transpose":
        return transpose(source, order_of(maker))
    return carried(source, maker.inputs[0].shape, value.shape) or value


def carried(value: Value, before: Shape, after: Shape) -> Value | None:
    """`value` broadcasts to `before`. This broadcasts to that result reshaped as `after`.

    None if an axis of `after` would be broadcast only in part.
    """
    runs: list[tuple[int, bool]] = []  # of axes that are alike: their size, and if `value` has it
    for own, size in zip(value.shape, before, strict=True):
        if size != 1:
            joined = runs.pop()[0] if runs and runs[-1][1] == (own == size) else 1
            runs.append((joined * size, own == size))
    shape = []
    for size in reversed(after):
        if size == 1:
            shape.append(1)
            continue
        left, is_whole = runs.pop()
        if not size or left % size:
            return None
        runs += [(left // size, is_whole)] * (left != size)
        shape.append(size if is_whole else 1)
    return reshape(value, tuple(reversed(shape)))


def respread(value: Value, before: Shape, after: Shape) -> Value:
    """As `carried`, but it copies if it has to."""
    return carried(value, before, after) or reshape(broadcast(value, before), after)


def matrices(value: Value) -> int:
    return math.prod(value.shape[:-2])
