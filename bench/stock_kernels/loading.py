"""Turns a kernel in the installed wheel's headers into one that the simulator can launch."""

import functools
import re
from collections.abc import Sequence

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.sim.compiler.build import mlx_include
from mlx_steelkit.sim.kernel import Kernel

_KERNELS = "mlx/backend/metal/kernels/"
_FUNCTION_CONSTANT = re.compile(r"(constant \w+ (\w+))\s*\[\[function_constant\(\d+\)\]\];")
IDS = "thread_index_in_simdgroup, simdgroup_index_in_threadgroup"
NAX_IDS = "simdgroup_index_in_threadgroup, threadgroup_position_in_grid"
NAX = "steel/gemm/gemm_nax.h"
POSITIONS = "threadgroup_position_in_grid, thread_position_in_threadgroup"


def headers(*names: str, **function_constants: int) -> str:
    """MLX's headers as one text. Function constants that are not named are zero."""
    text = _flattened(names)
    return _FUNCTION_CONSTANT.sub(
        lambda found: f"{found[1]} = {int(function_constants.get(found[2], 0))};", text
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
def kernel(name: str, header: str, body: str, inputs: int) -> Kernel:
    return sim.metal_kernel(f"stock_{name}", list("abcde"[:inputs]), ["out"], body, header)


def launch(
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
    """`body` knows the inputs as a, b, c and so on, the first one's type as T, and `out`."""
    return kernel(name, header, body, len(inputs)).launch(
        run,
        inputs=inputs,
        template=[("T", inputs[0].dtype)],
        output_shapes=[shape],
        output_dtypes=[dtype],
        grid=[count * size for count, size in zip(threadgroups, threads, strict=True)],
        threadgroup=threads,
    )[0]


def stored(a: mx.array, b: mx.array, layout: str) -> tuple[mx.array, mx.array]:
    if layout not in ("nn", "nt", "tn", "tt"):
        raise ValueError(f"layout must be nn, nt, tn or tt, not {layout!r}")
    if a.shape[1] != b.shape[0] or a.dtype != b.dtype:
        raise ValueError(f"cannot multiply {a.dtype} {a.shape} by {b.dtype} {b.shape}")
    return a.T if layout[0] == "t" else a, b.T if layout[1] == "t" else b


def transposes(layout: str) -> str:
    return listed([letter == "t" for letter in layout])


def constant(declaration: str, fields: Sequence[float]) -> str:
    return f"constant {declaration} = {{{listed(fields)}}};\n"


def listed(values: Sequence[float]) -> str:
    return ", ".join(str(value).lower() for value in values)
