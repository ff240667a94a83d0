"""Attention in models.

Most models call one of three functions by a global name. Their modules keep their own code, and
only those names are bound afresh, in a copy of its globals. Gemma 2 and latent attention write
their scores out, so they get new code.
"""

import functools
import inspect
import sys
import types
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.integrations import masks
from mlx_steelkit.integrations.classes import (
    Change,
    Method,
    Unfamiliar,
    original_class,
    require_inherited,
    stock_class,
)
from mlx_steelkit.integrations.hedging import decline, has_declined, is_allowed, pays
from mlx_steelkit.ops.attention import Cache, scaled_dot_product_attention
from mlx_steelkit.ops.weights import Quantized
from mlx_steelkit.tracer.captures import names_used_by

_ATTEND, _MASK = "scaled_dot_product_attention", "create_attention_mask"
_BASE = "mlx_lm.models.base"
# The release whose code the two rewritten classes were checked against.
_KNOWN_RELEASE = "0.32."


def change_for(module: nn.Module) -> Change | None:
    original = original_class(module)
    for path, name, text, method in (
        ("gemma2", "Attention", "attention with a softcap", _softcapped),
        ("deepseek_v3", "DeepseekV3Attention", "latent attention", _latent),
    ):
        if isinstance(module, stock := stock_class(f"mlx_lm.models.{path}", name)):
            require_inherited(module, stock, "__call__")
            if not sys.modules["mlx_lm"].__version__.startswith(_KNOWN_RELEASE):
                raise Unfamiliar(f"its code is known only in mlx-lm {_KNOWN_RELEASE}x")
            return Change(text, {"__call__": _unless_stock(method, stock.__call__)})
    return _rebinding(original)


@functools.cache
def _rebinding(original: type) -> Change | None:
    methods, texts = {}, set()
    for name in dir(original):
        method = inspect.getattr_static(original, name)
        if inspect.isfunction(method) and (found := _replacements(method)):
            methods[name] = _rebound(method, found)
            texts |= {"attention masks" if each == _MASK else "attention" for each in found}
    return Change(" and ".join(sorted(texts)), methods) if methods else None


def _replacements(method: types.FunctionType) -> dict[str, Any]:
    names, scope, base = names_used_by(method), method.__globals__, sys.modules.get(_BASE)
    found: dict[str, Any] = {
        name: ours
        for name, ours in ((_ATTEND, _attend), (_MASK, masks.create_attention_mask))
        if name in names and base and scope.get(name) is getattr(base, name)
    }
    if {"mx", "fast", _ATTEND} <= names and scope.get("mx") is mx:
        fast = types.SimpleNamespace(**vars(mx.fast) | {_ATTEND: _drop_in})
        found["mx"] = types.SimpleNamespace(**vars(mx) | {"fast": fast})
    return found


def _rebound(method: types.FunctionType, names: dict[str, Any]) -> Method:
    scope = method.__globals__ | names
    copy = types.FunctionType(method.__code__, scope, None, method.__defaults__, method.__closure__)
    copy.__kwdefaults__ = method.__kwdefaults__
    return copy


def _drop_in(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
    def kit() -> mx.array:
        return scaled_dot_product_attention(q, k, v, **options)

    if q.ndim == k.ndim == 4 and pays(q, _speed_key(k, options.get("mask")), kit, q.shape[2]):
        return kit()
    return mx.fast.scaled_dot_product_attention(q, k, v, **options)


def _attend(
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: mx.array | None = None,
) -> mx.array:
    """In place of mlx-lm's helper."""
    if hasattr(cache, "bits"):  # where the helper stores the scores, and refuses sinks
        if is_allowed() or sinks is not None:
            return _over_cache(queries, keys, values, cache, mask, scale=scale, sinks=sinks)
    elif not has_declined(sizes := (queries.size, (keys.size - 1).bit_length(), type(mask))):
        kit = functools.partial(
            _over_cache, queries, keys, values, cache, mask, scale=scale, sinks=sinks
        )
        if pays(queries, _speed_key(keys, mask), kit, queries.shape[2]):
            return kit()
        decline(sizes)
    return getattr(sys.modules[_BASE], _ATTEND)(queries, keys, values, cache, scale, mask, sinks)


def _speed_key(keys: mx.array, mask: Any) -> tuple[Any, ...]:
    _, heads, length, _ = keys.shape
    return heads, (length - 1).bit_length(), type(mask)


def _stored(x: Any, cache: Any) -> Cache:
    return (
        x if isinstance(x, mx.array) else Quantized(x[0], x[1], x[2], cache.group_size, cache.bits)
    )


def _dense(x: Any, cache: Any) -> mx.array:
    if isinstance(x, mx.array):
        return x
    return mx.dequantize(x[0], x[1], x[2], cache.group_size, cache.bits)


def _over_cache(q: mx.array, k: Any, v: Any, cache: Any, mask: Any, **options: Any) -> mx.array:
    keys = (k if isinstance(k, mx.array) else k[0]).shape[2]
    options |= masks.keywords(mask, q.shape[2], keys)
    return scaled_dot_product_attention(q, _stored(k, cache), _stored(v, cache), **options)


def _unless_stock(kit: Method, own: Method) -> Method:
    def method(self: Any, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        return (kit if is_allowed() else own)(self, x, mask, cache)

    return method


def _by_head(x: mx.array, heads: int) -> mx.array:
    return mx.unflatten(x, 2, (heads, -1)).swapaxes(1, 2)


def _by_token(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2)


def _softcapped(layer: Any, x: mx.array, mask: Any, cache: Any) -> mx.array:
    offset = 0 if cache is None else cache.offset
    q = layer.rope(_by_head(layer.q_proj(x), layer.n_heads), offset=offset)
    k = layer.rope(_by_head(layer.k_proj(x), layer.n_kv_heads), offset=offset)
    v = _by_head(layer.v_proj(x), layer.n_kv_heads)
    if cache is not None:
        k, v = cache.update_and_fetch(k, v)
    options = {"scale": layer.scale, "softcap": layer.attn_logit_softcapping}
    return layer.o_proj(_by_token(_over_cache(q, k, v, cache, mask, **options)))


def _latent(layer: Any, x: mx.array, mask: Any, cache: Any) -> mx.array:
    """The rotary dims are `qk_extra`, so their scores are never stored."""
    offset = 0 if cache is None else cache.offset
    if layer.q_lora_rank is None:
        q = layer.q_proj(x)
    else:
        q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x)))
    q, q_rotary = mx.split(_by_head(q, layer.num_heads), [layer.qk_nope_head_dim], 3)
    latent, k_rotary = mx.split(_by_head(layer.kv_a_proj_with_mqa(x), 1), [layer.kv_lora_rank], 3)
    latent, k_rotary = layer.kv_a_layernorm(latent), layer.rope(k_rotary, offset)
    if cache is not None:
        latent, k_rotary = cache.update_and_fetch(latent, k_rotary)

    rotary = layer.rope(q_rotary, offset), _dense(k_rotary, cache)
    attend = functools.partial(
        _over_cache, cache=cache, mask=mask, scale=layer.scale, qk_extra=rotary
    )
    if x.shape[1] == 1:  # the heads' projections move to the query's side, and share the cache
        result = layer.unembed_out(attend(layer.embed_q(q), latent, latent))
    else:
        latent = _dense(latent, cache)
        result = attend(q, layer.embed_q(latent, transpose=False), layer.unembed_out(latent))
    return layer.o_proj(_by_token(result))
