"""Seven kinds of attention, each a few lines of MLX. Run it to see their masks and errors."""

import contextlib
from collections.abc import Callable
from typing import Any

import mlx.core as mx

import mlx_steelkit as sk

Mod = Callable[..., mx.array]
Index = mx.array


def causal(b: Index, h: Index, q_idx: Index, kv_idx: Index) -> mx.array:
    return q_idx >= kv_idx


def alibi(heads: int) -> Mod:
    """A score_mod. Each head loses interest in distant keys at its own rate."""
    slopes = 2 ** (-8 * mx.arange(1, heads + 1) / heads)

    def score_mod(score: mx.array, b: Index, h: Index, q_idx: Index, kv_idx: Index) -> mx.array:
        return score + slopes[h] * (kv_idx - q_idx)

    return score_mod


def softcap(cap: float) -> Mod:
    """A score_mod that keeps logits within `cap` of zero."""

    def score_mod(score: mx.array, b: Index, h: Index, q_idx: Index, kv_idx: Index) -> mx.array:
        return cap * mx.tanh(score / cap)

    return score_mod


def relative_bias(
    score: mx.array, b: Index, h: Index, q_idx: Index, kv_idx: Index, table: mx.array
) -> mx.array:
    """A score_mod with an operand to learn: (heads, 2 * reach + 1), by distance."""
    reach = table.shape[1] // 2
    return score + table[h, mx.clip(kv_idx - q_idx, -reach, reach) + reach]


def sliding_window(size: int) -> Mod:
    """A mask_mod. A query sees itself and the `size - 1` keys before it."""
    return sk.and_masks(causal, lambda b, h, q_idx, kv_idx: q_idx - kv_idx < size)


def prefix_lm(lengths: mx.array) -> Mod:
    """A mask_mod. Each batch's prefix is seen by all, and the rest is causal."""
    return sk.or_masks(causal, lambda b, h, q_idx, kv_idx: kv_idx < lengths[b])


def packed_documents(ids: mx.array) -> Mod:
    """A mask_mod, given the document of each token: (batch, length)."""
    return sk.and_masks(causal, lambda b, h, q_idx, kv_idx: ids[b, q_idx] == ids[b, kv_idx])


def neighbourhood(width: int, radius: int) -> Mod:
    """A mask_mod for an image stored row by row. A pixel sees a square around itself."""

    def mask_mod(b: Index, h: Index, q_idx: Index, kv_idx: Index) -> mx.array:
        down = mx.abs(q_idx // width - kv_idx // width)
        across = mx.abs(q_idx % width - kv_idx % width)
        return mx.maximum(down, across) <= radius

    return mask_mod


def main() -> None:
    heads, length = 2, 192
    q, k, v = mx.random.normal((3, 1, heads, length, 64), mx.float16)
    table = mx.random.normal((heads, 33))
    variants: dict[str, tuple[Mod, dict[str, Any]]] = {
        "ALiBi": (causal, {"score_mod": alibi(heads)}),
        "softcap": (causal, {"score_mod": softcap(2.0)}),
        "relative bias": (causal, {"score_mod": relative_bias, "operands": (table,)}),
        "sliding window": (sliding_window(70), {}),
        "prefix-LM": (prefix_lm(mx.array([80])), {}),
        "packed documents": (packed_documents(mx.arange(length)[None] // 80), {}),
        "neighbourhood": (neighbourhood(16, 2), {}),
    }
    has_gpu = mx.default_device() == mx.gpu
    for name, (mask_mod, options) in variants.items():
        mask = sk.create_block_mask(mask_mod, None, None, length, length, block_size=32)
        with contextlib.nullcontext() if has_gpu else sk.simulate():
            result = sk.flex_attention(q, k, v, block_mask=mask, **options)
        with sk.policy("stock"):
            expected = sk.flex_attention(q, k, v, block_mask=mask, **options)
        print(f"{name}: within {mx.abs(result - expected).max().item():.1e} of stock\n{mask}\n")


if __name__ == "__main__":
    main()
