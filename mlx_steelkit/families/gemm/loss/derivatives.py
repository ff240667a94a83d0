"""The loss's derivatives at each logit, as programs, which can then run on any block.

They are MLX's own derivatives of the user's function, traced at the logits' whole shape. The
function itself may read that shape, and its own program has lost any `stop_gradient`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.core.derivatives import tangents_of
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.tracer.program import Node
from mlx_steelkit.tracer.trace import Trace, complete


class Rows(NamedTuple):
    """Each broadcasts to the logits."""

    weight: mx.array  # the loss's cotangent
    total: mx.array  # the log-sum-exp
    at_target: mx.array  # weight * (the target's probability - 1)
    target: mx.array
    column: mx.array


_ROWS = len(Rows._fields)


def _of_logits(z: mx.array, rows: Rows) -> mx.array:
    others = rows.weight * mx.exp(z - rows.total)
    return mx.where(rows.column == rows.target, rows.at_target, others)


def of_sums(traced: Trace | None, shape: Shape, rows: Rows, arguments: Sequence[mx.array]) -> Trace:
    """The gradient in the product's sums. Its arguments are `rows`, and then the epilogue's."""

    def function(y: mx.array, *arrays: mx.array) -> mx.array:
        rows = Rows(*arrays[:_ROWS])
        if traced is None:
            return _unless_ignored(rows, _of_logits(y, rows))
        of_logits = _of_logits(_applied(traced, y, *arrays[_ROWS:]), rows)
        along = mx.vjp(lambda y: _applied(traced, y, *arrays[_ROWS:]), [y], [of_logits])
        return _unless_ignored(rows, along[1][0])

    return _counting_columns(_traced(function, traced, shape, (*rows, *arguments)))


def along_arguments(
    traced: Trace, shape: Shape, rows: Rows, arguments: Sequence[mx.array], moved: Sequence[int]
) -> Trace:
    """Each logit's share of the loss's change, given a float32 tangent for each `moved` argument.

    The tangents are its last arguments. It is linear in them, so its transpose is their gradient.
    """

    def function(y: mx.array, *arrays: mx.array) -> mx.array:
        rows, own = Rows(*arrays[:_ROWS]), arrays[_ROWS : -len(moved)]
        by_place = dict(zip(moved, arrays[-len(moved) :], strict=True))
        tangents = [by_place.get(i) for i in range(len(own))]
        (change,) = tangents_of(functools.partial(_applied, traced, y), own, tangents)
        return change * _unless_ignored(rows, _of_logits(_applied(traced, y, *own), rows))

    tangents = [mx.zeros(arguments[i].shape) for i in moved]
    return _traced(function, traced, shape, (*rows, *arguments, *tangents))


@functools.cache
def accumulation(adds: bool, divides: bool) -> Trace:
    """Undoes the factor that one of a product's operands had, and adds it to a running total.

    It takes the total and then the factor, or only the one that it uses.
    """

    def function(y: mx.array, *given: mx.array) -> mx.array:
        y = y / given[-1] if divides else y
        return given[0] + y if adds else y

    return _traced(function, None, (2, 2), [mx.zeros((2, 2))] * adds + [mx.zeros(())] * divides)


def _counting_columns(traced: Trace) -> Trace:
    """A kernel knows its columns, and has no registers to spare for loading their numbers."""
    origins = [source.origin for source in traced.sources]

    def counted(node: Node) -> Node:
        origin = origins[node.value] if node.op == "Field" else None
        is_column = isinstance(origin, int) and origin == Rows._fields.index("column")
        return node._replace(op="Ramp") if is_column else node

    if traced.program:
        traced.program = replace(traced.program, nodes=tuple(map(counted, traced.program.nodes)))
    return traced


def _unless_ignored(rows: Rows, x: mx.array) -> mx.array:
    """An ignored row's logits may be anything, NaN included."""
    return mx.where(rows.weight == 0, 0, x)


def _applied(traced: Trace, y: mx.array, *arguments: mx.array) -> mx.array:
    """A trace widens its operands, and the arrays that the epilogue captured are not operands."""
    own = [
        x if i < traced.operands else x.astype(traced.signature[i][1])
        for i, x in enumerate(arguments)
    ]
    return traced(y, *own).astype(mx.float32)


def _traced(
    function: Callable[..., mx.array], of: Trace | None, shape: Shape, arrays: Sequence[mx.array]
) -> Trace:
    signature = tuple((x.shape, x.dtype) for x in arrays)
    what = "[linear_cross_entropy] epilogue's derivative"
    found = Trace(what, function, 1, shape, len(arrays), signature, is_pure=False)
    found.is_literal = of is None or of.is_literal
    return complete(found, vet=False)
