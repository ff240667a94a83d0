"""Layers that share an input, such as those of q, k and v, become one call."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_steelkit.core.operands import Shape
from mlx_steelkit.families.gemm.linears.ops import linears, shaped
from mlx_steelkit.families.gemm.ops.layers import linear
from mlx_steelkit.families.gemm.tables import FEW_ROWS
from mlx_steelkit.fuser.graph import Node, Value, replace
from mlx_steelkit.fuser.rules.gates import products_of
from mlx_steelkit.fuser.rules.products import Call
from mlx_steelkit.fuser.views import is_reshape, reshape


def shared_input(node: Node) -> None:
    x = node.inputs[0]
    layers = sorted(filter(_is_plain, products_of(x)), key=lambda each: each.place)
    if len(layers) < 2 or node not in layers:
        return
    calls = list(map(Call.of, layers))
    weights = tuple(call.args[1] for call in calls)
    biases = tuple(call.keywords.get("bias") for call in calls)
    results = [Value((*x.shape[:-1], each.output.shape[-1]), each.output.dtype) for each in layers]
    Call(linears, (x, weights, biases)).node("Fused", results)
    for layer, result in zip(layers, results, strict=True):
        replace(layer.output, reshape(result, layer.output.shape))


@dataclass(frozen=True)
class _Shaping(Call):
    shapes: tuple[Shape, ...] = ()

    def __call__(self, *arrays: mx.array) -> list[mx.array]:
        call = self.on(arrays)
        return shaped(self.shapes, *call.args, **call.keywords)


def as_they_are_read(node: Node) -> None:
    """A launch gives a few rows in the shapes that they are read in, such as those of heads."""
    if not isinstance(node.function, Call) or node.function.op is not linears:
        return
    x, call = node.inputs[0], Call.of(node)
    read = [y.readers[0].output if is_reshape(y.only_reader) else y for y in node.outputs]
    if read == node.outputs or x.size > FEW_ROWS * x.shape[-1]:
        return
    results = [Value(y.shape, y.dtype) for y in read]
    _Shaping(linears, call.args, call.keywords, tuple(y.shape for y in read)).node("Fused", results)
    for old, new in zip(read, results, strict=True):
        replace(old, new)


def _is_plain(node: Node) -> bool:
    call = Call.of(node)
    is_plain = call.op is linear and call.keywords.keys() <= {"bias"}
    return is_plain and all(map(_is_parameter, node.inputs[1:]))


def _is_parameter(value: Value) -> bool:
    """So it cannot depend on another of the layers."""
    while value.maker and len(value.maker.inputs) == 1:
        value = value.maker.inputs[0]
    return value.maker is None
