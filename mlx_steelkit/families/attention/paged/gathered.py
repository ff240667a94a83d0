"""Paged attention in MLX's own operations, which gather the pages into a padded batch.

Only the device knows how many queries a sequence has. So the queries are cut into row blocks of the
mean number, of which there are fewer than two for each sequence, and each block is one batch.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from mlx_steelkit.families.attention.problem import TABLES, Attention
from mlx_steelkit.families.attention.unfused import Arrays, Unfused


def padded(problem: Attention) -> Attention:
    """The problem of the row blocks."""
    assert problem.paging is not None
    rows, tokens = max(problem.queries, 1), problem.paging.tokens
    blocks = min(tokens, (tokens + problem.batch * (rows - 1)) // rows)
    return replace(
        problem, batch=blocks, causal=False, window=0, mask="bool", ranged=True, paging=None
    )


def results(
    problem: Attention, arrays: Arrays, attend: Callable[[Unfused], list[mx.array]]
) -> list[mx.array]:
    """The result and perhaps the lse's two parts, by token. `attend` gives the row blocks'."""
    assert problem.paging is not None
    size, pages, tokens, has_starts = problem.paging
    unowned = _without_keys(problem, arrays)
    if not (problem.batch and tokens):
        return unowned
    starts = mx.arange(tokens + 1)
    if has_starts:
        starts = mx.cummax(mx.clip(arrays["query_starts"], 0, tokens))
    counts, tables = starts[1:] - starts[:-1], arrays["block_tables"]
    ends = mx.clip(arrays["lengths"], 0, problem.keys)
    begins = mx.maximum(ends - counts - problem.reach[0], 0)

    tops = mx.arange(0, problem.keys, size)
    is_used = (tops + size > begins[:, None]) & (tops < ends[:, None])
    is_broken = (is_used & ((tables < 0) | (tables >= pages))).any(1)
    is_broken |= arrays["lengths"] > problem.keys

    token = mx.arange(tokens)
    owner = _owners(token, starts[1:])
    found = unowned
    if pages and problem.keys:
        posed, rows = padded(problem), problem.queries
        blocks = (counts + rows - 1) // rows
        first_block = mx.cumsum(blocks, inclusive=False)
        of = _owners(mx.arange(posed.batch), first_block + blocks)
        top = starts[of] + (mx.arange(posed.batch) - first_block[of]) * rows
        queries = top[:, None] + mx.arange(rows)
        behind = (queries + (ends - starts[1:])[of, None])[..., None] - mx.arange(problem.keys)

        chosen = mx.clip(tables, 0, pages - 1)[of]
        given = {
            role: x if role == "sinks" else x[chosen].flatten(1, 2).swapaxes(1, 2)
            for role, x in arrays.items()
            if role not in ("q", *TABLES)
        }
        given["q"] = arrays["q"][mx.minimum(queries, tokens - 1)].swapaxes(1, 2)
        given["mask"] = ((behind >= 0) & (behind <= problem.reach[0]))[:, None]
        given["key_ranges"] = mx.stack([begins, ends], 1)[of]

        row = mx.clip(first_block[owner] * rows + token - starts[owner], 0, queries.size - 1)
        found = [x.swapaxes(1, 2).flatten(0, 1)[row] for x in attend(Unfused(posed, given))]
    is_owned = ((token >= starts[0]) & (token < starts[-1]))[:, None, None]
    return [
        mx.where(is_owned, mx.where(is_broken[owner, None, None], math.nan, x), other)
        for x, other in zip(found, unowned, strict=False)
    ]


def _owners(places: mx.array, ends: mx.array) -> mx.array:
    """The sequence that each place lies in, or else the last."""
    return (places[:, None] >= ends[:-1]).sum(1)


def _without_keys(problem: Attention, arrays: Arrays) -> list[mx.array]:
    """The results of queries that see no key."""
    q = arrays["q"]
    found = [mx.zeros((*q.shape[:2], problem.value_dim), q.dtype)]
    if problem.has_lse:
        sinks = arrays.get("sinks", mx.array(-math.inf)).astype(mx.float32)
        found.append(
            mx.broadcast_to(mx.stack([sinks, mx.zeros_like(sinks)], -1), (*q.shape[:2], 2))
        )
    return found
