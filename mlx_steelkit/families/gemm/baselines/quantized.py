"""MLX's kernels for `x @ w.T` with a quantized weight, or with one of several experts."""

import math
from typing import Literal, NamedTuple

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.operands import ceil_div
from mlx_steelkit.core.quantized import Format, Quantized
from mlx_steelkit.families.gemm.baselines.dense import accumulate
from mlx_steelkit.families.gemm.baselines.wirings import expert_starts
from mlx_steelkit.sim.stock_kernels import (
    GROUP,
    NAX,
    SIMD_IDS,
    Argument,
    Output,
    headers,
    in_device,
    ints,
    launch,
    listed,
    longs,
)

_MATRIX_IDS = f"{GROUP}, thread_index_in_threadgroup, {SIMD_IDS}"


class Choice(NamedTuple):
    """A threadgroup takes bm rows and bn columns, on wm x wn simdgroups. Names are MLX's."""

    algorithm: Literal[
        "qmv", "qmv_fast", "qmv_wide", "qmv_mma", "qmv_nax",
        "qmm_t", "qmm_t_splitk", "qmm_t_nax", "qmm_t_nax_splitk",
        "gather_qmv", "gather_qmv_fast", "gather_qmm_rhs", "gather_qmm_rhs_nax",
    ]  # fmt: skip
    tile: tuple[int, int, int, int, int]
    parts: int = 1

    def __str__(self) -> str:
        tile = " {}x{}x{}/{}x{}".format(*self.tile)
        return self.algorithm + tile + f" in {self.parts}" * (self.parts > 1)


def choices(chip: Chip, m: int, n: int, k: int, format: Format) -> list[Choice]:
    """MLX 0.32.2's own choice, and then the wheel's other kernels that might do better.

    The host code that chooses among the newer kernels was not at hand. Their tiles are those that
    the wheel's compiled library has.
    """
    found = [choose(chip, m, n, k, format)]
    nax, aligned = chip.why_no_nax is None, n % 32 == 0 and k % 128 == 0 and format.bits > 1
    if m == 1 and format.mode == "nvfp4" and found[0].algorithm == "qmv_fast":
        found.append(Choice("qmv_fast", (1, 4, 512, 1, 2)))
    if 2 <= m <= 8:
        found.append(Choice("qmv_wide", (m, 8 if format.is_affine else 4, 256, 1, 2)))
    if 2 <= m <= 16 and aligned:
        rows = 8 * ceil_div(m, 8)
        found.append(Choice("qmv_mma", (rows, 16, 128, 1, 4)))
        found += [Choice("qmv_mma", (rows, 16, 128, 1, 8))] * (not format.is_affine)
        found += [Choice("qmv_mma", (8, 32, 128, 1, 4))] * (format.is_affine and rows == 8)
        found += [Choice("qmv_nax", (16, 32, 128, 1, 8))] * (nax and format.bits > 2)
    if m > 16 and nax and n % 64 == 0 and k % 64 == 0:
        found.append(Choice("qmm_t_nax", (32 if m <= 32 else 64, 64, 64, 2, 2)))
        found.append(Choice("qmm_t_nax", (64, 64, 64, 4, 1)))
        found += [Choice("qmm_t_nax_splitk", (64, 64, 64, 4, 1), 4)] * (m <= 64 and k % 512 == 0)
    elif m > 16:
        found.append(Choice("qmm_t", (32, 32, 32, 2, 2)))
    return list(dict.fromkeys(found))


def expert_choices(chip: Chip, n: int, k: int, format: Format, is_sorted: bool) -> list[Choice]:
    """For rows that each pick an expert."""
    if not is_sorted:
        vector = choose(chip, 1, n, k, format)
        fast = vector.algorithm == "qmv_fast"
        return [vector._replace(algorithm="gather_qmv_fast" if fast else "gather_qmv")]
    if chip.why_no_nax is None and k % 64 == 0:
        return [Choice("gather_qmm_rhs_nax", (bm, 64, 64, 2, 2)) for bm in (64, 32)]
    return [Choice("gather_qmm_rhs", (16, 32, 32, 1, 2))]


def choose(chip: Chip, m: int, n: int, k: int, format: Format) -> Choice:
    """What MLX 0.32.2's host code picks for 16-bit activations, and K above 128."""
    if m < _vector_limit(chip, max(n, k)):
        if m > 1 and (chip.generation >= 15 or not format.is_affine):
            rows = ceil_div(m, ceil_div(m, 5))
            return Choice("qmv_wide", (rows, 8 if format.is_affine else 4, 256, 1, 2))
        step = {1: 2048, 6: 256, 8: 256}.get(format.bits, 512)
        return Choice("qmv" if n % 8 or k % step else "qmv_fast", (1, 8, step, 1, 2))

    unit, tile = max(32, format.group), (32, 32, 32, 2, 2)
    most = min(512 // (ceil_div(m, 32) * ceil_div(n, 32)), k // unit)
    parts = next((each for each in range(most, 1, -1) if k % (each * unit) == 0), 1)
    if parts > 1:
        return Choice("qmm_t_splitk", tile, parts)
    if chip.why_no_nax is None and k % 64 == 0:
        return Choice("qmm_t_nax", (32 if m <= 32 else 64, 64, 64, 2, 2))
    return Choice("qmm_t", tile)


def _vector_limit(chip: Chip, size: int) -> int:
    if chip.size == "ultra":
        limits = (32, 18, 12)
    elif chip.generation >= 17:
        limits = (33, 25, 13)
    else:
        limits = (13, 15, 13) if chip.generation >= 15 else (14, 10, 6)
    return limits[(size > 2048) + (size > 4096)]


def matmul(run: sim.Run, x: mx.array, w: Quantized, choice: Choice) -> mx.array:
    """`x` is 2-d. Split-K's partials are added by the dense kernels' adder."""
    (m, k), n, (algorithm, (bm, bn, bk, wm, wn), parts) = x.shape, w.packed.shape[0], choice
    no_batch: list[Argument] = [0, ints(0), longs(0), 0, ints(0), *[longs(0)] * len(_parts(w))]
    options: list[int] = [False, n % bn == 0, False, bm, bk, bn, *[wm, wn] * ("nax" in algorithm)]
    groups = (ceil_div(n, bn), ceil_div(m, bm), parts)
    rest: list[Argument] = [m, *no_batch, _MATRIX_IDS]
    match algorithm:
        case "qmv" | "qmv_fast":
            options, rest = [False, False, False, bn // wn], [*no_batch, GROUP, SIMD_IDS]
            options = options[: 4 if algorithm == "qmv_fast" else 2]
        case "qmv_wide":
            options, rest = [bm, 32 * wn // bn, False], [m, *no_batch, GROUP, SIMD_IDS]
        case "qmv_mma":
            options, rest = [wn, bn, bm // 8], [m, GROUP, SIMD_IDS]
        case "qmv_nax":
            options, rest = [wn, bn], [m, GROUP, "simdgroup_index_in_threadgroup"]
        case "qmm_t_splitk" | "qmm_t_nax_splitk":
            rest = [m, k // parts, m * n, _MATRIX_IDS]
    if algorithm in ("qmv", "qmv_fast", "qmv_wide"):
        groups = (groups[1], groups[0], 1)
    out = Output((parts, m, n), mx.float32) if parts > 1 else Output((m, n), x.dtype)
    scaled = algorithm in ("qmv", "qmv_fast", "qmm_t", "qmm_t_nax")
    result = _launch(
        run, x.dtype, w, choice, options, [*_weight(w, scaled), x, out, k, n, *rest], groups
    )
    return accumulate(run, result, x.dtype) if parts > 1 else result


def gather(run: sim.Run, x: mx.array, w: Quantized, experts: mx.array, choice: Choice) -> mx.array:
    """Row i of the result is from expert `experts[i]`. `x` has that many rows, or one for all."""
    (rows, k), n, (bm, bn, bk, wm, wn) = x.shape, w.packed.shape[-2], choice.tile
    count = math.prod(w.packed.shape[:-2])
    m, weight = experts.size, _weight(w, takes_global_scale=True)
    out = Output((m, n), x.dtype)
    if "rhs" in choice.algorithm:
        starts, tiles = expert_starts(experts, count, bm)
        arguments = [x, *weight, starts, out, m, n, k, count, GROUP, SIMD_IDS]
        aligned = {"align_M": m % bm == 0, "align_N": n % bn == 0, "align_K": k % bk == 0}
        options, groups = [False, True, bm, bn, bk, wm, wn], (ceil_div(n, bn), tiles, 1)
        return _launch(run, x.dtype, w, choice, options, arguments, groups, **aligned)
    lhs = in_device(mx.arange(m, dtype=mx.uint32) % rows)
    arguments = [*weight, x, lhs, in_device(experts), out, k, n, 1, ints(rows, 1, k), longs(k)]
    arguments += [1, ints(count), *(longs(part.size // count) for part in _parts(w))]
    arguments += [1, ints(m), longs(1), longs(1), GROUP, SIMD_IDS]
    return _launch(run, x.dtype, w, choice, [False], arguments, (1, ceil_div(n, bn), m))


def _parts(w: Quantized) -> list[mx.array]:
    return [part for part in w[:3] if part is not None]


def _weight(w: Quantized, takes_global_scale: bool) -> list[Argument]:
    return [*_parts(w), *["nullptr"] * (takes_global_scale and w.mode != "affine")]


def _launch(
    run: sim.Run,
    dtype: mx.Dtype,
    w: Quantized,
    choice: Choice,
    options: list[int],
    arguments: list[Argument],
    groups: tuple[int, int, int],
    **function_constants: int,
) -> mx.array:
    affine, nax = w.mode == "affine", "nax" in choice.algorithm
    family = f"{'' if affine else 'fp_'}quantized{'_nax' * nax}.h"
    base = NAX if nax else "steel/gemm/gemm.h"
    header = headers(base, "quantized_utils.h", family, **function_constants)
    template = listed([w.group_size, w.bits, *options])
    function = f"{'affine' if affine else 'fp'}_{choice.algorithm}<T, {template}>"
    threads = (32, choice.tile[4], choice.tile[3])
    return launch(run, header, function, arguments, groups, threads, dtype)[0]
