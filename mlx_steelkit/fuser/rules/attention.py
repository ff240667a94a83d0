"""Attention, as MLX's primitive or as a softmax between two products.

On a CPU, and on a GPU for sizes that it has no kernel for, MLX's own op arrives in the second form.
"""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_steelkit.core.quantized import Quantized
from mlx_steelkit.families.attention.ops import scaled_dot_product_attention
from mlx_steelkit.fuser.graph import Node, Value, replace
from mlx_steelkit.fuser.primitives import attention_options
from mlx_steelkit.fuser.rules.masks import (
    Mask,
    as_window,
    is_boolean,
    joined,
    rescaled,
    swamping,
    unmasked,
)
from mlx_steelkit.fuser.rules.products import Call, is_eligible, part_of
from mlx_steelkit.fuser.rules.scores import (
    Scores,
    Term,
    added,
    count_of,
    distinct,
    following,
    keeps_rows,
    quantized_cache,
    readings,
)
from mlx_steelkit.fuser.views import (
    FLOATS,
    broadcast,
    carried,
    cast,
    compact,
    is_reshape,
    matrices,
    reshape,
    respread,
    times,
)

# The largest head dims that kernels take.
MAX_DIM, MAX_VALUE_DIM = 576, 512
# The stock route scales the queries, not the scores. Past these, float16 may not hold them.
_HALF_SCALES = 2**-10, 1 + 2**-8  # factors that should cancel leave a little over 1


def from_primitive(node: Node) -> None:
    """MLX has no one answer for a row that is all masked, so the kit's zeros stand."""
    q, k, v, *others = node.inputs
    if not is_eligible(node) or any(value.readers for value in node.outputs[1:]):
        return
    options = attention_options(node, others)
    mask, main = options.pop("mask"), Scores((Term(q, k, options.pop("scale")),))
    found = []
    if isinstance(mask, Value):
        if options["window_size"] == -1:
            found = [both for each in readings(mask) if (both := added(main, each))]
        fill = -math.inf if mask.dtype == mx.bool_ else None
        main = main._replace(masks=(Mask(compact(mask), fill, q.dtype),))
    elif mask:
        options["mask"] = mask
    del options["force_fused"]
    for scores in (*found, main):
        if result := _attention(scores, v, options, fixes_rows=False):
            return replace(node.output, cast(result, node.output.dtype))


def by_hand(softmax: Node) -> None:
    logits, weights, sinks = _without_sinks(softmax)
    # Between the softmax and the second product there may be views and casts.
    views = []
    while (reader := weights.only_reader) and reader.outputs and reader.output.dtype in FLOATS:
        if not is_reshape(reader) and reader.name not in ("AsType", "Transpose"):
            break
        views += [reader] * (reader.name != "AsType")
        weights = reader.output
    if not reader or len(logits.shape) < 2 or not (v := _values(reader, weights)):
        return
    if not all(keeps_rows(view, count_of(v)) for view in views):
        return

    for scores in readings(logits):
        if result := _attention(scores, v, {}, fixes_rows=True, sinks=sinks):
            for view in views:
                result = following(result, view)
            return replace(reader.output, cast(result, reader.output.dtype))


def _without_sinks(softmax: Node) -> tuple[Value, Value, Value | None]:
    """Sinks are a column that is joined to the logits, and cut from the weights."""
    logits, weights = softmax.inputs[0], softmax.output
    join, cut = logits.made_by("Concatenate"), weights.only_reader
    if join and logits.only_reader and len(join.inputs) == 2 and cut and cut.name == "Slice":
        starts, _, steps = cut.arguments
        for first, (sinks, scores) in ((1, join.inputs), (0, join.inputs[::-1])):
            is_column = sinks.shape == (*logits.shape[:-1], 1) and scores.shape == cut.output.shape
            if is_column and starts[-1] == first and set(steps) == {1}:
                return scores, cut.output, compact(sinks)
    return logits, weights, None


def _values(product: Node, weights: Value) -> Any:
    if product.name not in ("Matmul", "QuantizedMatmul") or product.inputs[0] is not weights:
        return None
    if not is_eligible(product) or product.output.shape[:-1] != weights.shape[:-1]:
        return None
    if product.name == "Matmul":
        return distinct(product.inputs[1])
    return None if product.arguments[3] else quantized_cache(product)


def _attention(
    scores: Scores, v: Any, options: dict[str, Any], fixes_rows: bool, sinks: Value | None = None
) -> Value | None:
    """The result, with the scores' own leading axes. None if the kit's op cannot express it."""
    (q, k, scale), *extras = scores.terms
    rows, keys, masks = q.shape[:-1], part_of(k).shape[-2], scores.masks
    heads, queries, count = math.prod(rows[:-1]), rows[-1], max(count_of(k), count_of(v))
    if heads % count or count % count_of(k) or count % count_of(v):
        return None
    value_dim = v.scales.shape[-1] * v.group_size if isinstance(v, Quantized) else v.shape[-1]
    if sum(term.q.shape[-1] for term in scores.terms) > MAX_DIM or value_dim > MAX_VALUE_DIM:
        return None
    if not all(1e-20 < each < 1e20 for each in (scores.softcap or 1, abs(scale) or 1)):
        return None
    # Beside other masks a fill is added to its score, which it then has to swamp.
    is_mixed = bool(masks) and not is_boolean(masks)
    if is_mixed and any(each.fill and each.fill > swamping(each.dtype) for each in masks):
        return None

    batch = rows[0] if len(rows) > 2 and count % rows[0] == 0 else 1
    shape = (batch, heads // batch, queries)
    dtypes = [x.dtype for x in (q, part_of(v, "scales"), *[term.q for term in extras])]
    dtypes += [each.dtype for each in masks[-1:]] * is_mixed + ([sinks.dtype] if sinks else [])
    dtype = mx.result_type(*[each for each in dtypes if each in FLOATS])
    factors = [abs(scale), *[term.scale / (scale or 1) for term in extras]]
    if dtype == mx.float16 and not all(_HALF_SCALES[0] <= x <= _HALF_SCALES[1] for x in factors):
        return None

    options = {"scale": scale, "softcap": scores.softcap, **options}
    if sinks:
        by_head = carried(sinks, (*rows, 1), (*shape, 1))
        if by_head is None or by_head.size != by_head.shape[1]:
            return None
        options["sinks"] = broadcast(reshape(by_head, by_head.shape[1:2]), shape[1:2])
    for q2, k2, own in extras:
        if count_of(k2) not in (count, batch) or not scale:
            return None
        q2 = times(cast(q2, mx.float32), own / scale) if own != scale else q2
        q2 = cast(reshape(q2, (*shape, q2.shape[-1])), dtype)
        options["qk_extra"] = q2, _by_head(k2, batch, count_of(k2))

    masks = tuple(
        each._replace(array=respread(each.array, (*rows, keys), (*shape, keys))) for each in masks
    )
    is_banded = "mask" in options or options.get("window_size", -1) != -1
    if not is_banded and (window := as_window(masks, queries, keys)):
        masks, options = (), options | {"mask": "causal", "window_size": window}
    q = cast(reshape(q, (*shape, q.shape[-1])), dtype)
    caches = _by_head(k, batch, count), _by_head(v, batch, count)
    call = Call(_attend, (q, *caches, masks, fixes_rows), options)
    return reshape(call.value((*shape, value_dim), dtype, "Attention"), (*rows, value_dim))


def _by_head(cache: Any, batch: int, count: int) -> Any:
    """As (batch, heads, S, D), with `count` matrices in all."""
    if isinstance(cache, Quantized):
        return Quantized(*[_by_head(part, batch, count) for part in cache])
    if not isinstance(cache, Value):
        return cache
    own, matrix = matrices(cache), cache.shape[-2:]
    if own != count:
        cache = broadcast(reshape(cache, (own, 1, *matrix)), (own, count // own, *matrix))
    return reshape(cache, (batch, count // batch, *matrix))


def _attend(
    q: mx.array, k: Any, v: Any, masks: Sequence[Mask], fixes_rows: bool, **options: Any
) -> mx.array:
    if not (masks and fixes_rows):
        options |= {"mask": joined(masks)} if masks else {}
        return scaled_dot_product_attention(q, k, v, **options)
    extra = options.get("qk_extra", ())
    rows = unmasked(masks, [q, *extra[:1]], options.get("sinks"))
    q, *second = rows.queries
    options |= {"mask": rows.mask, "sinks": rows.sinks, "qk_extra": (*second, *extra[1:]) or None}
    return rescaled(scaled_dot_product_attention(q, k, v, **options), rows, part_of(k).shape[2])
