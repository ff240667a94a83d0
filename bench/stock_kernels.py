"""MLX's own GEMM kernels, read from the installed wheel and run in the simulator.

Each function computes `a @ b` for 2-d operands, launches under `run`, and takes a `layout` such
as "nt": for `a` then `b`, whether it is stored as it is ("n") or transposed ("t"). Operands that
are stored otherwise are copied first. A tile is (bm, bn, bk, wm, wn).
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.sim.compiler.build import mlx_include
from mlx_steelkit.sim.kernel import Kernel

_KERNELS = "mlx/backend/metal/kernels/"
_FUNCTION_CONSTANT = re.compile(r"(constant \w+ (\w+))\s*\[\[function_constant\(\d+\)\]\];")
_UNORDERED_REDUCTION = re.compile(r"mem_none(\);\s+if \(sg[MN] == 0\))")
_IDS = "thread_index_in_simdgroup, simdgroup_index_in_threadgroup"
_POSITIONS = "threadgroup_position_in_grid, thread_position_in_threadgroup"


class GemvTile(NamedTuple):
    """Rows and columns: of simdgroups in a threadgroup, lanes in those, and elements in a lane."""

    bm: int
    bn: int
    sm: int
    sn: int
    tm: int
    tn: int


def gemm(
    run: sim.Run, a: mx.array, b: mx.array, tile: Sequence[int], layout: str = "nn"
) -> mx.array:
    """The fused steel GEMM."""
    (m, k), n, (bm, bn, bk, wm, wn) = a.shape, b.shape[1], tile
    a, b = _stored(a, b, layout)
    tiles_n, tiles_m = -(-n // bn), -(-m // bm)
    fields = [m, n, k, a.shape[1], b.shape[1], n, tiles_n, tiles_m, 0, 0, 0, 0, k // bk, 0]
    aligned = {"align_M": m % bm == 0, "align_N": n % bn == 0, "align_K": k % bk == 0}
    header = headers("steel/gemm/gemm.h", "steel/gemm/kernels/steel_gemm_fused.h", **aligned)
    # The kernel reads its addmm parameters even when there is no addend.
    header += _constant("GEMMParams params", fields) + _constant("GEMMAddMMParams addmm", [])
    body = (
        f"gemm<T, {_list(tile)}, {_transposes(layout)}>"
        f"(a, b, nullptr, out, &params, &addmm, nullptr, nullptr, {_IDS}, {_POSITIONS});"
    )
    groups = (tiles_n, tiles_m, 1)
    return _launch(run, "gemm", header, body, [a, b], (m, n), a.dtype, groups, (32, wn, wm))


def split_k(
    run: sim.Run, a: mx.array, b: mx.array, tile: Sequence[int], partitions: int, layout: str = "nn"
) -> mx.array:
    """Split-K into float32 partials, then the kernel that adds them: two launches."""
    (m, k), n, (bm, bn, bk, wm, wn) = a.shape, b.shape[1], tile
    a, b = _stored(a, b, layout)
    groups, steps = (-(-n // bn), -(-m // bm), partitions), k // bk // partitions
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

    body = (
        "gemm_splitk_accum<float, T>(a, out, params.split_k_partitions, "
        "params.split_k_partition_stride, params.ldc, thread_position_in_grid.xy);"
    )
    return _kernel("split_k_accumulate", header, body, 1).launch(
        run,
        inputs=[partials],
        template=[("T", a.dtype)],
        output_shapes=[(m, n)],
        output_dtypes=[a.dtype],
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
    """The matrix-vector kernels, for one row of `a` or one column of `b`."""
    (m, k), n = a.shape, b.shape[1]
    if min(m, n) != 1:
        raise ValueError(f"gemv needs one row or one column, not {m} x {n}")
    a, b = _stored(a, b, layout)
    matrix, vector, transposed = (a, b, layout[0] == "t") if n == 1 else (b, a, layout[1] == "n")
    tile = tile or gemv_tile(m * n, k, transposed)
    per_group = tile.bn * tile.sn * tile.tn if transposed else tile.bm * tile.sm * tile.tm

    # These kernels add up across simdgroups behind a barrier that orders no memory, which the
    # simulator reports as a race. The flag changes no count.
    header = _UNORDERED_REDUCTION.sub(r"mem_threadgroup\1", headers("gemv.h"))
    header += _constant("int sizes[]", [k, m * n, matrix.shape[1], 1])
    header += _constant("float scale", [1]) + _constant("int64_t no_stride", [0])
    body = (
        f"{'gemv_t' if transposed else 'gemv'}<T, {_list(tile)}, false, false>"
        "(a, b, nullptr, out, sizes[0], sizes[1], sizes[2], scale, scale, sizes[3], &sizes[3], "
        f"&no_stride, &no_stride, &no_stride, sizes[3], {_POSITIONS}, "
        "simdgroup_index_in_threadgroup, thread_index_in_simdgroup);"
    )
    groups, threads = (-(-m * n // per_group), 1, 1), (32, tile.bn, tile.bm)
    return _launch(run, "gemv", header, body, [matrix, vector], (m, n), a.dtype, groups, threads)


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
