"""Ragged batches for tests, and their float64 reference, which takes each sequence alone."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

import mlx_steelkit as sk
from tests.support.attention_cases import cache
from tests.support.attention_reference import Reference
from tests.support.harness import normal


def each_part(function, x):
    """Of an array, or of a Quantized's."""
    if isinstance(x, sk.Quantized):
        return sk.Quantized(*(part if part is None else function(part) for part in x[:3]), *x[3:])
    return function(x)


def rubbish(x):
    return mx.array(
        mx.nan if mx.issubdtype(x.dtype, mx.floating) else mx.iinfo(x.dtype).max, x.dtype
    )


def only_within(x, ranges):
    """K or V, with NaN outside each batch's range."""

    def spoiled(part):
        keys = mx.arange(part.shape[2])
        is_kept = (keys >= ranges[:, :1]) & (keys < ranges[:, 1:])
        return mx.where(is_kept[:, None, :, None], part, rubbish(part))

    return each_part(spoiled, x)


class Served(NamedTuple):
    given: dict  # the arguments of `paged_attention`
    alone: list  # for each sequence, its rows of q, and its k and v as one batch

    def check(self, result, plans, skipped=()):
        out, lse = (result, None) if isinstance(result, mx.array) else result
        options = {name: self.given.get(name) for name in ("scale", "softcap", "sinks")}
        options |= {"mask": "causal", "window_size": self.given.get("window_size") or -1}
        assert out.shape[:2] == self.given["q"].shape[:2]
        for i, (rows, k, v) in enumerate(self.alone):
            if i in skipped or rows.start == rows.stop:
                continue
            q, own = (x[rows].swapaxes(0, 1)[None] for x in (self.given["q"], out))
            if k is None:
                assert not own.any()
                assert lse is None or "sinks" in self.given or mx.isneginf(lse[rows]).all()
            else:
                reference = Reference(q, k, v, plans=plans, **options)
                reference.check(own if lse is None else (own, lse[rows].T[None]))


def served(problem, size, sequences, shared=0, seed=0, spare=2):
    """`sequences` are (queries, keys) pairs, whose first `shared` pages are the same ones.

    Pages are shuffled. Unused slots hold NaN, and unused table entries are out of range.
    """
    p, dtype, random = problem, getattr(mx, problem.dtype), np.random.default_rng(seed)
    counts = [-(-keys // size) for _, keys in sequences]
    order = iter(random.permutation(sum(counts) + shared + 1))
    common = [next(order) for _ in range(shared)]
    tables = random.choice([-1, -(2**31), 2**31 - 1], (len(sequences), max(counts) + spare))
    is_used = np.zeros((sum(counts) + shared + 1, size), bool)
    slots = []
    for table, count, (queries, keys) in zip(tables, counts, sequences, strict=True):
        pages = np.array([*common, *(next(order) for _ in range(count))][:count], int)
        begin = max(0, keys - queries - p.window + 1) if p.window else 0
        table[begin // size : count] = pages[begin // size :]
        slots.append(pages[np.arange(keys) // size] * size + np.arange(keys) % size)
        is_used.flat[slots[-1][begin:]] = True

    pools = [
        cache((len(is_used), size, p.kv_heads, dim), dtype, format, seed + i)
        for i, (dim, format) in enumerate([(p.dim, p.key_format), (p.value_dim, p.value_format)])
    ]
    kept = mx.array(is_used)[:, :, None, None]
    k, v = (each_part(lambda x: mx.where(kept, x, rubbish(x)), pool) for pool in pools)
    starts = np.cumsum([0, *(queries for queries, _ in sequences)]).tolist()
    given = {
        "q": normal((starts[-1], p.heads, p.dim), dtype, seed + 2),
        "k_pages": k,
        "v_pages": v,
        "block_tables": mx.array(tables.astype(np.int32)),
        "lengths": mx.array([keys for _, keys in sequences]),
        "scale": p.scale,
        "window_size": p.window or None,
        "softcap": p.softcap or None,
        "return_lse": p.has_lse,
    }
    if any(queries != 1 for queries, _ in sequences):
        given["query_starts"] = mx.array(starts)
    if p.sinks:
        given["sinks"] = 3 + 2 * normal((p.heads,), dtype, seed + 3)

    def alone(pool, own):
        return each_part(lambda x: x.flatten(0, 1)[mx.array(own)].swapaxes(0, 1)[None], pool)

    return Served(
        given,
        [
            (slice(*starts[i : i + 2]), *(alone(x, own) if len(own) else None for x in pools))
            for i, own in enumerate(slots)
        ],
    )
