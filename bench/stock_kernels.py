"""MLX's own GEMM kernels, read from the installed wheel and run in the simulator.

Each function computes `a @ b` for 2-d operands, launches under `run`, and takes a `layout` such
as "nt": for `a` then `b`, whether it is stored as it is ("n") or transposed ("t"). Operands that
are stored otherwise are copied first. A tile is (bm, bn, bk, wm, wn).
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.dispatch.chips import Chip
from mlx_steelkit.dispatch.problem import ceil_div
from mlx_steelkit.sim.compiler.build import mlx_include
from mlx_steelkit.sim.kernel import Kernel

_KERNELS = "mlx/backend/metal/kernels/"
_FUNCTION_CONSTANT = re.compile(r"(constant \w+ (\w+))\s*\[\[function_constant\(\d+\)\]\];")
_IDS = "thread_index_in_simdgroup, simdgroup_index_in_threadgroup"
_NAX_IDS = "simdgroup_index_in_threadgroup, threadgroup_position_in_grid"
_NAX = "steel/gemm/gemm_nax.h"
_POSITIONS = "threadgroup_position_in_grid, thread_position_in_threadgroup"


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

    algorithm: Literal["gemm", "split_k", "gemv", "gemv_wide", "nax_gemm", "nax_split_k"]
    tile: tuple[int, ...] = ()
    parts: int = 1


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

    square, two_simdgroups = (64, 64, 16, 2, 2), (64, 64, 16, 1, 2)
    tall, wide = (64, 32, 32, 2, 2), (32, 64, 16, 1, 2)
    if small_chip or (chip.size == "ultra" and half and m * n < 2**20):
        return Choice("gemm", tall if nt else two_simdgroups if half else square)
    if chip.size == "ultra" and half:
        return Choice("gemm", two_simdgroups if k < 2 * max(m, n) else tall if nt else wide)
    if chip.size == "ultra" and m * n < 2**20:
        return Choice("gemm", wide if nt else tall)
    return Choice("gemm", square)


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
    a, b = _stored(a, b, layout)
    tiles_n, tiles_m = ceil_div(n, bn), ceil_div(m, bm)
    fields = [m, n, k, a.shape[1], b.shape[1], n, tiles_n, tiles_m, 0, 0, 0, 0, k // bk, 0]
    aligned = {"align_M": m % bm == 0, "align_N": n % bn == 0, "align_K": k % bk == 0}
    if nax:
        header = headers(_NAX, "steel/gemm/kernels/steel_gemm_fused_nax.h", **aligned)
    else:
        header = headers("steel/gemm/gemm.h", "steel/gemm/kernels/steel_gemm_fused.h", **aligned)
    ids = _NAX_IDS if nax else f"{_IDS}, {_POSITIONS}"
    # The kernel reads its addmm parameters even when there is no addend.
    header += _constant("GEMMParams params", fields) + _constant("GEMMAddMMParams addmm", [])
    body = (
        f"gemm<T, {_list(tile)}, {_transposes(layout)}>"
        f"(a, b, nullptr, out, &params, &addmm, nullptr, nullptr, {ids});"
    )
    groups = (tiles_n, tiles_m, 1)
    return _launch(run, "gemm", header, body, [a, b], (m, n), a.dtype, groups, (32, wn, wm))


def split_k(
    run: sim.Run, a: mx.array, b: mx.array, tile: Sequence[int], partitions: int, layout: str = "nn"
) -> mx.array:
    """Split-K into float32 partials, then the kernel that adds them: two launches."""
    (m, k), n, (bm, bn, bk, wm, wn) = a.shape, b.shape[1], tile
    a, b = _stored(a, b, layout)
    groups, steps = (ceil_div(n, bn), ceil_div(m, bm), partitions), k // bk // partitions
    fields = [m, n, k, a.shape[1], b.shape[1], n, *groups, m * n, steps * bk, 0, steps]
    header = headers("steel/gemm/gemm.h", "steel/gemm/kernels/steel_gemm_splitk.h")
    header += _constant("GEMMSpiltKParams params", fields)
    aligned = _list([m % bm == 0 and n % bn == 0, k % bk == 0])
    body = (
        f"gemm_splitk<T, float, {_list(tile)}, {_transposes(layout)}, {aligned}>"
        f"(a, b, out, &params, {_IDS}, {_POSITIONS});"
    )
    shape, threads = (partitions, m, n), (32, wn, wm)
    partials = _launch(run, "split_k", header, body, [a, b], shape, mx.float32, groups, threads)
    return _accumulate(run, partials, a.dtype)


def nax_split_k(
    run: sim.Run, a: mx.array, b: mx.array, tile: Sequence[int], partitions: int, layout: str = "nn"
) -> mx.array:
    """Split-K on neural accelerators, in partitions of equal length."""
    (m, k), n, (bm, bn, bk, wm, wn) = a.shape, b.shape[1], tile
    a, b = _stored(a, b, layout)
    tiles, depth = (ceil_div(n, bn), ceil_div(m, bm), partitions), ceil_div(k, partitions)
    fields = [m, n, k, a.shape[1], b.shape[1], n, *tiles, m * n, depth, 0, depth // bk]
    aligned = {"align_M": m % bm == 0, "align_N": n % bn == 0}
    header = headers(_NAX, "steel/gemm/kernels/steel_gemm_splitk_nax.h", **aligned)
    header += _constant("GEMMSpiltKParams params", fields)
    body = (
        f"gemm_splitk_nax<T, {_list(tile)}, {_transposes(layout)}>(a, b, out, &params, {_NAX_IDS});"
    )
    shape, groups, threads = (partitions, m, n), (math.prod(tiles), 1, 1), (32, wn, wm)
    partials = _launch(run, "nax_split_k", header, body, [a, b], shape, mx.float32, groups, threads)
    return _accumulate(run, partials, a.dtype)


def nax_thin(run: sim.Run, a: mx.array, b: mx.array, k_groups: int) -> mx.array:
    """The kernel for few rows, in layout nt, whose B and edges go through inline tensors.

    Each of `k_groups` simdgroups takes a part of K for one 16 x 32 block of the result.
    """
    (m, k), n = a.shape, b.shape[1]
    tiles_n, tiles_m, steps = ceil_div(n, 32), ceil_div(m, 16), ceil_div(k, 64 * k_groups)
    header = headers(_NAX, "steel/gemm/kernels/steel_gemm_thin_nax.h")
    header += _constant(
        "GEMMParams params", [m, n, k, k, k, n, tiles_n, tiles_m, 0, 0, 0, 0, steps]
    )
    body = (
        f"gemm_thin_nax<T, 1, 2, 1, 1, {k_groups}, true>"
        f"(a, b, nullptr, out, &params, nullptr, {_NAX_IDS});"
    )
    inputs, groups = list(_stored(a, b, "nt")), (tiles_n * tiles_m, 1, 1)
    return _launch(
        run, "nax_thin", header, body, inputs, (m, n), a.dtype, groups, (32, k_groups, 1)
    )


def _accumulate(run: sim.Run, partials: mx.array, dtype: mx.Dtype) -> mx.array:
    parts, m, n = partials.shape
    header = headers("steel/gemm/gemm.h", "steel/gemm/kernels/steel_gemm_splitk.h")
    header += _constant("int sizes[]", [parts, m * n, n])
    body = (
        "gemm_splitk_accum<float, T>"
        "(a, out, sizes[0], sizes[1], sizes[2], thread_position_in_grid.xy);"
    )
    return _kernel("split_k_accumulate", header, body, 1).launch(
        run,
        inputs=[partials],
        template=[("T", dtype)],
        output_shapes=[(m, n)],
        output_dtypes=[dtype],
        grid=(n, m, 1),
        threadgroup=(32, 32, 1),
    )[0]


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
    a, b = _stored(a, b, layout)
    matrix, vector, transposed = (a, b, layout[0] == "t") if n == 1 else (b, a, layout[1] == "n")
    tile = tile or gemv_tile(m * n, k, transposed)
    header = headers("gemv.h") + _constant("int sizes[]", [k, m * n, matrix.shape[1], 1])
    header += _constant("float scale", [1]) + _constant("int64_t no_stride", [0])
    body = (
        f"{'gemv_t' if transposed else 'gemv'}<T, {_list(tile)}, false, false>"
        "(a, b, nullptr, out, sizes[0], sizes[1], sizes[2], scale, scale, sizes[3], &sizes[3], "
        f"&no_stride, &no_stride, &no_stride, sizes[3], {_POSITIONS}, "
        "simdgroup_index_in_threadgroup, thread_index_in_simdgroup);"
    )
    groups, threads = (ceil_div(m * n, tile.outputs(transposed)), 1, 1), (32, tile.bn, tile.bm)
    return _launch(run, "gemv", header, body, [matrix, vector], (m, n), a.dtype, groups, threads)


def gemv_wide(run: sim.Run, a: mx.array, b: mx.array) -> mx.array:
    """The kernel for up to five 16-bit rows, in layout nt. A simdgroup takes one column."""
    (m, k), n = a.shape, b.shape[1]
    if not 2 <= m <= 5 or k % 4:
        raise ValueError(f"gemv_wide needs 2 to 5 rows and K a multiple of 4, not {m} and {k}")
    body = (
        f"GemvWide<T, {m}, 32>::run(b, a, nullptr, out, {_list([k, n, m, k, k])}, 1, 0, 0, 0, "
        "threadgroup_position_in_grid, threadgroups_per_grid, "
        "simdgroup_index_in_threadgroup, thread_index_in_simdgroup);"
    )
    inputs, groups = list(_stored(a, b, "nt")), (1, ceil_div(n, 4), 1)
    header = headers("gemv.h")
    return _launch(run, "gemv_wide", header, body, inputs, (m, n), a.dtype, groups, (32, 4, 1))


def headers(*names: str, **function_constants: bool) -> str:
    """MLX's headers as one text. Function constants that are not named are false."""
    text = _flattened(names)
    return _FUNCTION_CONSTANT.sub(
        lambda found: f"{found[1]} = {int(function_constants.get(found[2], False))};", text
    )


@functools.cache
def _flattened(names: tuple[str, ...]) -> str:
    # These precede every kernel already.
    seen = {"utils.h", "bf16.h", "bf16_math.h", "complex.h", "defines.h", "logging.h"}

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        lines = [f'#line 1 "mlx/{name}"']
        text = (mlx_include() / _KERNELS / name).read_text(encoding="utf-8")
        for number, line in enumerate(text.splitlines(), 1):
            if included := re.match(f'#include "{_KERNELS}(.*)"', line):
                line = f'{expand(included[1])}#line {number + 1} "mlx/{name}"'
            lines.append("" if line == "#pragma once" else line)
        return "\n".join(lines) + "\n"

    return "".join(map(expand, names))


@functools.cache
def _kernel(name: str, header: str, body: str, inputs: int) -> Kernel:
    return sim.metal_kernel(f"stock_{name}", ["a", "b"][:inputs], ["out"], body, header)


def _launch(
    run: sim.Run,
    name: str,
    header: str,
    body: str,
    inputs: list[mx.array],
    shape: Sequence[int],
    dtype: mx.Dtype,
    threadgroups: Sequence[int],
    threads: Sequence[int],
) -> mx.array:
    return _kernel(name, header, body, len(inputs)).launch(
        run,
        inputs=inputs,
        template=[("T", inputs[0].dtype)],
        output_shapes=[shape],
        output_dtypes=[dtype],
        grid=[count * size for count, size in zip(threadgroups, threads, strict=True)],
        threadgroup=threads,
    )[0]


def _stored(a: mx.array, b: mx.array, layout: str) -> tuple[mx.array, mx.array]:
    if layout not in ("nn", "nt", "tn", "tt"):
        raise ValueError(f"layout must be nn, nt, tn or tt, not {layout!r}")
    if a.shape[1] != b.shape[0] or a.dtype != b.dtype:
        raise ValueError(f"cannot multiply {a.dtype} {a.shape} by {b.dtype} {b.shape}")
    return a.T if layout[0] == "t" else a, b.T if layout[1] == "t" else b


def _transposes(layout: str) -> str:
    return _list([letter == "t" for letter in layout])


def _constant(declaration: str, fields: Sequence[int]) -> str:
    return f"constant {declaration} = {{{_list(fields)}}};\n"


def _list(values: Sequence[int]) -> str:
    return ", ".join(str(value).lower() for value in values)
