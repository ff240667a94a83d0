"""An RMS norm that only layers read becomes their `norm=`."""

import math
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.families.gemm.linears.ops import linears
from mlx_steelkit.families.gemm.ops.layers import gated_linear, linear
from mlx_steelkit.fuser.graph import Node, Value, make, replace
from mlx_steelkit.fuser.rules.products import Call
from mlx_steelkit.fuser.views import (
    SUM,
    compact,
    is_reshape,
    number,
    reduced_rows,
    reshape,
    scaling,
    unreshaped,
)


class Norm(NamedTuple):
    x: Value
    weight: Value | None
    eps: float


def before_layers(node: Node) -> None:
    normalized = unreshaped(node.inputs[0])
    if not (norm := norm_of(normalized)) or not (layers := _layers_on(normalized)):
        return
    for layer in layers:
        call = Call.of(layer).with_keywords(norm=(norm.weight, norm.eps))
        results = [Value(each.shape, each.dtype) for each in layer.outputs]
        x = reshape(norm.x, call.args[0].shape)
        Call(call.op, (x, *call.args[1:]), call.keywords).node("Fused", results)
        for old, new in zip(layer.outputs, results, strict=True):
            replace(old, new)


def spelled_out(node: Node) -> None:
    """A weighted norm that no kernel took becomes MLX's op, which is one launch on a GPU."""
    y = node.output
    if (norm := norm_of(y)) and norm.weight and norm.x.shape == y.shape:
        replace(y, make("RMSNorm", [norm.x, norm.weight], y.shape, y.dtype, norm.eps))


def _layers_on(x: Value) -> list[Node] | None:
    """None if anything else reads it."""
    found = []
    for reader in x.readers:
        if is_reshape(reader) and reader.output.shape[-1:] == x.shape[-1:]:
            if not (further := _layers_on(reader.output)):
                return None
            found += further
        elif _takes_norm(reader) and x not in reader.inputs[1:]:
            found.append(reader)
        else:
            return None
    return found if len(set(found)) == len(found) else None


def _takes_norm(node: Node) -> bool:
    call = node.function
    if not isinstance(call, Call) or call.op not in (linear, gated_linear, linears):
        return False
    return not call.keywords.keys() & {"norm", "indices"}


def norm_of(value: Value) -> Norm | None:
    if primitive := value.made_by("RMSNorm"):
        x, weight = primitive.inputs
        return Norm(x, weight if weight.shape else None, primitive.arguments[0])
    if product := value.made_by("Multiply"):
        for unweighted, other in (product.inputs, product.inputs[::-1]):
            weight = compact(other)
            is_of_columns = bool(value.shape) and weight.size == weight.shape[-1] == value.shape[-1]
            if is_of_columns and (norm := _spelled_out(unweighted)):
                return norm._replace(weight=reshape(weight, value.shape[-1:]))
    return _spelled_out(value)


def _spelled_out(value: Value) -> Norm | None:
    """`x * rsqrt(mean(x ** 2) + eps)`, in float32."""
    narrowing = value.made_by("AsType")
    product = (narrowing.inputs[0] if narrowing else value).made_by("Multiply")
    if not product or product.output.dtype != mx.float32:
        return None
    for x, factor in (product.inputs, product.inputs[::-1]):
        if (eps := _eps(compact(factor), x)) is not None:
            widening = x.made_by("AsType")
            x = widening.inputs[0] if narrowing and widening else x
            return Norm(x, None, eps) if x.dtype == value.dtype else None
    return None


def _eps(factor: Value, x: Value) -> float | None:
    root = factor.made_by("Sqrt")
    if not root or not root.arguments[0] or not (addition := root.inputs[0].made_by("Add")):
        return None
    for mean, other in (addition.inputs, addition.inputs[::-1]):
        eps, (total, share) = number(other), scaling(mean.maker) or (mean, 1)
        rows = reduced_rows(total, SUM)
        square = rows and rows.made_by("Square")
        is_mean = square and square.inputs[0] is x and abs(share * x.shape[-1] - 1) < 1e-6
        if is_mean and eps is not None and 0 <= eps < math.inf:
            return eps
    return None
