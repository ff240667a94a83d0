"""`e / e.sum(-1)` with `e = exp(x - x.max(-1))` is a softmax, where attention can find it."""

from mlx_steelkit.fuser.graph import Node, make, replace
from mlx_steelkit.fuser.views import FLOATS, MAX, SUM, reduced_rows


def spelled_out(node: Node) -> None:
    (weights, total), result = node.inputs, node.output
    exp = weights.made_by("Exp")
    shift = exp and exp.inputs[0].made_by("Subtract")
    if not shift or result.dtype not in FLOATS or len(weights.readers) != 2:
        return
    x, top = shift.inputs
    if reduced_rows(total, SUM) is weights and reduced_rows(top, MAX) is x:
        replace(result, make("Softmax", [x], x.shape, x.dtype, True))
