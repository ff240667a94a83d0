"""A traced function, free of shapes and of array contents. Equal Programs share a kernel."""

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.core.dtypes import dtype_named, is_floating
from mlx_steelkit.core.quirks.mapping import bitwise, not_equal


class Operation(NamedTuple):
    """One element-wise operation: in MLX, and as an expression over core/math.h."""

    function: Callable[..., mx.array]
    expression: str
    cost: int = 1  # rough instructions

    @property
    def is_approximate(self) -> bool:
        """The cheap ones are exact, and so are those that round."""
        return self.cost > 3 and self.function not in (mx.divide, mx.floor_divide, mx.remainder)


def _call(function: Callable[..., mx.array], name: str, cost: int, arity: int = 1) -> Operation:
    return Operation(function, f"math::{name}({', '.join(['{}'] * arity)})", cost)


def _wrap_index(index: mx.array, extent: mx.array) -> mx.array:
    index = mx.minimum(index, 2**31 - 1) if index.dtype == mx.uint64 else index
    index = index.astype(mx.int64)
    return mx.clip(mx.where(index < 0, index + extent, index), 0, extent - 1)


def _never_trapping(divide: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """A CPU ends the process at an integer x / 0 or lowest / -1. These are a kernel's results."""

    def function(x: mx.array, y: mx.array) -> mx.array:
        if is_floating(x):
            return divide(x, y)
        if mx.issubdtype(x.dtype, mx.signedinteger):
            x, y = (mx.where(y == -1, -each, each) for each in (x, y))
        return mx.where(y == 0, 0, divide(x, mx.where(y == 0, 1, y)))

    return function


# Keyed by MLX's primitive, or where its arguments pick the operation, by that.
OPERATIONS: dict[str, Operation] = {
    "Add": Operation(mx.add, "{} + {}"),
    "Subtract": Operation(mx.subtract, "{} - {}"),
    "Multiply": Operation(mx.multiply, "{} * {}"),
    "Negative": Operation(mx.negative, "-{}"),
    "Square": Operation(mx.square, "{0} * {0}"),
    "Equal": Operation(mx.equal, "{} == {}"),
    "NotEqual": Operation(not_equal, "{} != {}"),
    "Less": Operation(mx.less, "{} < {}"),
    "LessEqual": Operation(mx.less_equal, "{} <= {}"),
    "Greater": Operation(mx.greater, "{} > {}"),
    "GreaterEqual": Operation(mx.greater_equal, "{} >= {}"),
    "LogicalAnd": Operation(mx.logical_and, "{} && {}"),
    "LogicalOr": Operation(mx.logical_or, "{} || {}"),
    "LogicalNot": Operation(mx.logical_not, "!{}"),
    "And": Operation(bitwise(mx.bitwise_and, mx.logical_and), "{} & {}"),
    "Or": Operation(bitwise(mx.bitwise_or, mx.logical_or), "{} | {}"),
    "Xor": Operation(bitwise(mx.bitwise_xor), "{} ^ {}"),
    "Select": Operation(mx.where, "{} ? {} : {}"),
    "AsType": Operation(lambda x: x, "{}"),
    "LeftShift": _call(bitwise(mx.left_shift), "shift_left", 2, 2),
    "RightShift": _call(bitwise(mx.right_shift), "shift_right", 2, 2),
    "Divide": _call(mx.divide, "divide", 12, 2),
    "FastDivide": _call(mx.divide, "fast_divide", 3, 2),
    "FloorDivide": _call(_never_trapping(mx.floor_divide), "floor_divide", 25, 2),
    "Remainder": _call(_never_trapping(mx.remainder), "remainder", 60, 2),
    "Power": _call(mx.power, "power", 70, 2),
    "Maximum": _call(mx.maximum, "maximum", 2, 2),
    "Minimum": _call(mx.minimum, "minimum", 2, 2),
    "LogAddExp": _call(mx.logaddexp, "logaddexp", 35, 2),
    "ArcTan2": _call(mx.arctan2, "atan2", 50, 2),
    "Abs": _call(mx.abs, "abs", 1),
    "Sign": _call(mx.sign, "sign", 3),
    "Floor": _call(mx.floor, "floor", 1),
    "Ceil": _call(mx.ceil, "ceil", 1),
    "Round": _call(mx.round, "rint", 1),
    "Sqrt": _call(mx.sqrt, "sqrt", 10),
    "Rsqrt": _call(mx.rsqrt, "rsqrt", 4),
    "Exp": _call(mx.exp, "exp", 8),
    "Expm1": _call(mx.expm1, "expm1", 18),
    "Log": _call(mx.log, "log", 20),
    "Log2": _call(mx.log2, "log2", 20),
    "Log10": _call(mx.log10, "log10", 20),
    "Log1p": _call(mx.log1p, "log1p", 25),
    "Sigmoid": _call(mx.sigmoid, "sigmoid", 5),
    "Erf": _call(mx.erf, "erf", 18),
    "OnePlusErf": _call(lambda x: 1 + mx.erf(x), "one_plus_erf", 9),
    "ErfInv": _call(mx.erfinv, "erfinv", 60),
    "Sin": _call(mx.sin, "sin", 80),
    "Cos": _call(mx.cos, "cos", 80),
    "Tan": _call(mx.tan, "tan", 80),
    "Sinh": _call(mx.sinh, "sinh", 25),
    "Cosh": _call(mx.cosh, "cosh", 15),
    "Tanh": _call(mx.tanh, "tanh", 16),
    "ArcSin": _call(mx.arcsin, "asin", 25),
    "ArcCos": _call(mx.arccos, "acos", 25),
    "ArcTan": _call(mx.arctan, "atan", 25),
    "ArcSinh": _call(mx.arcsinh, "asinh", 50),
    "ArcCosh": _call(mx.arccosh, "acosh", 50),
    "ArcTanh": _call(mx.arctanh, "atanh", 35),
    # A negative index counts from the end, and any other outside the axis is clamped.
    "Index": _call(_wrap_index, "index", 4, 2),
}


class Node(NamedTuple):
    """An entry of OPERATIONS on earlier nodes, or a leaf that `value` identifies.

    Sum: that leading argument: a product's value, a gated one's second, a score or an index.
    Literal: a number; a float's is its float32 bits.
    Field: that input, at the result's position.
    Ramp: that input's first element, plus the result's column.
    Take: that input, a flat table, at the index in `args`.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    value: int = 0

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def number(self) -> float | int:
        return struct.unpack("f", struct.pack("I", self.value))[0] if self.is_float else self.value


class Input(NamedTuple):
    dtype: str
    is_table: bool  # or else a field, which broadcasts to the result


@dataclass(frozen=True)
class Program:
    """The last nodes are the results. Nothing here is text that a user chose."""

    sums: int
    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.sums, self.inputs, self.nodes))

    def __hash__(self) -> int:
        return self._hash

    @property
    def cost(self) -> int:
        return sum(OPERATIONS[node.op].cost for node in self.nodes if node.op in OPERATIONS)

    def evaluate(
        self, sums: Sequence[mx.array], inputs: Sequence[mx.array], nudge: float | None = None
    ) -> mx.array:
        """The last result, in the first sum's shape."""
        return mx.broadcast_to(self.values(sums, inputs, nudge)[-1], sums[0].shape)

    def values(
        self,
        sums: Sequence[mx.array],
        inputs: Sequence[mx.array],
        nudge: float | None = None,
        on_read: Callable[[mx.array], mx.array] | None = None,
    ) -> list[mx.array]:
        """What a kernel computes at each node, in MLX's own operations. A Program has lost any
        `stop_gradient`.

        A check gives a `nudge`, which may be 0: a relative error for each function that kernels
        only approximate. Floating values that are read from the arguments pass through `on_read`.
        """
        values: list[mx.array] = []
        for node in self.nodes:
            args = [values[index] for index in node.args]
            dtype = dtype_named(node.dtype)
            if node.op == "Sum":
                value = sums[node.value]
            elif node.op == "Literal":
                value = mx.array(node.number, dtype)
            elif node.op == "Field":
                value = inputs[node.value]
            elif node.op == "Ramp":
                value = inputs[node.value].flatten()[:1] + mx.arange(sums[0].shape[-1])
            elif node.op == "Take":
                place, table = self.nodes[node.args[0]], inputs[node.value]
                # A slice launches nothing.
                if place.op == "Literal":
                    value = table[place.value : place.value + 1]
                else:
                    value = table[mx.stop_gradient(args[0])]
            elif nudge is not None and node.is_float and OPERATIONS[node.op].is_approximate:
                # A kernel rounds only the result, where MLX's float16 sigmoid overflows inside.
                wide = [x.astype(mx.float32) for x in args]
                value = OPERATIONS[node.op].function(*wide)
                if nudge and node.op == "Exp":  # MLX's overflows from 88 on a CPU, and not 88.7
                    value = mx.square(mx.exp(wide[0] / 2))
                value = value * (1 + nudge)
            else:
                value = OPERATIONS[node.op].function(*args)
            if on_read and node.is_float and node.op in ("Sum", "Field", "Take"):
                value = on_read(value)
            values.append(value.astype(dtype))
        return values
