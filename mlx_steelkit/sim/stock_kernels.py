"""Turns a kernel in the installed wheel's headers into one that the simulator can launch."""

import functools
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.sim.compiler.build import mlx_include
from mlx_steelkit.sim.kernel import Bytes, Kernel
from mlx_steelkit.sim.signature import DEVICE_INPUT_SIZE

_KERNELS = "mlx/backend/metal/kernels/"
_FUNCTION_CONSTANT = re.compile(r"(constant \w+ (\w+))\s*\[\[function_constant\(\d+\)\]\];")
IDS = "thread_index_in_simdgroup, simdgroup_index_in_threadgroup"
NAX_IDS = "simdgroup_index_in_threadgroup, threadgroup_position_in_grid"
NAX = "steel/gemm/gemm_nax.h"
SIMD_IDS = "simdgroup_index_in_threadgroup, thread_index_in_simdgroup"
GROUP = "threadgroup_position_in_grid"
GRID = f"{GROUP}, threadgroups_per_grid"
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


class Output(NamedTuple):
    shape: Sequence[int]
    dtype: mx.Dtype


class Constant(NamedTuple):
    """An argument that MLX's host code sets at run time. `layout` is a format for `struct`."""

    type: str
    layout: str
    fields: Sequence[float]
    by_reference: bool = False


# A string stands in the call as it is, and a Python number is passed as an int or a float.
Argument = mx.array | Output | Constant | str | float


def ints(*values: int) -> Constant:
    return Constant("int", f"{len(values)}i", values)


def longs(*values: int) -> Constant:
    return Constant("int64_t", f"{len(values)}q", values)


def launch(
    run: sim.Run,
    header: str,
    function: str,
    arguments: Sequence[Argument],
    threadgroups: Sequence[int],
    threads: Sequence[int],
    dtype: mx.Dtype,
) -> list[mx.array]:
    """Calls one of the header's kernels, which may name `dtype` as T. Returns the outputs.

    Sizes arrive in a buffer, as they do in MLX, so the compiler cannot fold them.
    """
    inputs, outputs, spelled, packed = list[mx.array](), list[Output](), [], b""
    for argument in arguments:
        if isinstance(argument, int | float):
            is_int = isinstance(argument, int)
            argument = Constant("int" if is_int else "float", "fi"[is_int], [argument], True)
        if isinstance(argument, mx.array):
            spelled.append(f"input{len(inputs)}")
            inputs.append(in_device(argument) if argument.size < DEVICE_INPUT_SIZE else argument)
        elif isinstance(argument, Output):
            spelled.append(f"output{len(outputs)}")
            outputs.append(argument)
        elif isinstance(argument, Constant):
            pointer = f"(const constant {argument.type}*)(sizes + {len(packed) // 8})"
            spelled.append("*" * argument.by_reference + pointer)
            packed += struct.pack(f"{argument.layout}0q", *argument.fields)
        else:
            spelled.append(argument)
    name, body = function.partition("<")[0], f"{function}({', '.join(spelled)});"
    return kernel(name, header, body, len(inputs), len(outputs)).launch(
        run,
        inputs=[*inputs, Bytes(mx.array(memoryview(packed).cast("q").tolist(), mx.int64))],
        template=[("T", dtype)],
        output_shapes=[output.shape for output in outputs],
        output_dtypes=[output.dtype for output in outputs],
        grid=[count * size for count, size in zip(threadgroups, threads, strict=True)],
        threadgroup=threads,
    )


@functools.cache
def kernel(name: str, header: str, body: str, inputs: int, outputs: int) -> Kernel:
    input_names = [*(f"input{at}" for at in range(inputs)), "sizes"]
    output_names = [f"output{at}" for at in range(outputs)]
    return sim.metal_kernel(f"stock_{name}", input_names, output_names, body, header)


def in_device(x: mx.array) -> mx.array:
    """Flat, and long enough that MLX binds it in device memory, as these kernels expect."""
    return mx.pad(x.reshape(-1), (0, max(0, DEVICE_INPUT_SIZE - x.size)))


def stored(a: mx.array, b: mx.array, layout: str) -> tuple[mx.array, mx.array]:
    if layout not in ("nn", "nt", "tn", "tt"):
        raise ValueError(f"layout must be nn, nt, tn or tt, not {layout!r}")
    if a.shape[1] != b.shape[0] or a.dtype != b.dtype:
        raise ValueError(f"cannot multiply {a.dtype} {a.shape} by {b.dtype} {b.shape}")
    return a.T if layout[0] == "t" else a, b.T if layout[1] == "t" else b


def transposes(layout: str) -> str:
    return listed([letter == "t" for letter in layout])


def listed(values: Sequence[float]) -> str:
    return ", ".join(str(value).lower() for value in values)
