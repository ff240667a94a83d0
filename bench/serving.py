"""Ragged batches and paged caches, with 32 query heads over 8 and a head dim of 128.

    python -m bench.serving [--generator] [--only TEXT] [--json FILE]

The batch has 32 sequences of 256 to 16,384 keys, spread evenly in the logarithm. A paged row's
rival is the kit's own kernel on the same keys in one array. --generator times mlx-lm's
BatchGenerator on those lengths instead, patched beside unpatched, as bench.models does.
"""

import sys
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_steelkit as sk
from bench import models
from bench.support import race
from bench.support.attention_variants import HEADS, KV_HEADS, causal, count_wrong, normal
from mlx_steelkit.integrations.cost_rule import eagerly

DIM, PAGE = 128, 16
SCALE = DIM**-0.5
LENGTHS = np.random.default_rng(0).permutation(np.geomspace(256, 16384, 32).round()).astype(int)
QUERIES, KEYS = 2048, 8192  # of the prompt


def _padded(lengths: list[int], queries: int) -> tuple[mx.array, ...]:
    """Q, K and V, padded on the left as mlx-lm pads them, and the key ranges."""
    batch, most = len(lengths), max(lengths)
    k, v = (normal(batch, KV_HEADS, most, DIM) for _ in "kv")
    ranges = mx.array([[most - length, most] for length in lengths])
    return normal(batch, HEADS, queries, DIM), k, v, ranges


def _with_mask() -> tuple[mx.array, ...]:
    q, k, v, ranges = _padded(LENGTHS.tolist(), 1)
    return q, k, v, ranges, (mx.arange(k.shape[2]) >= ranges[:, :1])[:, None, None]


def _with_pages(lengths: list[int], queries: int) -> tuple[mx.array, ...]:
    """The padded arrays, and then `paged_attention`'s, which hold the same in shuffled pages."""
    q, k, v, ranges = _padded(lengths, queries)
    counts = [-(-length // PAGE) for length in lengths]
    order = np.random.default_rng(0).permutation(sum(counts))
    tables = np.zeros((len(lengths), max(counts)), np.int32)
    for table, pages in zip(tables, np.split(order, np.cumsum(counts)[:-1]), strict=True):
        table[: len(pages)] = pages

    def pool(x: mx.array) -> mx.array:
        own = (x[i, :, -length:].swapaxes(0, 1) for i, length in enumerate(lengths))
        rows = mx.concatenate([mx.pad(y, [(0, -len(y) % PAGE), (0, 0), (0, 0)]) for y in own])
        return mx.unflatten(rows, 0, (-1, PAGE))[mx.array(order.argsort())]

    tokens, starts = q.swapaxes(1, 2).flatten(0, 1), queries * mx.arange(len(lengths) + 1)
    return q, k, v, ranges, tokens, pool(k), pool(v), mx.array(tables), mx.array(lengths), starts


def _ranged(q: mx.array, k: mx.array, v: mx.array, ranges: mx.array, *_: mx.array) -> mx.array:
    return sk.scaled_dot_product_attention(q, k, v, scale=SCALE, key_ranges=ranges)


def _masked(q: mx.array, k: mx.array, v: mx.array, _: mx.array, mask: mx.array) -> mx.array:
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=SCALE, mask=mask)


def _folded(q: mx.array, k: mx.array, v: mx.array, *rest: mx.array) -> mx.array:
    """A group's heads as queries, so that MLX reads K and V once for them."""
    return _masked(q.reshape(len(q), KV_HEADS, -1, DIM), k, v, *rest).reshape(q.shape)


def _causal(q: mx.array, k: mx.array, v: mx.array, *_: mx.array) -> mx.array:
    return sk.scaled_dot_product_attention(q, k, v, scale=SCALE, mask="causal")


def _paged(*arrays: mx.array) -> mx.array:
    q, k, v, tables, lengths, starts = arrays[4:]
    given = starts if len(q) > len(lengths) else None
    return sk.paged_attention(q, k, v, tables, lengths, scale=SCALE, query_starts=given)


def _count_wrong(_: sk.Plan, result: mx.array, *arrays: mx.array) -> int:
    """On each sequence alone. Every fifth is enough to reach short and long ones."""
    q, k, v, ranges = arrays[:4]
    if result.ndim == 3:
        result = mx.unflatten(result, 0, (len(q), -1)).swapaxes(1, 2)
    return sum(
        count_wrong(causal, result[i, None], q[i, None], k[i, None, :, at:], v[i, None, :, at:])
        for i, at in list(enumerate(np.array(ranges[:, 0]).tolist()))[::5]
    )


def _caches(model: Any) -> list[list[Any]]:
    return [models.filled(model, length - 1) for length in LENGTHS.tolist()]


def generating(model: Any) -> models.Job:
    """Greedy steps of the whole batch, from caches of random keys and values."""
    from mlx_lm.generate import BatchGenerator

    count = len(LENGTHS)
    generator = BatchGenerator(model, max_tokens=2**20, prefill_batch_size=count)
    generator.insert([[i] for i in range(count)], caches=_caches(model))

    def run() -> mx.array:
        steps = [generator.next_generated() for _ in range(models.TOKENS)]
        assert all(len(step) == count for step in steps)
        mx.synchronize(generator.stream)
        return mx.array([each.token for each in steps[-1]])

    def once() -> mx.array:
        cache = [layer[0].merge(layer) for layer in zip(*_caches(model), strict=True)]
        return model(mx.arange(count)[:, None], cache=cache)

    with eagerly():  # or first use would wait for these sizes to recur, and fall in a timing
        run()
    return models.Job(run, once)


def _live() -> float:
    return float(LENGTHS.mean() / LENGTHS.max())


CASES = (
    race.Case(
        *("ragged decode", 3, _with_mask, _ranged),
        {"masked": _masked, "masked, with heads as queries": _folded},
        _count_wrong,
        work=_live,
    ),
    race.Case(
        *("paged decode", 0.9, lambda: _with_pages(LENGTHS.tolist(), 1), _paged),
        *({"the kit's, with key_ranges": _ranged}, _count_wrong),
        work=_live,
        is_own_rival=True,
    ),
    race.Case(
        *("paged prefill", 0.85, lambda: _with_pages([KEYS], QUERIES), _paged),
        *({"the kit's, contiguous": _causal}, _count_wrong),
        is_own_rival=True,
    ),
)
MODEL_CASES = (models.Case("Llama-3-8B", None, "BatchGenerator, ragged", generating, 1.5),)

if __name__ == "__main__":
    if "--generator" in sys.argv:
        sys.argv.remove("--generator")
        sys.exit(race.main(__doc__, MODEL_CASES, models))
    sys.exit(race.main(__doc__, CASES))
