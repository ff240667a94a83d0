"""MLX's masked, gather and segmented kernels. Operands are row-major, and `a` is (M, K).

A tile is (bm, bn, bk, wm, wn). With `nax`, a kernel takes the M5's fragment layout for granted.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_steelkit import sim
from mlx_steelkit.core.operands import ceil_div
from mlx_steelkit.families.gemm.baselines.dense import gemm_params
from mlx_steelkit.sim.stock_kernels import (
    GROUP,
    IDS,
    NAX,
    NAX_IDS,
    POSITIONS,
    Argument,
    Constant,
    Output,
    headers,
    in_device,
    ints,
    launch,
    listed,
    longs,
)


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
    header, params, tiles = _setting("masked", (m, n, k), tile)
    steps = ints(*(step for mask in masks for step in (1, mask.shape[1])))
    out = "nomask_t" if mask_out is None else "bool"
    aligned = listed([m % block == 0 and n % block == 0, k % tile[2] == 0])
    function = f"block_masked_gemm<T, {out}, bool, {listed(tile)}, false, false, {aligned}>"
    arguments: list[Argument] = [a, b, Output((m, n), a.dtype), params, "nullptr", longs(0, 0, 0)]
    arguments += [*["nullptr"] * (mask_out is None), *map(in_device, masks), steps, IDS, POSITIONS]
    return launch(run, header, function, arguments, (*tiles, 1), _threads(tile), a.dtype)[0]


def gather(
    run: sim.Run, a: mx.array, b: mx.array, lhs: mx.array, rhs: mx.array, tile: Sequence[int]
) -> mx.array:
    """`a[lhs] @ b[rhs]`, where each operand has one batch axis."""
    (m, k), n, count = a.shape[1:], b.shape[2], lhs.size
    header, params, tiles = _setting("gather", (m, n, k), tile, strides=(1, 1, m * n))
    arguments: list[Argument] = [a, b, in_device(lhs), in_device(rhs)]
    arguments += [Output((count, m, n), a.dtype), params, "nullptr, nullptr, nullptr"]
    arguments += [1, ints(a.shape[0]), longs(m * k), 1, ints(b.shape[0]), longs(k * n), IDS, GROUP]
    function = f"gather_mm<T, {listed(tile)}, false, false>"
    return launch(run, header, function, arguments, (*tiles, count), _threads(tile), a.dtype)[0]


def sorted_gather(
    run: sim.Run, a: mx.array, b: mx.array, rhs: mx.array, tile: Sequence[int], nax: bool = False
) -> mx.array:
    """Row i of `a` times `b[rhs[i]]`."""
    (m, k), (experts, _, n) = a.shape, b.shape
    starts, row_tiles = expert_starts(rhs, experts, tile[0])
    header, params, tiles = _setting("gather", (m, n, k), tile, nax, strides=(0, k * n, 0))
    arguments: list[Argument] = [a, b, starts, Output((m, n), a.dtype), params, experts, IDS, GROUP]
    function = f"gather_mm_rhs{'_nax' * nax}<T, {listed(tile)}, false, false>"
    groups = (tiles[0], row_tiles, 1)
    return launch(run, header, function, arguments, groups, _threads(tile), a.dtype)[0]


def expert_starts(indices: mx.array, experts: int, bm: int) -> tuple[mx.array, int]:
    """Each expert's first row, and the tiles that all need.

    MLX finds the rows in a launch of its own, and its grid has idle threadgroups. Neither is
    counted here, which favours it.
    """
    cuts = np.searchsorted(np.array(indices), np.arange(experts + 1))
    tiles = sum(ceil_div(int(rows), bm) for rows in np.diff(cuts))
    return in_device(mx.array(cuts[:-1], mx.int32)), tiles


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
    header, params, tiles = _setting("segmented", (m, n, k), tile, nax, strides=(0, 0, m * n))
    arguments: list[Argument] = [a, b, in_device(segments), Output((count, m, n), a.dtype), params]
    arguments.append(NAX_IDS if nax else f"{IDS}, {GROUP}")
    function = f"segmented_mm{'_nax' * nax}<T, {listed(tile)}, false, false>"
    groups = (count, *tiles) if nax and tile[2] <= 64 else (*tiles, count)
    return launch(run, header, function, arguments, groups, _threads(tile), a.dtype)[0]


def segmented_tile(depth: int) -> tuple[int, ...]:
    """On neural accelerators, for segments of that mean length."""
    return 64, 64, next((bk for bk in (256, 128) if depth >= bk), 64), 2, 2


def _setting(
    family: str,
    sizes: tuple[int, int, int],
    tile: Sequence[int],
    nax: bool = False,
    strides: tuple[int, int, int] = (0, 0, 0),
) -> tuple[str, Constant, tuple[int, int]]:
    """The header, the parameters, and the tiles across and down."""
    (m, n, k), (bm, bn, bk) = sizes, tile[:3]
    tiles = ceil_div(n, bn), ceil_div(m, bm)
    header = headers(
        NAX if nax else "steel/gemm/gemm.h",
        f"steel/gemm/kernels/steel_gemm_{family}{'_nax' * nax}.h",
        align_M=m % bm == 0,
        align_N=n % bn == 0,
        align_K=k % bk == 0,
        segments_contiguous=True,
    )
    return header, gemm_params(sizes, (k, n, n), tiles, k // bk, strides), tiles


def _threads(tile: Sequence[int]) -> tuple[int, int, int]:
    return 32, tile[4], tile[3]
