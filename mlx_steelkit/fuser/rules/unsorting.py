"""Rows that were sorted by expert, and are too few to gain from it, stay in their own order.

mlx-lm sorts from 64 choices on, which eight tokens can make. That costs six launches or more.
"""

import functools
from collections.abc import Callable

from mlx_steelkit.families.gemm.ops.layers import linear
from mlx_steelkit.families.rowwise.problem import MAX_TOKENS
from mlx_steelkit.fuser.graph import Node, Value, make, replace
from mlx_steelkit.fuser.primitives import ELEMENTWISE
from mlx_steelkit.fuser.rules.products import Call, part_of
from mlx_steelkit.fuser.views import broadcast, compact, is_reshape, number, reshape, takes_rows

_DIVISIONS = ("Divide", "FloorDivide")  # of unsigned integers, so they are the same
_BY_EXPERT = {"indices", "sorted_indices", "bias"}


class _NeedsOrder(Exception):
    """The rows are not independent, or are enough to share an expert's weights."""


def few_rows(node: Node) -> None:
    """`f(x[order // k], experts[order])[argsort(order)]`, where `f` takes each row by itself."""
    y, inverse = node.inputs[:2]
    sorting = inverse.made_by("ArgSort")
    if not (sorting and takes_rows(node) and inverse.shape == y.shape[:1] and y.size):
        return
    order = sorting.inputs[0]
    division = next((each for each in order.readers if each.name in _DIVISIONS), None)
    if not (order.made_by("ArgSort") and division and division.inputs[0] is order):
        return
    k = int(number(division.inputs[1]) or 0)
    if k < 1 or order.size % k or order.size // k > MAX_TOKENS:
        return
    try:
        found = _unsorter(order, division.output, (order.size // k, k))(y)
    except (_NeedsOrder, RecursionError):
        return
    replace(node.output, reshape(found, node.output.shape))


def _unsorter(order: Value, tokens: Value, grid: tuple[int, int]) -> Callable[[Value], Value]:
    """It gives a value's rows in their own order, along two axes: the token and its choice."""

    def whole(value: Value) -> Value:
        return broadcast(unsorted(value), (*grid, *value.shape[1:]))

    @functools.cache
    def unsorted(value: Value) -> Value:
        """Either axis may have the length 1, and is then to be broadcast."""
        node, rest = value.maker, value.shape[1:]
        if node is None or value.shape[:1] != order.shape:
            raise _NeedsOrder
        if (shared := compact(value)).shape[0] == 1:
            return reshape(shared, (1, *shared.shape))
        if node.name == "Broadcast" and len(node.inputs[0].shape) == len(value.shape):
            return unsorted(node.inputs[0])
        if is_reshape(node):
            x = unsorted(node.inputs[0])
            lead = x.shape[:2]
            return reshape(broadcast(x, (*lead, *node.inputs[0].shape[1:])), (*lead, *rest))
        if node.name in ELEMENTWISE:
            inputs = map(whole, node.inputs)
            return make(node.name, inputs, (*grid, *rest), value.dtype, *node.arguments)
        if node.name == "Gather" and takes_rows(node):
            return gathered(node.inputs[0], node.inputs[1], rest)
        if node.name == "Product":
            return product(Call.of(node), value)
        raise _NeedsOrder

    def gathered(x: Value, rows: Value, rest: tuple[int, ...]) -> Value:
        if rows is order and x.shape[0] == order.size:
            return reshape(x, (*grid, *rest))
        if rows is tokens and x.shape[0] == grid[0]:
            return reshape(x, (grid[0], 1, *rest))
        return make("Gather", [x, whole(rows)], (*grid, *rest), x.dtype, [0], (1, *x.shape[1:]))

    def product(call: Call, value: Value) -> Value:
        indices = call.keywords.get("indices")
        if call.op is not linear or not indices or call.keywords.keys() - _BY_EXPERT:
            raise _NeedsOrder
        x, w = call.args
        experts = part_of(w).shape[0]
        if indices.shape != order.shape or len(x.shape) != 3 or order.size > experts:
            raise _NeedsOrder
        x = unsorted(x)
        x = broadcast(x, (*x.shape[:2], *call.args[0].shape[1:]))
        keywords = {**call.keywords, "indices": whole(indices), "sorted_indices": False}
        return Call(linear, (x, w), keywords).value((*grid, *value.shape[1:]), value.dtype)

    return whole
