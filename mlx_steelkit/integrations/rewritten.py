"""Attention classes of mlx-lm's that write their scores out, and so get new code.

It calls the layer's children and its cache in the original's order, with the same arguments. Only
the arithmetic between those calls differs, and it runs only while the original is unmodified.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.integrations import lookups, masks
from mlx_steelkit.integrations.attention import over_cache
from mlx_steelkit.integrations.classes import Change, Method, Patched
from mlx_steelkit.integrations.cost_rule import is_allowed
from mlx_steelkit.integrations.guards import Guard, Guarded, Unfamiliar
from mlx_steelkit.integrations.library import stock_class

# The release whose code these were checked against.
_KNOWN_RELEASE = "0.32."

# From a layer, x, a mask and a cache. It gives None, before any side effect, to decline.
Rewrite = Callable[[Any, mx.array, Any, Any], mx.array | None]


def change_for(module: nn.Module) -> Change | None:
    for path, name, text, rewrite, numbers in _CLASSES:
        if isinstance(module, stock := stock_class(f"mlx_lm.models.{path}", name)):
            vet = functools.partial(_vet, stock, numbers)
            vet(Guard(module))
            return Change(text, {"__call__": _guarded(Guarded(vet), rewrite)})
    return None


def _vet(stock: type, numbers: tuple[str, ...], guard: Guard) -> bool:
    lookups.require_stock_method(guard, guard.root, stock, "__call__")
    if not sys.modules["mlx_lm"].__version__.startswith(_KNOWN_RELEASE):
        raise Unfamiliar(f"its code is known only in mlx-lm {_KNOWN_RELEASE}x")
    for name in numbers:
        read = lookups.attribute(guard, guard.root, name)
        if guard.kind(read) not in (int, float) or not guard.test("1e-30 < {} < 1e30", read):
            raise Unfamiliar(f"its {name} is not a positive number")
    return True


def _guarded(is_known: Guarded[bool], rewrite: Rewrite) -> Method:
    def bound(self: Any, x: Any = None, mask: Any = None, cache: Any = None) -> mx.array | None:
        return rewrite(self, x, mask, cache) if type(x) is mx.array and x.ndim == 3 else None

    def method(self: Any, /, *args: Any, **kwargs: Any) -> mx.array:
        result = bound(self, *args, **kwargs) if is_allowed() and is_known(self) else None
        own: Any = super(Patched, self)
        return own.__call__(*args, **kwargs) if result is None else result

    return method


def _by_head(x: mx.array, heads: int) -> mx.array:
    return mx.unflatten(x, 2, (heads, -1)).swapaxes(1, 2)


def _by_token(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2)


def _dense(x: Any, cache: Any) -> mx.array:
    if isinstance(x, mx.array):
        return x
    return mx.dequantize(x[0], x[1], x[2], cache.group_size, cache.bits)


def _softcapped(layer: Any, x: mx.array, mask: Any, cache: Any) -> mx.array | None:
    if not masks.is_usual(mask, x.dtype):
        return None
    q, k, v = layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)
    q, k, v = _by_head(q, layer.n_heads), *(_by_head(y, layer.n_kv_heads) for y in (k, v))
    if cache is None:
        q, k = layer.rope(q), layer.rope(k)
    else:
        q, k = layer.rope(q, offset=cache.offset), layer.rope(k, offset=cache.offset)
        k, v = cache.update_and_fetch(k, v)
    options = {"scale": layer.scale, "softcap": layer.attn_logit_softcapping}
    return layer.o_proj(_by_token(over_cache(q, k, v, cache, mask, **options)))


def _latent(
    layer: Any, x: mx.array, mask: Any, cache: Any, rotates: bool = True
) -> mx.array | None:
    """The rotary dims are `qk_extra`, so their scores are never stored."""
    if mask is not None and not (isinstance(mask, mx.array) and mask.dtype == mx.bool_):
        return None  # the original takes any mask for a boolean one
    if rotates and layer.q_lora_rank is not None:
        q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x)))
    else:
        q = layer.q_proj(x)
    q, q_rotary = mx.split(_by_head(q, layer.num_heads), [layer.qk_nope_head_dim], 3)
    latent, k_rotary = mx.split(layer.kv_a_proj_with_mqa(x), [layer.kv_lora_rank], 2)
    latent, k_rotary = layer.kv_a_layernorm(latent), k_rotary[:, None]
    if rotates:
        offset = 0 if cache is None else cache.offset
        q_rotary, k_rotary = layer.rope(q_rotary, offset), layer.rope(k_rotary, offset)
    latent = latent[:, None]
    if cache is not None:
        latent, k_rotary = cache.update_and_fetch(latent, k_rotary)

    rotary = q_rotary, _dense(k_rotary, cache)
    attend = functools.partial(
        over_cache, cache=cache, mask=mask, scale=layer.scale, qk_extra=rotary
    )
    if x.shape[1] == 1:  # the heads' projections move to the query's side, and share the cache
        result = layer.unembed_out(attend(layer.embed_q(q), latent, latent))
    else:
        latent = _dense(latent, cache)
        result = attend(q, layer.embed_q(latent, transpose=False), layer.unembed_out(latent))
    return layer.o_proj(_by_token(result))


_LATENT, _SCALE = "latent attention", ("scale",)
# A module and a class, the report's text, the new code, and the attributes that must be numbers.
_CLASSES: tuple[tuple[str, str, str, Rewrite, tuple[str, ...]], ...] = (
    (
        "gemma2",
        "Attention",
        "attention with a softcap",
        _softcapped,
        (*_SCALE, "attn_logit_softcapping"),
    ),
    ("deepseek_v3", "DeepseekV3Attention", _LATENT, _latent, _SCALE),
    ("glm4_moe_lite", "Glm4MoeLiteAttention", _LATENT, _latent, _SCALE),
    ("kimi_linear", "KimiMLAAttention", _LATENT, functools.partial(_latent, rotates=False), _SCALE),
)
