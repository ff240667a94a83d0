"""From a Graph to a Program.

Element-wise operations commute with views and lookups. So the walk goes from the result to the
leaves, carrying the views and the lookup that it has passed, and applies them to each array that
it reaches. What is left is scalar arithmetic on values read at the result's position.
"""

import functools
import math
import struct
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, cast

import mlx.core as mx

from mlx_steelkit.core.dtypes import dtype_name
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.tracer.graph import (
    COPIES,
    LOOKUPS,
    RESHAPES,
    Graph,
    Primitive,
    Unfusable,
    Value,
    without_ones,
)
from mlx_steelkit.tracer.program import OPERATIONS, Input, Node, Program

MAX_PRIMITIVES = 512
MAX_ARRAYS = 12

_PICKED_BY_ARGUMENT = {
    "Log": ("Log2", "Log10", "Log"),
    "Sqrt": ("Sqrt", "Rsqrt"),
    "BitwiseBinary": ("And", "Or", "Xor", "LeftShift", "RightShift"),
}
_VIEWS = RESHAPES | {"Slice", "Split", "Transpose"}
_ROUNDINGS = {"Floor", "Ceil", "Round"}
_STEPS = _ROUNDINGS | {"Remainder", "FloorDivide", "DivMod", "Sign"}
_SMALL_POWERS = (2, 3, 4)

View = tuple[str, Any]  # a key of _APPLY, and its argument
_APPLY: dict[str, Callable[..., mx.array]] = {
    "broadcast": mx.broadcast_to,
    "reshape": mx.reshape,
    "transpose": mx.transpose,
    "slice": lambda x, ranges: x[tuple(slice(*each) for each in ranges)],
}


class Source(NamedTuple):
    """Where a Program's input comes from: an argument's number or a constant, through views."""

    origin: int | mx.array
    views: tuple[View, ...] = ()

    def read(self, arguments: Sequence[mx.array]) -> mx.array:
        array = arguments[self.origin] if isinstance(self.origin, int) else self.origin
        for kind, argument in self.views:
            array = _APPLY[kind](array, argument)
        return array


class _Path(NamedTuple):
    """What stands between a value and the result."""

    views: tuple[View, ...] = ()
    element: int | None = None  # the node that then picks one element, counted flat

    def after(self, *views: View) -> "_Path":
        return _Path((*views, *self.views), self.element)


# Yields the values that it needs, is sent their nodes, and returns its own.
_Steps = Generator[tuple[Value, _Path], int, int]


def lower(
    graph: Graph, sums: int, dtypes: Sequence[mx.Dtype], literal: bool, result: str = "float32"
) -> tuple[Program, list[Source]]:
    """`dtypes` are the arguments' own, after the sums. With `literal`, numbers are compiled in."""
    work = [each for each in graph.primitives if each.name not in _VIEWS | COPIES]
    if len(work) > MAX_PRIMITIVES:
        raise Unfusable(f"has {len(work)} primitives, and the limit is {MAX_PRIMITIVES}")
    return _Lowering(graph, sums, dtypes, literal).run(result)


class _Lowering:
    def __init__(self, graph: Graph, sums: int, dtypes: Sequence[mx.Dtype], literal: bool) -> None:
        self._graph, self._sums, self._dtypes, self._literal = graph, sums, dtypes, literal
        self._arguments = {value.name: i for i, value in enumerate(graph.inputs)}
        self._makers = {value.name: each for each in graph.primitives for value in each.outputs}
        self._exact = _before_steps(graph)
        self._nodes: dict[Node, int] = {}
        self._inputs: dict[Any, tuple[int, Input, Source]] = {}
        self._numbers: dict[str, list[Any]] = {}

    def run(self, dtype: str) -> tuple[Program, list[Source]]:
        done: dict[tuple[str, _Path], int] = {}
        results = [Node("AsType", dtype, (self._walk(each, done),)) for each in self._graph.outputs]
        sources = [
            Source(mx.array(self._numbers[key], getattr(mx, key))) if key in self._numbers else each
            for key, (_, _, each) in self._inputs.items()
        ]
        inputs = tuple(each for _, each, _ in self._inputs.values())
        return Program(self._sums, inputs, (*self._nodes, *results)), sources

    def _walk(self, output: Value, done: dict[tuple[str, _Path], int]) -> int:
        # An explicit stack, as a chain of primitives may be deeper than Python's.
        stack = [(output, _Path(), self._pull(output, _Path()))]
        node: Any = None
        while stack:
            value, path, steps = stack[-1]
            try:
                wanted, way = steps.send(node)
            except StopIteration as stop:
                node = stack.pop() and stop.value
                # Each use of a number gets its own slot: export merges numbers that are equal.
                if self._number(value) is None:
                    done[value.name, path] = node
                continue
            node = done.get((wanted.name, way))
            if node is None:
                stack.append((wanted, way, self._pull(wanted, way)))
            if len(done) > 16 * MAX_PRIMITIVES:
                raise Unfusable(f"reads its arrays in over {16 * MAX_PRIMITIVES} ways")
        return cast(int, node)

    def _emit(self, op: str, dtype: str, *args: int, value: int = 0) -> int:
        return self._nodes.setdefault(Node(op, dtype, args, value), len(self._nodes))

    def _pull(self, value: Value, path: _Path) -> _Steps:
        dtype = _supported(value.dtype)
        if (number := self._number(value)) is not None:
            return self._scalar(number, dtype, self._literal)
        if value.name in self._graph.constants:
            return self._read(value.name, self._graph.constants[value.name], path)
        if (argument := self._arguments.get(value.name)) is not None:
            if argument < self._sums:
                return self._emit("Sum", dtype, value=argument)
            read = self._read(argument, argument - self._sums, path)
            return self._emit("AsType", dtype, read)

        primitive = self._makers[value.name]
        name, inputs = primitive.name, primitive.inputs
        if name in COPIES or (name in _ROUNDINGS and "float" not in dtype):
            return self._emit("AsType", dtype, (yield inputs[0], path))
        if name in _VIEWS:
            return (yield inputs[0], path.after(*_views(primitive, value)))
        if name in LOOKUPS:
            return (yield from self._look_up(primitive, path))
        if name == "Arange":
            start, stop, step = primitive.arguments
            return self._read(value.name, _range(start, stop, step, value.dtype), path)
        if name == "Power" and self._number(inputs[1]) in _SMALL_POWERS:
            power = base = yield inputs[0], path
            for _ in range(1, int(cast(float, self._number(inputs[1])))):
                power = self._emit("Multiply", dtype if "int" in dtype else "float32", power, base)
            return self._emit("AsType", dtype, power)
        for one, other in (inputs, inputs[::-1]) if (name, dtype) == ("Add", "float32") else ():
            maker = self._makers.get(other.name)
            if maker and maker.name == "Erf" and self._number(one) == 1:
                return self._emit("OnePlusErf", dtype, (yield maker.inputs[0], path))

        if name in _PICKED_BY_ARGUMENT:
            name = _PICKED_BY_ARGUMENT[name][primitive.arguments[0]]
        elif name == "DivMod":
            name = ("FloorDivide", "Remainder")[primitive.outputs.index(value)]
        elif name == "Divide" and "float" in dtype and value.name not in self._exact:
            name = "FastDivide"
        if name not in OPERATIONS or (name == "Equal" and any(primitive.arguments)):
            raise Unfusable(
                f"uses {primitive.name}, which no kernel implements. What depends on operands "
                "alone can be computed first, and passed in operands="
            )
        args = []
        for each in inputs:
            args.append((yield each, path))
        if name == "FloorDivide" and dtype.endswith("float16"):  # MLX rounds the quotient first
            return self._emit("Floor", dtype, self._emit("Divide", dtype, *args))
        return self._emit(name, dtype, *args)

    def _look_up(self, primitive: Primitive, path: _Path) -> _Steps:
        """The flat index of the element, then the table's value there."""
        (table, *indices), shape = primitive.inputs, primitive.outputs[0].shape
        rank = len(table.shape)
        if not 0 < math.prod(table.shape) < 2**31:
            raise Unfusable(f"indexes an array of shape {table.shape}")
        if primitive.name == "Gather":
            # The output's axes are the indices', then one for each of the table's.
            by_axis = dict(zip(primitive.arguments[0], indices, strict=True))
        else:
            by_axis = {primitive.arguments[0]: indices[0]}

        flat = None
        for axis, extent in enumerate(table.shape):
            if axis in by_axis:
                index = by_axis[axis]
                if primitive.name == "Gather" and shape[axis - rank] != 1:
                    raise Unfusable("gathers slices along an indexed axis")
                spread = ("reshape", index.shape + (1,) * (len(shape) - len(index.shape)))
                coordinate = yield index, path.after(spread, ("broadcast", shape))
            else:
                length = shape[axis - rank]
                spread = ("reshape", (length,) + (1,) * (rank - 1 - axis))
                steps = _range(0, length, 1, mx.int32)
                coordinate = self._read(
                    ("range", length), steps, path.after(spread, ("broadcast", shape))
                )
            size = self._scalar(extent, "int32", literal=False)
            coordinate = self._emit("Index", "int32", coordinate, size)
            if flat is not None:
                above = self._emit("Multiply", "int32", flat, size)
                coordinate = self._emit("Add", "int32", above, coordinate)
            flat = coordinate
        return (yield table, _Path((), flat))

    def _read(self, key: Any, origin: int | mx.array, path: _Path) -> int:
        is_table = path.element is not None
        if isinstance(origin, int):
            shape, dtype = self._graph.inputs[self._sums + origin].shape, self._dtypes[origin]
        else:
            shape, dtype = origin.shape, origin.dtype
        views, kind = _fewest(shape, path.views, is_table), Input(_supported(dtype), is_table)
        slot = self._slot((key, is_table, views), kind, Source(origin, views))
        if len(self._inputs) - len(self._numbers) > MAX_ARRAYS:
            raise Unfusable(f"reads more than {MAX_ARRAYS} arrays, which is the limit")
        if path.element is None:
            return self._emit("Field", kind.dtype, value=slot)
        return self._emit("Take", kind.dtype, path.element, value=slot)

    def _slot(self, key: Any, kind: Input, source: Source) -> int:
        return self._inputs.setdefault(key, (len(self._inputs), kind, source))[0]

    def _number(self, value: Value) -> Any:
        """The number that `value` is everywhere, or None."""
        while (maker := self._makers.get(value.name)) and maker.name == "Broadcast":
            value = maker.inputs[0]
        constant = self._graph.constants.get(value.name)
        return constant.item() if constant is not None and constant.size == 1 else None

    def _scalar(self, number: Any, dtype: str, literal: bool) -> int:
        """Unless `literal`, it is read from a table, so that a new value needs no new kernel."""
        if literal:
            bits = struct.unpack("I", struct.pack("f", number))[0] if "float" in dtype else number
            return self._emit("Literal", dtype, value=int(bits))
        kind = "float32" if "float" in dtype else "int64"
        numbers = self._numbers.setdefault(kind, [])
        numbers.append(number if kind == "float32" else (number + 2**63) % 2**64 - 2**63)
        index = self._emit("Literal", "int32", value=len(numbers) - 1)
        slot = self._slot(kind, Input(kind, is_table=True), Source(0))
        return self._emit("AsType", dtype, self._emit("Take", kind, index, value=slot))


def _before_steps(graph: Graph) -> set[str]:
    """The values in which a unit in the last place could change the result by a whole step."""
    found: set[str] = set()
    for each in reversed(graph.primitives):
        is_step = each.name in _STEPS or "float" not in dtype_name(each.outputs[0].dtype)
        if is_step or any(value.name in found for value in each.outputs):
            found.update(value.name for value in each.inputs)
    return found


def _views(primitive: Primitive, output: Value) -> list[View]:
    before: Shape = primitive.inputs[0].shape
    if primitive.name == "Transpose":
        return [("transpose", tuple(primitive.arguments[0]))]
    if primitive.name == "Slice":
        ranges = zip(*primitive.arguments, strict=True)
        return [("slice", tuple((a, None if b < 0 else b, step) for a, b, step in ranges))]
    if primitive.name == "Split":
        cuts, axis = primitive.arguments
        part = primitive.outputs.index(output)
        ends = (0, *cuts, before[axis])[part : part + 2]
        return [("slice", ((None,),) * (axis % len(before)) + (ends,))]
    kind = "broadcast" if primitive.name == "Broadcast" else "reshape"
    return [(kind, output.shape)] if output.shape != before else []


def _fewest(shape: Shape, views: Sequence[View], is_table: bool) -> tuple[View, ...]:
    """The same elements with broadcasts put off, so that equal reads share an input.

    A table ends flat. Anything else is left to broadcast to the result.
    """
    kept: list[View] = []
    own = spread = shape  # what `shape` is yet to be reshaped to, and then broadcast to

    def settle() -> None:
        kept.extend([("reshape", own)] * (own != shape) + [("broadcast", spread)] * (spread != own))

    for kind, argument in views:
        if kind == "broadcast":
            spread = argument
        elif kind == "reshape" and without_ones(argument) == without_ones(spread):
            padded = (1,) * (len(spread) - len(own)) + own
            sizes = iter([size for size, full in zip(padded, spread, strict=True) if full != 1])
            own, spread = tuple(1 if full == 1 else next(sizes) for full in argument), argument
        else:
            settle()
            kept.append((kind, argument))
            own = spread = shape = _APPLY[kind](mx.zeros(spread), argument).shape
    if is_table:
        if math.prod(own) != math.prod(spread):
            settle()
            shape = spread
        own = (math.prod(spread),)
    elif own == (1,) * (len(own) - len(shape)) + shape:
        own = shape
    spread = own
    settle()
    return tuple(kept)


def _supported(dtype: mx.Dtype) -> str:
    name = dtype_name(dtype)
    if name == "float64" or "complex" in name:
        raise Unfusable(f"computes in {name}")
    return name


@functools.lru_cache(maxsize=64)
def _kept_range(start: float, stop: float, step: float, dtype: mx.Dtype) -> mx.array:
    """Evaluated, so that a call launches nothing for it and any thread may use it."""
    steps = mx.arange(start, stop, step, dtype)
    mx.eval(steps)
    return steps


def _range(start: float, stop: float, step: float, dtype: mx.Dtype) -> mx.array:
    is_small = abs(stop - start) <= 2**18 * abs(step)
    return (_kept_range if is_small else mx.arange)(start, stop, step, dtype)
