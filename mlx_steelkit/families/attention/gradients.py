"""The parts of attention's backward pass that are MLX's own operations, in bounded memory.

With P the probabilities and delta = dO . O, less the log-sum-exp's cotangent:

    d logits = P (dO V^T - delta)      dV = P^T dO      d sink = -P_sink delta
"""

import math
from collections.abc import Sequence

import mlx.core as mx

from mlx_steelkit.core.quirks.pacing import after
from mlx_steelkit.families.attention import stock
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.attention.unfused import Unfused

# A chunk of queries has about this many scores, or else the fewest rows.
_CHUNK_SCORES = 2**23
_MIN_CHUNK_ROWS = 64


def row_stats(
    result: mx.array, lse_parts: mx.array, cotangent: mx.array, d_lse: mx.array
) -> mx.array:
    """As `RowStats` in kernels/attention_backward.h."""
    row_max, log_row_sum = mx.split(lse_parts, 2, 3)
    delta = (result.astype(mx.float32) * cotangent).sum(3, keepdims=True) - d_lse[..., None]
    log2_row_sum = mx.where(log_row_sum == -math.inf, math.inf, log_row_sum * math.log2(math.e))
    return mx.contiguous(mx.concatenate([row_max, log2_row_sum, delta, mx.zeros_like(delta)], 3))


def _probabilities(logits: mx.array, stats: mx.array) -> mx.array:
    return mx.exp(logits - stats[..., :1] - stats[..., 1:2] * math.log(2))


def of_sinks(sinks: mx.array, stats: mx.array) -> mx.array:
    return -(_probabilities(sinks[:, None, None], stats) * stats[..., 2:3]).sum((0, 2, 3))


def takes_chunks(problem: Attention) -> bool:
    """Whether `of_stock` does."""
    is_altered = problem.mask or problem.ranged or problem.window or problem.sinks
    return bool(is_altered or stock.stores_scores(problem, training=True))


def of_stock(whole: Unfused) -> list[mx.array]:
    """dQ, dK and dV without the kit's kernels. `whole` is as for `in_chunks`."""
    problem, factors = whole.problem, [whole.arrays[role] for role in "qkv"]
    if takes_chunks(problem):
        return list(in_chunks(whole, ["q", "k", "v"]).values())

    def forward(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        return stock.results(whole.having(q=q, k=k, v=v))[0]

    return mx.vjp(forward, factors, [whole.arrays["cotangent"]])[1]


def in_chunks(whole: Unfused, roles: Sequence[str]) -> dict[str, mx.array]:
    """The gradients of these arrays. `whole` also has "cotangent" and "row_stats".

    Each chunk of queries waits for the last, and reuses its memory.
    """
    batch, heads, queries, keys = whole.shape
    step = max(_MIN_CHUNK_ROWS, _CHUNK_SCORES // (batch * heads * keys))
    wide, by_query = whole.densified(mx.float32), whole.by_query
    totals = {role: mx.zeros_like(whole.arrays[role]) for role in roles}
    for first in range(0, queries, step):
        chunk = wide.rows(first, step)
        parts = _of_chunk(_after(list(totals.values()), chunk) if first else chunk, roles)
        for role, part in zip(roles, parts, strict=True):
            if role in by_query:
                totals[role][:, :, first : first + step] = part
            else:
                totals[role] = totals[role] + part
    return {role: total.astype(whole.arrays[role].dtype) for role, total in totals.items()}


def _after(earlier: Sequence[mx.array], chunk: Unfused) -> Unfused:
    """All of its arrays wait, since a score function's look-ups read no query."""
    waiting = after(earlier, list(chunk.arrays.values()))
    return chunk.having(**dict(zip(chunk.arrays, waiting, strict=True)))


def _of_chunk(chunk: Unfused, roles: Sequence[str]) -> list[mx.array]:
    """In float32. With the row stats held fixed, they are those of sum(P (dO V^T - delta))."""

    def total(*primals: mx.array) -> mx.array:
        pairs = zip(chunk.arrays, primals, strict=True)
        moved = chunk.having(**{r: x if r in roles else mx.stop_gradient(x) for r, x in pairs})
        stats, cotangent = moved.arrays["row_stats"], moved.arrays["cotangent"].astype(mx.float32)
        of_weights = moved.times(cotangent, "v", True) - stats[..., 2:3]
        return (_probabilities(moved.logits(), stats) * of_weights).sum()

    # mx.vjp walks the graph back to its primals. From any other array it would visit every chunk.
    primals = [x.astype(mx.float32) if role in roles else x for role, x in chunk.arrays.items()]
    found = dict(zip(chunk.arrays, mx.vjp(total, primals, [mx.array(1.0)])[1], strict=True))
    return [found[role] for role in roles]
