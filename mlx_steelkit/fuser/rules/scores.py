"""Reads attention's scores back from a softmax to the products that they come from.

    scores = masks(softcap * tanh(scale * (q @ k.T + q2 @ k2.T) / softcap))

The queries and the masks follow each view on the way, so they end up laid out as the softmax is.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_steelkit.core.quantized import Quantized
from mlx_steelkit.fuser.graph import Node, Value, make
from mlx_steelkit.fuser.rules.masks import Mask, hides, negated
from mlx_steelkit.fuser.rules.products import is_eligible, packed_weight, part_of
from mlx_steelkit.fuser.views import (
    FLOATS,
    broadcast,
    compact,
    is_reshape,
    matrices,
    number,
    order_of,
    reshape,
    respread,
    scaling,
    swapped,
    transpose,
)

_MAX_DEPTH = 24


class Term(NamedTuple):
    q: Value  # (..., L, D), with the scores' other axes
    k: Any  # a Value or a Quantized of them, (..., S, D), whose matrices share out the rows
    scale: float


class Scores(NamedTuple):
    terms: tuple[Term, ...]
    softcap: float | None = None
    masks: tuple[Mask, ...] = ()


def readings(value: Value, depth: int = 0) -> Iterator[Scores]:
    """Each way to see it as scores. A product that is added can be a second term or a bias."""
    node = value.maker
    if node and _is_intermediate(value) and value.dtype in FLOATS and depth < _MAX_DEPTH:
        if node.name in ("Matmul", "QuantizedMatmul"):
            yield from _product(node)
        elif node.name == "Add":
            yield from _sum(node, depth)
        elif node.name in _STEPS or is_reshape(node):
            source = _source(node)
            for inner in readings(source, depth + 1) if source else ():
                if found := _STEPS.get(node.name, _view)(inner, node):
                    yield found


def _is_intermediate(value: Value) -> bool:
    """It may also be returned, as Whisper's scores are: MLX computes it only if that is used."""
    return sum(reader.name != "Results" for reader in value.readers) == 1


def _product(node: Node) -> Iterator[Scores]:
    if len(node.output.shape) < 2 or not is_eligible(node):
        return
    q, scale = unscaled(node.inputs[0])
    q = broadcast(q, (*node.output.shape[:-1], q.shape[-1]))
    if node.name == "Matmul":
        k, factor = unscaled(node.inputs[1])
        yield Scores((Term(q, distinct(swapped(k)), scale * factor),))
    elif node.arguments[3] and (cache := quantized_cache(node)):
        yield Scores((Term(q, cache, scale),))


def _sum(node: Node, depth: int) -> Iterator[Scores]:
    sides = [list(itertools.islice(readings(value, depth + 1), 2)) for value in node.inputs]
    for left, right in itertools.product(*sides):
        if both := added(left, right) or added(right, left):
            yield both
    for found, other in zip(sides, node.inputs[::-1], strict=True):
        for inner in found:
            yield inner._replace(masks=(*inner.masks, Mask(compact(other), None, other.dtype)))


def added(main: Scores, extra: Scores) -> Scores | None:
    """Latent attention adds the scores of its rotary dims, which may be masked already."""
    terms = main.terms + extra.terms
    if len(terms) != 2 or main.softcap or extra.softcap or main.masks:
        return None
    masks = tuple(each._replace(is_partial=True) for each in extra.masks)
    return Scores(terms, None, masks) if isinstance(terms[1].k, Value) else None


def _source(node: Node) -> Value | None:
    """The input that would hold the scores."""
    if node.name in ("Multiply", "Divide"):
        return (scaling(node) or (None,))[0]
    if node.name == "Select":
        first, second = node.inputs[1:]
        if hides(second):
            return first
        return second if hides(first) else None
    return node.inputs[0]


def _scale(inner: Scores, node: Node) -> Scores | None:
    _, factor = scaling(node) or (None, 1.0)
    terms = tuple(term._replace(scale=term.scale * factor) for term in inner.terms)
    return None if inner.masks else Scores(terms, inner.softcap and inner.softcap * factor)


def _tanh(inner: Scores, _: Node) -> Scores | None:
    return None if inner.masks or inner.softcap else inner._replace(softcap=1.0)


def _select(inner: Scores, node: Node) -> Scores:
    condition, first, second = node.inputs
    visible, fill = compact(condition), number(second)
    if _source(node) is not first:
        visible, fill = negated(visible), number(first)
    return inner._replace(masks=(*inner.masks, Mask(visible, fill, first.dtype)))


def _subtract(inner: Scores, node: Node) -> Scores:
    other = compact(node.inputs[1])
    addend = make("Negative", [other], other.shape, other.dtype)
    return inner._replace(masks=(*inner.masks, Mask(addend, None, other.dtype)))


def _cast(inner: Scores, node: Node) -> Scores | None:
    """A narrower dtype rounds the masks' total, and each fill, perhaps to -inf."""
    dtype = node.output.dtype
    if dtype == mx.float32 or not inner.masks:
        return inner
    *others, last = (
        each._replace(fill=each.fill and float(mx.array(each.fill).astype(dtype)))
        for each in inner.masks
    )
    if last.dtype not in (dtype, mx.float32):  # it has one rounding to keep already
        return None
    return inner._replace(masks=(*others, last._replace(dtype=dtype)))


def _view(inner: Scores, node: Node) -> Scores | None:
    before, after = node.inputs[0].shape, node.output.shape
    if not all(keeps_rows(node, count_of(term.k)) for term in inner.terms):
        return None
    if is_reshape(node):
        arrays = [respread(mask.array, before, after) for mask in inner.masks]
    else:
        arrays = [transpose(mask.array, order_of(node)) for mask in inner.masks]
    terms = tuple(term._replace(q=following(term.q, node)) for term in inner.terms)
    masks = tuple(mask._replace(array=x) for mask, x in zip(inner.masks, arrays, strict=True))
    return Scores(terms, inner.softcap, masks)


_STEPS = {
    "AsType": _cast,
    "Divide": _scale,
    "Multiply": _scale,
    "Select": _select,
    "Subtract": _subtract,
    "Tanh": _tanh,
    "Transpose": _view,
}


def keeps_rows(view: Node, count: int) -> bool:
    """Whether rows stay whole, and each among the rows of its own one of `count` matrices."""
    before, after = view.inputs[0].shape, view.output.shape
    if is_reshape(view):
        return len(after) > 1 and after[-1] == before[-1]
    order = order_of(view)
    fixed = next(axis for axis, source in enumerate(order) if axis != source)
    return order[-1] == len(order) - 1 and math.prod(before[:fixed]) % count == 0


def following(rows: Value, view: Node) -> Value:
    """The view, of rows of another length."""
    if is_reshape(view):
        return reshape(rows, (*view.output.shape[:-1], rows.shape[-1]))
    return transpose(rows, order_of(view))


def unscaled(value: Value) -> tuple[Value, float]:
    """The value before a constant multiplied it, through any views, and that constant."""
    node = value.maker
    if found := scaling(node):
        return found
    if not node or not (is_reshape(node) or node.name in ("Transpose", "Broadcast")):
        return value, 1.0
    source, factor = unscaled(node.inputs[0])
    if source is node.inputs[0]:
        return value, 1.0
    return make(node.name, [source], value.shape, value.dtype, *node.arguments), factor


def distinct(batch: Value) -> Value:
    """A batch of matrices, with each only once where it had been repeated for a group."""
    found = source = batch
    is_swapped = False
    while (node := source.maker) and len(node.inputs) == 1 and len(node.inputs[0].shape) > 1:
        inner, rank = node.inputs[0], len(source.shape)
        if node.name == "Transpose" and order_of(node) == [*range(rank - 2), rank - 1, rank - 2]:
            is_swapped = not is_swapped
        elif inner.shape[-2:] != source.shape[-2:]:
            break
        elif node.name == "Broadcast" and _repeats_in_runs(inner, source):
            found = swapped(inner) if is_swapped else inner
        elif not is_reshape(node):
            break
        source = inner
    return found


def _repeats_in_runs(inner: Value, spread: Value) -> bool:
    sizes = ((1,) * len(spread.shape) + inner.shape[:-2])[len(inner.shape) :]
    kept = max((axis + 1 for axis, size in enumerate(sizes) if size != 1), default=0)
    return sizes[:kept] == spread.shape[:kept]


def quantized_cache(node: Node) -> Quantized | None:
    parts = [distinct(value) for value in node.inputs[1:]]
    return packed_weight(node, *parts) if len(set(map(matrices, parts))) == 1 else None


def count_of(cache: Any) -> int:
    return matrices(part_of(cache))
