"""`e / e.sum(-1)` with `e = exp(x - x.max(-1))` is a softmax, where attention can find it."""

from mlx_steelkit.fuser.graph import Node, Value, make, replace
from mlx_steelkit.fuser.views import FLOATS, compact, unreshaped

_SUM, _MAX = 2, 5  # among Reduce's kinds


def spelled_out(node: Node) -> None:
    (weights, total), result = node.inputs, node.output
    exp = weights.made_by("Exp")
    shift = exp and exp.inputs[0].made_by("Subtract")
    if not shift or result.dtype not in FLOATS or len(weights.readers) != 2:
        return
    x, top = shift.inputs
    if _is_along_rows(total, _SUM, weights) and _is_along_rows(top, _MAX, x):
        replace(result, make("Softmax", [x], x.shape, x.dtype, True))


def _is_along_rows(value: Value, kind: int, x: Value) -> bool:
    value = compact(value)
    reduction = unreshaped(value).made_by("Reduce")
    if not reduction or reduction.inputs[0] is not x or value.shape != reduction.output.shape:
        return False
    return list(reduction.arguments) == [kind, [len(x.shape) - 1]]
