"""What the rules for the row-wise kernels share."""

from mlx_steelkit.core.dtypes import dtype_name, dtype_named
from mlx_steelkit.core.operands import Operand
from mlx_steelkit.families.rowwise.problem import Form
from mlx_steelkit.fuser.graph import Node, Value


def results_of(form: Form, inputs: list[Value]) -> list[Value]:
    node = Node("Rowwise", inputs, [], function=form)
    results = form.results(*[Operand(each.shape, dtype_name(each.dtype)) for each in inputs])
    node.outputs = [Value(shape, dtype_named(dtype), node) for shape, dtype in results.values()]
    return node.outputs
