"""MLX's masked, gather and segmented kernels. Operands are row-major, and `a` is (M, K).

A tile is (bm, bn, bk, wm, wn). With `nax`, a kernel takes the M5's fragment layout for granted.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from bench.stock_kernels.loading import (
    IDS,
    NAX,
    NAX_IDS,
    POSITIONS,
    constant,
    headers,
    launch,
    listed,
)
from mlx_steelkit import sim
from mlx_steelkit.dispatch.problem import ceil_div

_GROUP_IDS = f"{IDS}, threadgroup_position_in_grid"
# MLX puts a smaller input in the constant address space, and these kernels take device pointers.
_MIN_DEVICE_SIZE = 8


def masked_tile(block: int) -> tuple[int, ...]:
    return block, block, 16, 2, 2


def sorted_tile(rows_per_expert: int, nax: bool) -> tuple[int, ...]:
    if not nax:
        return 16, 64, 16, 1, 2
    bm = 64 if rows_per_expert > 48 else 32 if rows_per_expert > 24 else 16
    return bm, 128, 128, 1 + (bm == 64), 4


def masked(
    run: sim.Run,
    a: mx.array,
    b: mx.array,
    block: int,
    mask_lhs: mx.array,
    mask_rhs: mx.array | None = None,
    mask_out: mx.array | None = None,
) -> mx.array:
    """Masks are boolean. As in MLX, a missing right one is all true."""
    (m, k), n, tile = a.shape, b.shape[1], masked_tile(block)
    if mask_rhs is None:
        mask_rhs = mx.ones((ceil_div(k, block), ceil_div(n, block)), mx.bool_)
    masks = [mask for mask in (mask_out, mask_lhs, mask_rhs) if mask is not None]
    header, tiles = _header("masked", (m, n, k), tile)
    header += constant("int steps[]", [step for mask in masks for step in (1, mask.shape[1])])
    header += constant("int64_t no_strides[3]", [])
    out, pointers = ("nomask_t", "nullptr, c, d") if mask_out is None else ("bool", "c, d, e")
    aligned = listed([m % block == 0 and n % block == 0, k % tile[2] == 0])
    body = (
        f"block_masked_gemm<T, {out}, bool, {listed(tile)}, false, false, {aligned}>"
        f"(a, b, out, &params, nullptr, no_strides, {pointers}, steps, {IDS}, {POSITIONS});"
    )
    inputs = [a, b, *map(_in_device, masks)]
    return launch(run, "masked", header, body, inputs, (m, n), a.dtype, (*tiles, 1), _threads(tile))


def gather(
    run: sim.Run, a: mx.array, b: mx.array, lhs: mx.array, rhs: mx.array, tile: Sequence[int]
) -> mx.array:
    """`a[lhs] @ b[rhs]`, where each operand has one batch axis."""
    (m, k), n, count = a.shape[1:], b.shape[2], lhs.size
    header, tiles = _header("gather", (m, n, k), tile, strides=(1, 1, m * n))
    header += constant("int sizes[]", [1, a.shape[0], b.shape[0]])
    header += constant("int64_t steps[]", [m * k, k * n])
    body = (
        f"gather_mm<T, {listed(tile)}, false, false>(a, b, c, d, out, &params, nullptr, nullptr, "
        f"nullptr, sizes[0], &sizes[1], &steps[0], sizes[0], &sizes[2], &steps[1], {_GROUP_IDS});"
    )
    inputs, groups = [a, b, _in_device(lhs), _in_device(rhs)], (*tiles, count)
    shape = (count, m, n)
    return launch(run, "gather", header, body, inputs, shape, a.dtype, groups, _threads(tile))


def sorted_gather(
    run: sim.Run, a: mx.array, b: mx.array, rhs: mx.array, tile: Sequence[int], nax: bool = False
) -> mx.array:
    """Row i of `a` times `b[rhs[i]]`.

    The experts' first rows are found here, and the grid has no idle threadgroup. MLX pays for both
    on the device, so the counts favour it.
    """
    (m, k), (experts, _, n) = a.shape, b.shape
    cuts = np.searchsorted(np.array(rhs), np.arange(experts + 1))
    row_tiles = sum(ceil_div(int(rows), tile[0]) for rows in np.diff(cuts))
    header, tiles = _header("gather", (m, n, k), tile, nax, strides=(0, k * n, 0))
    header += constant("int experts", [experts])
    body = (
        f"gather_mm_rhs{'_nax' * nax}<T, {listed(tile)}, false, false>"
        f"(a, b, c, out, &params, experts, {_GROUP_IDS});"
    )
    inputs, groups = [a, b, _in_device(mx.array(cuts[:-1], mx.int32))], (tiles[0], row_tiles, 1)
    return launch(run, "sorted", header, body, inputs, (m, n), a.dtype, groups, _threads(tile))


def segmented(
    run: sim.Run,
    a: mx.array,
    b: mx.array,
    segments: mx.array,
    tile: Sequence[int],
    nax: bool = False,
) -> mx.array:
    """`segments` is (count, 2)."""
    (m, k), n, count = a.shape, b.shape[1], segments.shape[0]
    header, tiles = _header("segmented", (m, n, k), tile, nax, strides=(0, 0, m * n))
    body = (
        f"segmented_mm{'_nax' * nax}<T, {listed(tile)}, false, false>"
        f"(a, b, c, out, &params, {NAX_IDS if nax else _GROUP_IDS});"
    )
    groups = (count, *tiles) if nax and tile[2] <= 64 else (*tiles, count)
    inputs, shape = [a, b, _in_device(segments)], (count, m, n)
    return launch(run, "segmented", header, body, inputs, shape, a.dtype, groups, _threads(tile))


def _header(
    family: str,
    sizes: tuple[int, int, int],
    tile: Sequence[int],
    nax: bool = False,
    strides: tuple[int, int, int] = (0, 0, 0),
) -> tuple[str, tuple[int, int]]:
    """With `params` declared. Also returns the tiles across and down."""
    (m, n, k), (bm, bn, bk) = sizes, tile[:3]
    tiles = ceil_div(n, bn), ceil_div(m, bm)
    text = headers(
        NAX if nax else "steel/gemm/gemm.h",
        f"steel/gemm/kernels/steel_gemm_{family}{'_nax' * nax}.h",
        align_M=m % bm == 0,
        align_N=n % bn == 0,
        align_K=k % bk == 0,
        segments_contiguous=True,
    )
    fields = [m, n, k, k, n, n, *tiles, *strides, 0, k // bk, 0]
    return text + constant("GEMMParams params", fields), tiles


def _threads(tile: Sequence[int]) -> tuple[int, int, int]:
    return 32, tile[4], tile[3]


def _in_device(x: mx.array) -> mx.array:
    return mx.pad(x.reshape(-1), (0, max(0, _MIN_DEVICE_SIZE - x.size)))
