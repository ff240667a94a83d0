"""MLX's kernels for `x @ w.T` with a quantized weight and a 2-d `x`."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import mlx.core as mx

from bench.stock_kernels.dense import accumulate
from bench.stock_kernels.loading import NAX, constant, headers, launch, listed
from mlx_steelkit import Quantized, sim
from mlx_steelkit.dispatch.chips import Chip
from mlx_steelkit.dispatch.problem import Format, ceil_div

_VECTOR_IDS = (
    "threadgroup_position_in_grid, simdgroup_index_in_threadgroup, thread_index_in_simdgroup"
)
_MATRIX_IDS = _VECTOR_IDS.replace(", ", ", thread_index_in_threadgroup, ", 1)


class Choice(NamedTuple):
    """A threadgroup takes bm rows and bn columns, on wm x wn simdgroups."""

    algorithm: Literal["qmv", "qmv_fast", "qmv_wide", "qmm", "qmm_split_k", "nax_qmm"]
    tile: tuple[int, int, int, int, int]
    parts: int = 1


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
        return Choice("qmm_split_k", tile, parts)
    if chip.why_no_nax is None and k % 64 == 0:
        return Choice("nax_qmm", (32 if m <= 32 else 64, 64, 64, 2, 2))
    return Choice("qmm", tile)


def _vector_limit(chip: Chip, size: int) -> int:
    if chip.size == "ultra":
        limits = (32, 18, 12)
    elif chip.generation >= 17:
        limits = (33, 25, 13)
    else:
        limits = (13, 15, 13) if chip.generation >= 15 else (14, 10, 6)
    return limits[(size > 2048) + (size > 4096)]


def matmul(run: sim.Run, x: mx.array, w: Quantized, choice: Choice) -> mx.array:
    """Split-K's partials are added by the dense kernels' adder, which reads each of them once."""
    (m, k), n, (algorithm, (bm, bn, bk, wm, wn), parts) = x.shape, w.packed.shape[0], choice
    affine, nax = w.mode == "affine", algorithm == "nax_qmm"

    # Each kernel's template arguments after the format, and its arguments after the arrays.
    no_batch = "none, &none, &no_stride, none, &none" + ", &no_stride" * (2 + affine)
    vector, matrix = f"{no_batch}, {_VECTOR_IDS}", f"M, {no_batch}, {_MATRIX_IDS}"
    whole: list[int] = [False, n % bn == 0, False, bm, bk, bn]
    calls: dict[str, tuple[str, Sequence[int], str]] = {
        "qmv": ("qmv", [False, False], vector),
        "qmv_fast": ("qmv_fast", [False, False], vector),
        "qmv_wide": ("qmv_wide", [bm, 32 * wn // bn, False], f"M, {vector}"),
        "qmm": ("qmm_t", whole, matrix),
        "qmm_split_k": ("qmm_t_splitk", whole, f"M, depth, plane, {_MATRIX_IDS}"),
        "nax_qmm": ("qmm_t_nax", [*whole, wm, wn], matrix),
    }
    name, options, arguments = calls[algorithm]
    takes_global_scale = algorithm in ("qmv", "qmv_fast", "qmm", "nax_qmm")
    third = "d, " if affine else "nullptr, " * takes_global_scale
    body = (
        f"{'affine' if affine else 'fp'}_{name}<T, {listed([w.group_size, w.bits, *options])}>"
        f"(b, c, {third}a, out, K, N, {arguments});"
    )

    family = f"{'' if affine else 'fp_'}quantized{'_nax' * nax}.h"
    header = headers(NAX if nax else "steel/gemm/gemm.h", "quantized_utils.h", family)
    sizes = {"M": m, "N": n, "K": k, "depth": k // parts, "plane": m * n, "none": 0}
    header += "".join(constant(f"int {size}", [value]) for size, value in sizes.items())
    header += constant("int64_t no_stride", [0])

    inputs = [x, *(part for part in w[:3] if part is not None)]
    groups = (ceil_div(n, bn), ceil_div(m, bm), parts)
    if algorithm in ("qmv", "qmv_fast", "qmv_wide"):
        groups = (groups[1], groups[0], 1)
    shape, dtype = ((parts, m, n), mx.float32) if parts > 1 else ((m, n), x.dtype)
    result = launch(run, algorithm, header, body, inputs, shape, dtype, groups, (32, wn, wm))
    return accumulate(run, result, x.dtype) if parts > 1 else result
