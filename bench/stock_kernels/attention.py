"""MLX's attention kernels. Arrays are contiguous (batch, heads, length, dim), as is the result.

The NAX kernels take the M5's fragment layout for granted.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import mlx.core as mx

from bench.stock_kernels.loading import IDS, POSITIONS, constant, headers, launch, listed
from mlx_steelkit import sim
from mlx_steelkit.attention.problem import Attention
from mlx_steelkit.dispatch.chips import Chip
from mlx_steelkit.dispatch.problem import ceil_div

_SIMDGROUP_IDS = "simdgroup_index_in_threadgroup, thread_index_in_simdgroup"
_GRID = "threadgroup_position_in_grid, threadgroups_per_grid"
# The number of keys, K's and V's strides, and the scale, as _vector_header declares them.
_CACHE = "sizes[1], steps[0], steps[1], steps[2], steps[3], factor[0]"
_VECTOR_THREADS = (1024, 1, 1)


class Choice(NamedTuple):
    """`tile` is (queries, keys, wm, wn). `parts` is how many threadgroups share a head's keys."""

    algorithm: Literal["steel", "nax", "nax_dsplit", "vector", "vector_2pass"]
    tile: tuple[int, ...] = ()
    parts: int = 1


def choose(chip: Chip, problem: Attention) -> Choice:
    """What MLX 0.32.2's host code picks, for a problem that it has a fused kernel for.

    It is only for chips up to a Max. The kernel for exactly 8 heads a group is left out.
    """
    if problem.queries > 8:
        if chip.why_no_nax is not None:
            return Choice("steel", (32, 32 if problem.dim < 128 else 16, 4, 1))
        wide = problem.dim == 256
        return Choice("nax_dsplit" if wide else "nax", (64, 32, 4, 1 + wide))

    keys, rows, large = problem.keys, problem.group * problem.queries, chip.size in ("pro", "max")
    if keys < (1024 if large else 4096) or not (large or problem.group > 1):
        return Choice("vector")
    parts = 64 if large or rows >= 4 else 32
    if large and rows > 4:
        parts <<= sum(keys > length for length in (1024, 8192, 32768, 65536))
    return Choice("vector_2pass", parts=parts)


def attention(
    run: sim.Run, problem: Attention, q: mx.array, k: mx.array, v: mx.array, choice: Choice
) -> mx.array:
    """Of the problem's options, this takes the scale, causality and the window."""
    if choice.algorithm == "vector":
        return _vector(run, problem, [q, k, v])
    if choice.algorithm == "vector_2pass":
        return _two_passes(run, problem, [q, k, v], choice.parts)
    return _tiled(run, problem, [q, k, v], choice)


def _tiled(run: sim.Run, p: Attention, inputs: list[mx.array], choice: Choice) -> mx.array:
    bq, bk, wm, wn = choice.tile
    nax = choice.algorithm != "steel"
    header = headers(
        f"steel/attn/kernels/steel_attention{'_nax' * nax}.h",
        align_Q=p.queries % bq == 0,
        align_K=p.keys % bk == 0,
        do_causal=p.causal,
        window_size=p.window,
    )
    shape = _result_shape(p)
    tiles = ceil_div(p.queries, bq)
    fields = [p.batch, p.heads, p.dim, p.queries, p.keys, p.group, p.scale]
    fields += [tiles, ceil_div(p.keys, bk), p.queries // bq, p.keys // bk]
    fields += [p.queries % bq, p.keys % bk, p.keys - p.queries]
    fields += [step for each in (*(x.shape for x in inputs), shape) for step in _strides(each)]
    header += constant("AttnParams params", fields)
    dims = [p.dim] if choice.algorithm == "nax_dsplit" else [p.dim, p.value_dim]
    name = "attention" + f"_{choice.algorithm}" * nax
    body = (
        f"{name}<T, {listed([bq, bk, *dims, wm, wn])}, T>"
        f"(a, b, c, out, &params, nullptr, nullptr, nullptr, nullptr, {IDS}, {POSITIONS});"
    )
    groups = (tiles, p.heads, p.batch)
    return launch(run, name, header, body, inputs, shape, inputs[0].dtype, groups, (32, wm, wn))


def _vector(run: sim.Run, p: Attention, inputs: list[mx.array]) -> mx.array:
    body = (
        f"sdpa_vector<T, {p.dim}, {p.value_dim}>(a, b, c, out, sizes[0], {_CACHE}, nullptr, "
        f"nullptr, sizes[2], sizes[2], sizes[2], nullptr, sizes[2], {_GRID}, {_SIMDGROUP_IDS});"
    )
    groups, dtype = (p.batch * p.heads, p.queries, 1), inputs[0].dtype
    header = _vector_header(p, 1)
    return launch(
        run, "vector", header, body, inputs, _result_shape(p), dtype, groups, _VECTOR_THREADS
    )


def _two_passes(run: sim.Run, p: Attention, inputs: list[mx.array], parts: int) -> mx.array:
    header, dtype = _vector_header(p, parts), inputs[0].dtype
    rows = (p.batch, p.heads, p.queries, parts)
    body = (
        f"sdpa_vector_2pass_1<T, {p.dim}, {p.value_dim}>(a, b, c, out, totals, peaks, {_CACHE}, "
        "nullptr, nullptr, sizes[2], sizes[2], sizes[2], nullptr, threads_per_threadgroup, "
        f"thread_position_in_threadgroup, {_GRID}, thread_index_in_simdgroup);"
    )
    first = sim.metal_kernel("stock_parts", list("abc"), ["out", "totals", "peaks"], body, header)
    partials = first.launch(
        run,
        inputs=inputs,
        template=[("T", dtype)],
        output_shapes=[(*rows, p.value_dim), rows, rows],
        output_dtypes=[dtype, mx.float32, mx.float32],
        grid=(32 * p.kv_heads, p.group * p.batch, p.queries * parts),
        threadgroup=(32, p.group, p.queries),
    )
    body = (
        f"sdpa_vector_2pass_2<T, {p.value_dim}>(a, b, c, out, blocks, {_GRID}, {_SIMDGROUP_IDS});"
    )
    groups = (p.batch * p.heads, p.queries, 1)
    return launch(
        run, "merge", header, body, partials, _result_shape(p), dtype, groups, _VECTOR_THREADS
    )


def _vector_header(p: Attention, parts: int) -> str:
    text = headers("sdpa_vector.h", do_causal=p.causal, window_size=p.window, blocks=parts)
    text += constant("int sizes[]", [p.group, p.keys, 0])
    text += constant("size_t steps[]", [p.keys * p.dim, p.dim, p.keys * p.value_dim, p.value_dim])
    return text + constant("float factor[]", [p.scale])


def _result_shape(p: Attention) -> tuple[int, ...]:
    return p.batch, p.heads, p.queries, p.value_dim


def _strides(shape: Sequence[int]) -> tuple[int, int, int]:
    _, heads, length, dim = shape
    return heads * length * dim, length * dim, dim
