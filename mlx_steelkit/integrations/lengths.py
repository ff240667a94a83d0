"""Attention that a model writes by hand, as one graph for all lengths of its cache."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_steelkit.core.operands import Shape
from mlx_steelkit.fuser import graph
from mlx_steelkit.fuser.primitives import ELEMENTWISE, replayed
from mlx_steelkit.fuser.rules.products import Call
from mlx_steelkit.fuser.views import unreshaped
from mlx_steelkit.integrations.attention import over_cache
from mlx_steelkit.integrations.guards import Unfamiliar
from mlx_steelkit.integrations.tape import Node
from mlx_steelkit.tracer.graph import RESHAPES

# Their replays take every size from their inputs, or else from their result's shape.
_RESIZABLE = {*ELEMENTWISE, *RESHAPES, "Transpose"}


class Surprise(Exception):
    """A cache gave something other than what the tape foresaw. It holds the stage's results."""


class _Decoded(mx.array):
    """What a quantized cache stands for. It stays lazy if only attention reads it."""

    codes: Any
    cache: Any


class Attending:
    """A rewritten graph that reads a cache or one of the kit's masks. `length` was the cache's.

    The kit's attention gets those very objects, and so knows of codes, windows and padding.
    """

    def __init__(self, found: graph.Graph, inputs: Sequence[Node], length: int) -> None:
        pairs = list(zip(inputs, found.inputs, strict=True))
        for node in found.nodes():
            if node.name == "Attention":
                _pass_objects(node, [value for each, value in pairs if each.is_mask])
        self._graph, self._nodes, self._length = found, found.nodes(), length
        self._varying = [i for i, node in enumerate(inputs) if node.varies]
        varying = {found.inputs[i] for i in self._varying}
        for node in self._nodes if varying else ():
            has_length = self._has_length(node.output)
            if has_length or varying & {*node.inputs}:
                is_known = node.name in _RESIZABLE or isinstance(node.function, Call)
                if not (is_known and varying & {*node.inputs}):
                    raise Unfamiliar("it does more with its cache than attend to it")
                varying.update(node.outputs * has_length)
        self._varies = varying

    def _has_length(self, value: graph.Value) -> bool:
        return any(size and size % self._length == 0 for size in value.shape)

    def _resized(self, shape: Shape, length: int) -> Shape:
        return tuple([n if n % self._length else n // self._length * length for n in shape])

    def __call__(self, cache: Any, *arrays: Any) -> list[mx.array]:
        inputs, length = self._graph.inputs, 0
        known = dict(zip(inputs, arrays, strict=True))
        for place in self._varying:
            value = inputs[place]
            known[value] = x = _as_array(arrays[place], cache)
            if x.ndim != len(value.shape) or x.dtype != value.dtype:
                raise Surprise
            length = length or x.shape[value.shape.index(self._length)]
            if x.shape != self._resized(value.shape, length):
                raise Surprise
        for node in self._nodes:
            given = [known[x] if x.constant is None else x.constant for x in node.inputs]
            outputs = node.outputs
            if node.name in RESHAPES and node.output in self._varies:
                like = graph.Value(self._resized(node.output.shape, length), node.output.dtype)
                node = dataclasses.replace(node, outputs=[like])
            known.update(zip(outputs, replayed(node, given), strict=False))
        return [known[x] if x.constant is None else x.constant for x in self._graph.outputs]


def _as_array(x: Any, cache: Any) -> mx.array:
    if isinstance(x, mx.array):
        return x
    is_coded = isinstance(x, tuple | list) and [*map(type, x)] == [mx.array] * 3
    if not (is_coded and hasattr(cache, "bits") and hasattr(cache, "group_size")):
        raise Surprise
    decoded = _Decoded(mx.dequantize(x[0], x[1], x[2], cache.group_size, cache.bits))
    decoded.codes, decoded.cache = x, cache
    return decoded


def _pass_objects(node: graph.Node, masks: Sequence[graph.Value]) -> None:
    """A row that such a mask hides wholly is padding, and gets zeros."""
    call = Call.of(node)
    (q, k, v, found, _), options = call.args, dict(call.keywords)
    if not found:
        mask = options.pop("mask", None)
    elif len(found) == 1 and found[0].fill is not None and "mask" not in options:
        mask, shape = unreshaped(found[0].array), found[0].array.shape
        if mask not in masks or shape != (1,) * (4 - len(mask.shape)) + mask.shape:
            return
    else:
        return
    if options.get("window_size", -1) == -1:
        options.pop("window_size", None)
    elif isinstance(mask, graph.Value):
        return
    result = Call(_attend, (q, k, v, mask), options).value(
        node.output.shape, node.output.dtype, "Attention"
    )
    graph.replace(node.output, result)


def _attend(q: mx.array, k: Any, v: Any, mask: Any, **options: Any) -> mx.array:
    cache = getattr(k, "cache", None) or getattr(v, "cache", None)
    return over_cache(q, getattr(k, "codes", k), getattr(v, "codes", v), cache, mask, **options)
