"""MLX's attention kernels. Arrays are contiguous (batch, heads, length, dim), as is the result.

The NAX kernels take the M5's fragment layout for granted.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.operands import ceil_div
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.runtime.family import Baseline
from mlx_steelkit.sim.stock_kernels import (
    GRID,
    IDS,
    POSITIONS,
    SIMD_IDS,
    Argument,
    Constant,
    Output,
    headers,
    launch,
    listed,
)

_VECTOR_THREADS = (1024, 1, 1)
# No array mask, none of its three strides, and no sinks.
_NO_MASK: list[Argument] = ["nullptr, nullptr", 0, 0, 0, "nullptr"]
# The kernel for 8 heads a group: how many of them a simdgroup takes, by head dim.
_HEADS_TOGETHER = {64: 8, 128: 4}


class Choice(NamedTuple):
    """`tile` is (queries, keys, wm, wn). `parts` is how many threadgroups share a head's keys."""

    algorithm: Literal["steel", "nax", "nax_dsplit", "vector", "vector_2pass", "vector_gqa"]
    tile: tuple[int, ...] = ()
    parts: int = 1

    def __str__(self) -> str:
        tile = " {}x{}/{}x{}".format(*self.tile) if self.tile else ""
        return self.algorithm + tile + f" in {self.parts}" * (self.parts > 1)


def choices(chip: Chip, problem: Attention) -> list[Choice]:
    """MLX's own choice, and then its other kernels that might do better. There may be none."""
    dims, rows = (problem.dim, problem.value_dim), problem.queries * problem.group
    if problem.queries > 8:
        known = dims[0] == dims[1] and problem.dim in (64, 72, 80, 96, 128, 256)
        takes_nax = chip.why_no_nax is None and problem.dim % 32 == 0
        steel = replace(chip, macos=(15, 0))
        return [choose(chip if takes_nax else steel, problem)] * known
    if rows > 32 or dims not in ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256)):
        return []
    own = choose(chip, problem)
    found = [own, Choice("vector"), Choice("vector_2pass", parts=max(32, own.parts))]
    if (problem.queries, rows) == (1, 8) and problem.dim in _HEADS_TOGETHER and not problem.window:
        found += [Choice("vector_gqa", parts=parts) for parts in (32, max(32, own.parts))]
    return list(dict.fromkeys(found))


def choose(chip: Chip, problem: Attention) -> Choice:
    """What MLX 0.32.2's host code picks, for a problem that it has a fused kernel for.

    It is only for chips up to a Max. `choices` adds the kernel for exactly 8 heads a group.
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
    if choice.algorithm in ("vector_2pass", "vector_gqa"):
        return _two_passes(run, problem, [q, k, v], choice)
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
    dims = [p.dim] if choice.algorithm == "nax_dsplit" else [p.dim, p.value_dim]
    name, dtype = "attention" + f"_{choice.algorithm}" * nax, inputs[0].dtype
    arguments: list[Argument] = [*inputs, Output(shape, dtype)]
    arguments += [Constant("AttnParams", "6if7i12q", fields), *["nullptr"] * 4, IDS, POSITIONS]
    function, groups = f"{name}<T, {listed([bq, bk, *dims, wm, wn])}, T>", (tiles, p.heads, p.batch)
    return launch(run, header, function, arguments, groups, (32, wm, wn), dtype)[0]


def _vector(run: sim.Run, p: Attention, inputs: list[mx.array]) -> mx.array:
    dtype, groups = inputs[0].dtype, (p.batch * p.heads, p.queries, 1)
    arguments: list[Argument] = [*inputs, Output(_result_shape(p), dtype), p.group, *_cache(p)]
    arguments += [*_NO_MASK, 0, GRID, SIMD_IDS]
    function = f"sdpa_vector<T, {p.dim}, {p.value_dim}>"
    return launch(run, _vector_header(p, 1), function, arguments, groups, _VECTOR_THREADS, dtype)[0]


def _two_passes(run: sim.Run, p: Attention, inputs: list[mx.array], choice: Choice) -> mx.array:
    header, dtype = _vector_header(p, choice.parts), inputs[0].dtype
    rows = (p.batch, p.heads, p.queries, choice.parts)
    arguments: list[Argument] = [*inputs, Output((*rows, p.value_dim), dtype)]
    arguments += [Output(rows, mx.float32), Output(rows, mx.float32), *_cache(p)]
    if choice.algorithm == "vector_gqa":
        function = f"sdpa_vector_2pass_1_gqa<T, {p.dim}, {p.dim}, 8, {_HEADS_TOGETHER[p.dim]}>"
        arguments += [GRID, "thread_position_in_threadgroup"]
    else:
        function = f"sdpa_vector_2pass_1<T, {p.dim}, {p.value_dim}>"
        arguments += [*_NO_MASK, "threads_per_threadgroup, thread_position_in_threadgroup", GRID]
    arguments.append("thread_index_in_simdgroup")
    groups, threads = (p.kv_heads, p.batch, choice.parts), (32, p.group, p.queries)
    partials = launch(run, header, function, arguments, groups, threads, dtype)

    arguments = [*partials, Output(_result_shape(p), dtype), choice.parts, GRID, SIMD_IDS]
    function, groups = f"sdpa_vector_2pass_2<T, {p.value_dim}>", (p.batch * p.heads, p.queries, 1)
    return launch(run, header, function, arguments, groups, _VECTOR_THREADS, dtype)[0]


def _vector_header(p: Attention, parts: int) -> str:
    return headers("sdpa_vector.h", do_causal=p.causal, window_size=p.window, blocks=parts)


def _cache(p: Attention) -> list[Argument]:
    """The number of keys, K's and V's strides, and the scale."""
    steps = (p.keys * p.dim, p.dim, p.keys * p.value_dim, p.value_dim)
    return [p.keys, *(Constant("size_t", "Q", [step], True) for step in steps), float(p.scale)]


def _result_shape(p: Attention) -> tuple[int, ...]:
    return p.batch, p.heads, p.queries, p.value_dim


def _strides(shape: Sequence[int]) -> tuple[int, int, int]:
    _, heads, length, dim = shape
    return heads * length * dim, length * dim, dim


def baselines(problem: Attention, chip: Chip) -> list[Baseline]:
    """MLX has no kernel for a quantized cache, so the baseline there is a dense cache's."""
    note = (
        f"MLX has no kernel for a quantized cache, so it reads {problem.dtype}."
        * problem.is_quantized
    )
    problem = replace(problem, key_format=None, value_format=None)
    if problem.softcap or problem.goal != "result" or set(problem.roles) != set("qkv"):
        return []

    def solve(choice: Choice, run: sim.Run, arrays: Mapping[str, mx.array]) -> list[mx.array]:
        return [attention(run, problem, arrays["q"], arrays["k"], arrays["v"], choice)]

    return [
        Baseline(str(x), problem, functools.partial(solve, x), note) for x in choices(chip, problem)
    ]
