"""What the rules for the row-wise kernels share."""

import math

from mlx_steelkit.core.dtypes import dtype_name, dtype_named
from mlx_steelkit.core.operands import Operand, Shape
from mlx_steelkit.families.rowwise.problem import Form
from mlx_steelkit.fuser.graph import Node, Value


def results_of(form: Form, inputs: list[Value]) -> list[Value]:
    node = Node("Rowwise", inputs, [], function=form)
    results = form.results(*[Operand(each.shape, dtype_name(each.dtype)) for each in inputs])
    node.outputs = [Value(shape, dtype_named(dtype), node) for shape, dtype in results.values()]
    return node.outputs


def as_tokens(leading: Shape) -> Shape:
    """(batch, length). A model's arrays have those axes, and even a reshape takes host time."""
    return math.prod(leading[:-1]), math.prod(leading[-1:])


def leads_to(start: Node, goal: Node | None) -> bool:
    """If so, one node cannot stand for both."""
    seen, pending = {start}, [start]
    while pending and goal not in seen:
        readers = {reader for value in pending.pop().outputs for reader in value.readers} - seen
        seen |= readers
        pending += readers
    return goal in seen
