"""The attention ops."""

import operator
from threading import get_ident
from typing import Any

import mlx.core as mx

from mlx_steelkit.core.arguments import Operands, Stream, checked_operands, number, signature_of
from mlx_steelkit.core.quantized import Format, Quantized, format_of
from mlx_steelkit.families.attention.attend import attend
from mlx_steelkit.families.attention.call import Call, describe
from mlx_steelkit.families.attention.flex import functions
from mlx_steelkit.families.attention.flex.block_mask import BlockMask
from mlx_steelkit.families.attention.flex.functions import Bound, MaskTrace, Mod, ScoreTrace
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.runtime import warm
from mlx_steelkit.runtime.context import current_route

Cache = mx.array | Quantized
Formats = tuple[Format | None, Format | None]  # of k and v

_SDPA, _FLEX, _PAGED = "scaled_dot_product_attention", "flex_attention", "paged_attention"


def scaled_dot_product_attention(
    q: mx.array,
    k: Cache,
    v: Cache,
    *,
    scale: float,
    window_size: int = -1,
    mask: mx.array | str | None = None,
    sinks: mx.array | None = None,
    force_fused: bool = False,
    softcap: float | None = None,
    qk_extra: tuple[mx.array, mx.array] | None = None,
    return_lse: bool = False,
    key_ranges: mx.array | None = None,
    stream: Stream = None,
) -> Any:
    """`mx.fast.scaled_dot_product_attention`, on arrays or on `Quantized` keys and values.

    `softcap` turns each scaled score s into `softcap * tanh(s / softcap)`. The product of
    `qk_extra=(q2, k2)` is added to that of q and k. `return_lse` also gives each row's log-sum-exp,
    as float32 of shape (B, H, L). A query that sees no key gives zeros. `key_ranges` is (B, 2):
    each batch sees only the keys in its [begin, end), besides any mask.
    """
    named, formats = _factors(_SDPA, q, k, v)
    if qk_extra is not None:
        named |= _extra(qk_extra)
    if isinstance(mask, str):
        if mask not in ("causal", ""):
            raise ValueError(f'[{_SDPA}] mask must be "causal", an mx.array or None, not {mask!r}')
    elif mask is not None:
        named["mask"] = mask
    if sinks is not None:
        named["sinks"] = sinks
    if key_ranges is not None:
        named["key_ranges"] = key_ranges
    call = Call(
        *(_SDPA, tuple(named), number(_SDPA, "scale", scale), bool(return_lse), *formats),
        isinstance(mask, str) and mask == "causal",
        0 if type(window_size) is int and window_size == -1 else _window(_SDPA, window_size),
        0.0 if softcap is None else _softcap(_SDPA, softcap),
        bool(force_fused),
    )
    if stream is None:
        return _returned(call, attend(call, current_route(), list(named.values())))
    with mx.stream(stream):
        return _returned(call, attend(call, current_route(), list(named.values())))


def paged_attention(
    q: mx.array,
    k_pages: Cache,
    v_pages: Cache,
    block_tables: mx.array,
    lengths: mx.array,
    *,
    scale: float,
    query_starts: mx.array | None = None,
    window_size: int | None = None,
    softcap: float | None = None,
    sinks: mx.array | None = None,
    return_lse: bool = False,
) -> Any:
    """Causal attention over a paged cache, for inference.

    `q` is (tokens, H, D) and the pages are (pages, page_size, H_kv, D). Sequence b has `lengths[b]`
    keys, in the pages `block_tables[b]`. Its queries are rows `query_starts[b]` to
    `query_starts[b + 1]` of `q`, or by default row b, and the last of them stands at its last key.
    A page that does not exist gives its sequence NaN.
    """
    named, formats = _factors(_PAGED, q, k_pages, v_pages)
    if sinks is not None:
        named["sinks"] = sinks
    named["block_tables"], named["lengths"] = block_tables, lengths
    if query_starts is not None:
        named["query_starts"] = query_starts
    call = Call(
        *(_PAGED, tuple(named), number(_PAGED, "scale", scale), bool(return_lse), *formats, True),
        0 if window_size is None else _window(_PAGED, window_size),
        0.0 if softcap is None else _softcap(_PAGED, softcap),
    )
    return _returned(call, attend(call, current_route(), list(named.values())))


def flex_attention(
    q: mx.array,
    k: Cache,
    v: Cache,
    *,
    score_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    mask_mod: Mod | None = None,
    operands: Operands = (),
    q_offset: int | mx.array | None = None,
    scale: float | None = None,
    sinks: mx.array | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention whose logits are `score_mod(score, b, h, q_idx, kv_idx, *operands)`.

    A query sees the keys that `block_mask` leaves it, or else those where
    `mask_mod(b, h, q_idx, kv_idx, *operands)` is true. `q_idx` is its row plus `q_offset`, and by
    default the last query stands at the last key.
    """
    named, formats = _factors(_FLEX, q, k, v)
    if sinks is not None:
        named["sinks"] = sinks
    arrays = list(named.values())
    sizes = _flex_sizes(tuple(named), formats, arrays)
    given = checked_operands(_FLEX, operands)
    if given and score_mod is None and mask_mod is None:
        raise ValueError(f"[{_FLEX}] operands are for score_mod or mask_mod, and there is neither")

    found: dict[str, Bound] = {}
    test = blocks = kinds = None
    offset = None if q_offset is None else functions.checked_offset(_FLEX, q_offset, sizes.batch)
    if block_mask is not None:
        if not isinstance(block_mask, BlockMask):
            kind = type(block_mask).__name__
            raise TypeError(f"[{_FLEX}] block_mask must come from create_block_mask, not be {kind}")
        if mask_mod is not None:
            raise ValueError(f"[{_FLEX}] give block_mask or mask_mod, not both: see and_masks")
        test, blocks, kinds = block_mask._serving(sizes, q_offset)
        offset = test.offset if offset is None else offset
    else:
        if offset is None:
            offset = functions.checked_offset(_FLEX, sizes.keys - sizes.queries, None)
        test = (
            None if mask_mod is None else functions.bind(_FLEX, MaskTrace, mask_mod, given, offset)
        )
    if score_mod is not None:
        found["score"] = functions.bind(_FLEX, ScoreTrace, score_mod, given, offset)
    if test is not None:
        found["test"] = test

    scale = max(sizes.dim, 1) ** -0.5 if scale is None else number(_FLEX, "scale", scale)
    call = Call(
        *(_FLEX, tuple(named), scale, bool(return_lse), *formats),
        score_mod=found["score"].function if "score" in found else None,
        mask_mod=test.function if test else None,
        blocks=blocks,
        obstacle=next(filter(None, (each.traced.obstacle for each in found.values())), None),
    )
    return _returned(call, attend(call, current_route(), arrays, found, kinds))


def _flex_sizes(roles: tuple[str, ...], formats: Formats, arrays: list[mx.array]) -> Attention:
    """The problem without its functions."""
    table = warm.table_for(get_ident(), _FLEX, roles, formats)
    if (sizes := table.get(arrays)) is None:
        call = Call(_FLEX, roles, 1.0, False, *formats)
        sizes = describe(call, signature_of(call, arrays))
        table.add(arrays, sizes)
    return sizes


def _returned(call: Call, results: list[mx.array]) -> mx.array | tuple[mx.array, mx.array]:
    return (results[0], results[1].sum(-1).astype(mx.float32)) if call.return_lse else results[0]


def _factors(op: str, q: mx.array, k: Cache, v: Cache) -> tuple[dict[str, mx.array], Formats]:
    named = {"q": q}
    return named, (_stored(op, named, "k", k), _stored(op, named, "v", v))


def _stored(op: str, named: dict[str, mx.array], role: str, x: Cache) -> Format | None:
    """Adds its arrays to `named`."""
    if not isinstance(x, Quantized):
        named[role] = x
        return None
    if x.global_scale is not None:
        raise ValueError(
            f"[{op}] {role} cannot have a global_scale: apply it to scale or the result"
        )
    named[role], named[f"{role}_scales"] = x.packed, x.scales
    if x.biases is not None:
        named[f"{role}_biases"] = x.biases
    return format_of(op, x.mode, x.bits, x.group_size)


def _extra(pair: Any) -> dict[str, mx.array]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(
            f"[{_SDPA}] qk_extra must be a pair of arrays, for the queries and the keys"
        )
    if all(isinstance(x, mx.array) and x.shape[3:] == (0,) for x in pair):
        return {}
    return {"q_extra": pair[0], "k_extra": pair[1]}


def _window(op: str, size: Any) -> int:
    if not hasattr(size, "__index__"):
        raise TypeError(f"[{op}] window_size must be an int, not {type(size).__name__}")
    if operator.index(size) < -1 or size == 0:
        raise ValueError(f"[{op}] window_size must be positive, or -1 for none, not {size}")
    return max(operator.index(size), 0)


def _softcap(op: str, value: Any) -> float:
    cap = number(op, "softcap", value)
    if not 1e-30 < cap < 1e30:
        raise ValueError(f"[{op}] softcap must be positive and finite, or None, not {value}")
    return cap
