"""The attention that benchmarks run, written once for MLX and PyTorch, and what checks a result."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

HEADS, KV_HEADS, LENGTH = 32, 8, 4096
CAP, WINDOW, DOCUMENT = 50.0, 512, 600

# Takes mlx.core or torch, and gives a score_mod, or None, and a mask_mod.
Variant = Callable[[Any], tuple[Any, Any]]


def _causal(b: Any, h: Any, q: Any, k: Any) -> Any:
    return q >= k


def causal(_: Any) -> tuple[Any, Any]:
    return None, _causal


def softcap(xp: Any) -> tuple[Any, Any]:
    return (lambda score, b, h, q, k: CAP * xp.tanh(score * (1 / CAP))), _causal


def alibi(xp: Any) -> tuple[Any, Any]:
    slopes = 2 ** (-8 * xp.arange(1, HEADS + 1) / HEADS)
    return (lambda score, b, h, q, k: score + slopes[h] * (k - q)), _causal


def window(_: Any) -> tuple[Any, Any]:
    return None, lambda b, h, q, k: (q >= k) & (q - k < WINDOW)


def documents(xp: Any, length: int = LENGTH) -> tuple[Any, Any]:
    ids = xp.arange(length) // DOCUMENT
    return None, lambda b, h, q, k: (q >= k) & (ids[q] == ids[k])


def normal(*shape: int) -> mx.array:
    return mx.random.normal(shape).astype(mx.bfloat16)


def shapes(dim: int, queries: int = LENGTH, keys: int = LENGTH) -> list[tuple[int, ...]]:
    return [(1, HEADS, queries, dim), *[(1, KV_HEADS, keys, dim)] * 2]


def positions(queries: int, keys: int) -> tuple[mx.array, mx.array]:
    return mx.arange(keys - queries, keys)[:, None], mx.arange(keys)


def density(variant: Variant) -> float:
    """The share of the scores that it sees."""
    return float(variant(mx)[1](0, 0, *positions(LENGTH, LENGTH)).sum()) / LENGTH**2


def _logits(variant: Variant, head: int, q: mx.array, k: mx.array) -> mx.array:
    score_mod, mask_mod = variant(mx)
    at = (0, head, *positions(len(q), len(k)))
    scores = q @ k.T * q.shape[-1] ** -0.5
    scores = score_mod(scores, *at) if score_mod else scores
    return mx.where(mask_mod(*at), scores, -mx.inf)


def _head(head: int, arrays: Sequence[mx.array]) -> list[mx.array]:
    return [x[0, head * x.shape[1] // HEADS].astype(mx.float32) for x in arrays]


def count_wrong(variant: Variant, result: mx.array, *qkv: mx.array) -> int:
    """Against float32. The result is rounded once, and each weight before it is summed."""
    wrong = 0
    for head in range(HEADS):
        got, q, k, v = _head(head, (result, *qkv))
        p = mx.softmax(_logits(variant, head, q, k), -1)
        slack = 2.0**-8 * mx.abs(p @ v) + 2.0**-6 * mx.sqrt(mx.square(p) @ mx.square(v))
        wrong += int((~(mx.abs(got - p @ v) <= slack)).sum())
    return wrong


def count_wrong_gradients(variant: Variant, found: Sequence[mx.array], *arrays: mx.array) -> int:
    """`arrays` are q, k, v, the cotangent and the result. Slack follows an element and its row.

    A flash backward pass takes each row's sum(cotangent * result) from the rounded result. Where
    one key has nearly all the weight, that rounding outweighs dQ, so the reference takes it too.
    """

    def loss(qkv: list[mx.array], head: int, cotangent: mx.array, result: mx.array) -> mx.array:
        logits = _logits(variant, head, *qkv[:2])
        exact = mx.softmax(logits, -1) @ qkv[2]
        rounding = mx.stop_gradient((cotangent * (result - exact)).sum(-1))
        return (cotangent * exact).sum() - (rounding * mx.logsumexp(logits, -1)).sum()

    by_head = []
    for head in range(HEADS):
        *qkv, cotangent, result = _head(head, arrays)
        by_head.append(mx.grad(loss)(qkv, head, cotangent, result))
        mx.eval(by_head[-1])
    wrong = 0
    for got, parts in zip(found, zip(*by_head, strict=True), strict=True):
        exact = mx.stack(list(parts)).reshape(got.shape[1], -1, *got.shape[2:]).sum(1)
        sizes = mx.sqrt(mx.square(exact).mean(-1, keepdims=True))
        slack = 2.0**-5 * (mx.abs(exact) + sizes + sizes.mean())
        wrong += int((~(mx.abs(got[0] - exact) <= slack)).sum())
    return wrong
