"""MLX's dense GEMM and matrix-vector kernels.

Each function computes `a @ b` for 2-d operands, launches under `run`, and takes a `layout` such
as "nt": for `a` then `b`, whether it is stored as it is ("n") or transposed ("t"). Operands that
are stored otherwise are copied first. A tile is (bm, bn, bk, wm, wn).
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.operands import ceil_div
from mlx_steelkit.sim.stock_kernels import (
    GRID,
    IDS,
    NAX,
    NAX_IDS,
    POSITIONS,
    SIMD_IDS,
    Argument,
    Constant,
    Output,
    headers,
    ints,
    launch,
    listed,
    longs,
    stored,
    transposes,
)

# The wheel's tiles for 16-bit weights, without neural accelerators and with them.
_TILES = ((64, 64, 16, 2, 2), (64, 64, 16, 1, 2), (64, 32, 32, 2, 2))
_SHORT_TILES = ((32, 64, 16, 1, 2), (32, 32, 16, 2, 2))
_NAX_TILES = ((64, 128, 256, 2, 4), (128, 128, 512, 4, 4), (64, 64, 256, 2, 2))


class GemvTile(NamedTuple):
    """Rows and columns: of simdgroups in a threadgroup, lanes in those, and elements in a lane."""

    bm: int
    bn: int
    sm: int
    sn: int
    tm: int
    tn: int

    def outputs(self, transposed: bool) -> int:
        """Of one threadgroup."""
        return self.bn * self.sn * self.tn if transposed else self.bm * self.sm * self.tm


class Choice(NamedTuple):
    """`algorithm` names a function below. `parts` is the number of split-K partitions."""

    algorithm: Literal[
        "gemm", "split_k", "gemv", "gemv_wide", "nax_gemm", "nax_split_k", "nax_thin"
    ]
    tile: tuple[int, ...] = ()
    parts: int = 1

    def __str__(self) -> str:
        tile = " {}x{}x{}/{}x{}".format(*self.tile) if len(self.tile) == 5 else ""
        return self.algorithm + tile + f" in {self.parts}" * (self.parts > 1)


def choices(chip: Chip, m: int, n: int, k: int, dtype: mx.Dtype, layout: str) -> list[Choice]:
    """MLX's own choice, and then its other kernels that might do better."""
    found = [choose(chip, m, n, k, dtype, layout)]
    if min(m, n) == 1:
        return found
    if chip.why_no_nax is None and (dtype.size == 2 or chip.tf32):
        thin = m <= 32 and layout == "nt" and k % 256 == 0
        found += [Choice("nax_gemm", tile) for tile in _NAX_TILES[2 * (m <= 64) :]]
        found += [Choice("nax_thin", parts=4)] * thin
    elif m <= 32:
        found += [Choice("gemm", tile) for tile in _SHORT_TILES]
        found += [Choice("split_k", (16, 32, 16, 2, 2), 4)] * (k >= 512)
    else:
        found += [Choice("gemm", tile) for tile in _TILES]
    return list(dict.fromkeys(found))


def choose(chip: Chip, m: int, n: int, k: int, dtype: mx.Dtype, layout: str) -> Choice:
    """What MLX 0.32.2's host code picks for one aligned product."""
    half, nt = dtype.size == 2, layout == "nt"
    if chip.generation >= 15 and half and nt and 2 <= m <= 15 and n > 1 and k % 4 == 0:
        return Choice("gemv_wide")
    if min(m, n) == 1:
        transposed = layout[0] == "t" if n == 1 else layout[1] == "n"
        return Choice("gemv", gemv_tile(m * n, k, transposed))

    small_chip = chip.size in ("phone", "base")
    if chip.why_no_nax is None and (half or chip.tf32):
        return _choose_nax(m, n, k, small_chip)
    if k >= max(m, n, 128) and ceil_div(m, 16) * ceil_div(n, 16) <= (1024 if small_chip else 2048):
        steps_per_tile = k // 16 // (ceil_div(m, 32) * ceil_div(n, 32))
        parts = next((p for p in (2, 4, 8, 16) if p >= steps_per_tile), 32)
        return Choice("split_k", (16 if m < 40 else 32, 16 if n < 40 else 32, 16, 2, 2), parts)
    return Choice("gemm", regular_tile(chip, m, n, k, half, nt))


def regular_tile(chip: Chip, m: int, n: int, k: int, half: bool, nt: bool) -> tuple[int, ...]:
    """Without neural accelerators. The gather and segmented kernels take it too."""
    small_chip = chip.size in ("phone", "base")
    square, two_simdgroups = (64, 64, 16, 2, 2), (64, 64, 16, 1, 2)
    tall, wide = (64, 32, 32, 2, 2), (32, 64, 16, 1, 2)
    if small_chip or (chip.size == "ultra" and half and m * n < 2**20):
        return tall if nt else two_simdgroups if half else square
    if chip.size == "ultra" and half:
        return two_simdgroups if k < 2 * max(m, n) else tall if nt else wide
    if chip.size == "ultra" and m * n < 2**20:
        return wide if nt else tall
    return square


def _choose_nax(m: int, n: int, k: int, small_chip: bool) -> Choice:
    longer, widest = max(m, n), (128, 128, 512, 4, 4)
    if k >= 3 * longer or (longer <= 1024 and k > 2 * longer):
        depth = k // 2 if k <= 1024 else 1024 if k <= 2048 else 2048 if k <= 4096 else 4096
        tile = (64, 64, 256, 2, 2) if m + n < 1024 or k <= 4096 else widest
        return Choice("nax_split_k", tile, ceil_div(k, depth))
    bk = 64 if k >= 8192 and k > m + n else 256
    return Choice("nax_gemm", widest if small_chip else (64, 128, bk, 2, 4))


def matmul(run: sim.Run, a: mx.array, b: mx.array, choice: Choice, layout: str = "nn") -> mx.array:
    match choice.algorithm:
        case "gemm" | "nax_gemm":
            return gemm(run, a, b, choice.tile, layout, nax=choice.algorithm == "nax_gemm")
        case "nax_split_k":
            return nax_split_k(run, a, b, choice.tile, choice.parts, layout)
        case "split_k":
            return split_k(run, a, b, choice.tile, choice.parts, layout)
        case "nax_thin":
            return nax_thin(run, a, b, choice.parts)
        case "gemv":
            return gemv(run, a, b, GemvTile(*choice.tile), layout)
    return gemv_wide(run, a, b)


def gemm(
    run: sim.Run,
    a: mx.array,
    b: mx.array,
    tile: Sequence[int],
    layout: str = "nn",
    nax: bool = False,
) -> mx.array:
    """The fused GEMM. With `nax`, it takes the M5's fragment layout for granted."""
    (m, k), n, (bm, bn, bk, wm, wn) = a.shape, b.shape[1], tile
    a, b = stored(a, b, layout)
    tiles = ceil_div(n, bn), ceil_div(m, bm)
    aligned = {"align_M": m % bm == 0, "align_N": n % bn == 0, "align_K": k % bk == 0}
    if nax:
        header = headers(NAX, "steel/gemm/kernels/steel_gemm_fused_nax.h", **aligned)
    else:
        header = headers("steel/gemm/gemm.h", "steel/gemm/kernels/steel_gemm_fused.h", **aligned)
    params = gemm_params((m, n, k), (a.shape[1], b.shape[1], n), tiles, k // bk)
    # The kernel reads its addmm parameters even when there is no addend.
    addmm = Constant("GEMMAddMMParams", "2iq2f", [0] * 5)
    arguments: list[Argument] = [a, b, "nullptr", Output((m, n), a.dtype), params, addmm]
    arguments += ["nullptr, nullptr", NAX_IDS if nax else f"{IDS}, {POSITIONS}"]
    function = f"gemm<T, {listed(tile)}, {transposes(layout)}>"
    return launch(run, header, function, arguments, (*tiles, 1), (32, wn, wm), a.dtype)[0]


def gemm_params(
    sizes: Sequence[int],
    row_strides: Sequence[int],
    tiles: Sequence[int],
    steps: int,
    batch_strides: Sequence[int] = (0, 0, 0),
) -> Constant:
    fields = [*sizes, *row_strides, *tiles, *batch_strides, 0, steps, 0]
    return Constant("GEMMParams", "8i3q3i", fields)


def split_k(
    run: sim.Run, a: mx.array, b: mx.array, tile: Sequence[int], partitions: int, layout: str = "nn"
) -> mx.array:
    """Split-K into float32 partials, then the kernel that adds them: two launches."""
    (m, k), n, (bm, bn, bk, wm, wn) = a.shape, b.shape[1], tile
    a, b = stored(a, b, layout)
    groups, steps = (ceil_div(n, bn), ceil_div(m, bm), partitions), k // bk // partitions
    fields = [m, n, k, a.shape[1], b.shape[1], n, *groups, m * n, steps * bk, 0, steps]
    header = headers("steel/gemm/gemm.h", "steel/gemm/kernels/steel_gemm_splitk.h")
    aligned = listed([m % bm == 0 and n % bn == 0, k % bk == 0])
    function = f"gemm_splitk<T, float, {listed(tile)}, {transposes(layout)}, {aligned}>"
    arguments = [a, b, *_split_arguments(fields, (partitions, m, n)), IDS, POSITIONS]
    (partials,) = launch(run, header, function, arguments, groups, (32, wn, wm), a.dtype)
    return accumulate(run, partials, a.dtype)


def nax_split_k(
    run: sim.Run, a: mx.array, b: mx.array, tile: Sequence[int], partitions: int, layout: str = "nn"
) -> mx.array:
    """Split-K on neural accelerators, in partitions of equal length."""
    (m, k), n, (bm, bn, bk, wm, wn) = a.shape, b.shape[1], tile
    a, b = stored(a, b, layout)
    tiles, depth = (ceil_div(n, bn), ceil_div(m, bm), partitions), ceil_div(k, partitions)
    fields = [m, n, k, a.shape[1], b.shape[1], n, *tiles, m * n, depth, 0, depth // bk]
    aligned = {"align_M": m % bm == 0, "align_N": n % bn == 0}
    header = headers(NAX, "steel/gemm/kernels/steel_gemm_splitk_nax.h", **aligned)
    function = f"gemm_splitk_nax<T, {listed(tile)}, {transposes(layout)}>"
    arguments = [a, b, *_split_arguments(fields, (partitions, m, n)), NAX_IDS]
    groups = (math.prod(tiles), 1, 1)
    (partials,) = launch(run, header, function, arguments, groups, (32, wn, wm), a.dtype)
    return accumulate(run, partials, a.dtype)


def _split_arguments(fields: Sequence[int], shape: Sequence[int]) -> list[Argument]:
    return [Output(shape, mx.float32), Constant("GEMMSpiltKParams", "13i", fields)]


def nax_thin(run: sim.Run, a: mx.array, b: mx.array, k_groups: int) -> mx.array:
    """The kernel for few rows, in layout nt, whose B and edges go through inline tensors.

    Each of `k_groups` simdgroups takes a part of K for one 16 x 32 block of the result.
    """
    (m, k), n = a.shape, b.shape[1]
    tiles = ceil_div(n, 32), ceil_div(m, 16)
    header = headers(NAX, "steel/gemm/kernels/steel_gemm_thin_nax.h")
    params = gemm_params((m, n, k), (k, k, n), tiles, ceil_div(k, 64 * k_groups))
    arguments: list[Argument] = [*stored(a, b, "nt"), "nullptr", Output((m, n), a.dtype)]
    arguments += [params, "nullptr", NAX_IDS]
    function, groups = f"gemm_thin_nax<T, 1, 2, 1, 1, {k_groups}, true>", (math.prod(tiles), 1, 1)
    return launch(run, header, function, arguments, groups, (32, k_groups, 1), a.dtype)[0]


def accumulate(run: sim.Run, partials: mx.array, dtype: mx.Dtype) -> mx.array:
    """A thread for each result."""
    parts, m, n = partials.shape
    header = headers("steel/gemm/gemm.h", "steel/gemm/kernels/steel_gemm_splitk.h")
    arguments: list[Argument] = [partials, Output((m, n), dtype), parts, m * n, n]
    arguments.append("uint2(thread_position_in_grid.x, thread_position_in_grid.y)")
    across, function = math.gcd(n, 256), "gemm_splitk_accum<float, T>"
    return launch(run, header, function, arguments, (n // across, m, 1), (across, 1, 1), dtype)[0]


def gemv_tile(outputs: int, k: int, transposed: bool) -> GemvTile:
    """MLX's choice. The matrix is `transposed` if its rows run along the outputs."""
    per_lane = 4 if outputs >= 4 else 1
    if transposed:
        lanes = (4, 8) if k >= 8192 and outputs >= 2048 else (8, 4)
        simdgroups = 16 if outputs >= 2048 else 4 if outputs >= 512 else 2
        return GemvTile(1, simdgroups, *lanes, 4, per_lane)
    if k <= 64:
        return GemvTile(1, 1, 8, 4, per_lane, 4)
    if k >= 16 * outputs:
        return GemvTile(1, 8, 1, 32, per_lane, 4)
    return GemvTile(8 if outputs >= 4096 else 4, 1, 1, 32, per_lane, 4)


def gemv(
    run: sim.Run, a: mx.array, b: mx.array, tile: GemvTile | None = None, layout: str = "nn"
) -> mx.array:
    """The matrix-vector kernels, for one row of `a` or one column of `b`.

    A checked run reports races in them at a ragged edge, where two threads store the same sum,
    and where simdgroups share a sum behind a barrier that orders no memory.
    """
    (m, k), n = a.shape, b.shape[1]
    if min(m, n) != 1:
        raise ValueError(f"gemv needs one row or one column, not {m} x {n}")
    a, b = stored(a, b, layout)
    matrix, vector, transposed = (a, b, layout[0] == "t") if n == 1 else (b, a, layout[1] == "n")
    tile = tile or gemv_tile(m * n, k, transposed)
    function = f"{'gemv_t' if transposed else 'gemv'}<T, {listed(tile)}, false, false>"
    arguments: list[Argument] = [matrix, vector, "nullptr", Output((m, n), a.dtype), k, m * n]
    arguments += [matrix.shape[1], 1.0, 1.0, 1, ints(1), *[longs(0)] * 3, 1, POSITIONS, SIMD_IDS]
    groups, threads = (ceil_div(m * n, tile.outputs(transposed)), 1, 1), (32, tile.bn, tile.bm)
    return launch(run, headers("gemv.h"), function, arguments, groups, threads, a.dtype)[0]


def gemv_wide(run: sim.Run, a: mx.array, b: mx.array) -> mx.array:
    """The kernel for 2 to 15 16-bit rows, in layout nt. It takes up to five of them in a pass."""
    (m, k), n = a.shape, b.shape[1]
    if not 2 <= m <= 15 or k % 4:
        raise ValueError(f"gemv_wide needs 2 to 15 rows and K a multiple of 4, not {m} and {k}")
    a, b = stored(a, b, "nt")
    passes = ceil_div(m, 5)
    lanes = 32 if passes == 1 or n <= 64 else 16
    arguments: list[Argument] = [b, a, "nullptr", Output((m, n), a.dtype), k, n, m, k, k, 1.0, 0.0]
    arguments += [1, ints(1), *[longs(0)] * 3, 0, 0, GRID, SIMD_IDS]
    function = f"gemv_wide<T, {ceil_div(m, passes)}, {lanes}>"
    groups, threads = (passes if n < 65536 else 1, ceil_div(n, 4), 1), (32, lanes // 8, 1)
    return launch(run, headers("gemv.h"), function, arguments, groups, threads, a.dtype)[0]
