"""What families build their checks and trials from."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.core.operands import Shape, ceil_div
from mlx_steelkit.core.quantized import NVFP4_RANGE, Format

_PERIOD = 65521  # a prime, so that no two lines of a matrix are alike
_MAX_AXIS = 2**31 - 1
PITCH = 16  # stored lines start at multiples of this many elements


class Storage(NamedTuple):
    order: Literal["rows", "columns", "strided"]
    offset: int = 0  # elements from an aligned address


def stored_as(values: np.ndarray, storage: Storage, dtype: mx.Dtype) -> mx.array:
    """`values` as a view into a buffer that holds NaN, or a stray integer, everywhere else."""
    if values.ndim == 0:
        return mx.array(values).astype(dtype)
    if storage.order == "columns" and values.ndim > 1:
        by_rows = storage._replace(order="rows")
        return stored_as(values.swapaxes(-1, -2), by_rows, dtype).swapaxes(-1, -2)
    step = 2 if storage.order == "strided" else 1
    end = storage.offset + values.shape[-1] * step
    window = (..., slice(storage.offset, end, step))
    filler = np.float32("nan") if mx.issubdtype(dtype, mx.floating) else np.int64(99)
    buffer = np.full((*values.shape[:-1], ceil_div(end, PITCH) * PITCH), filler)
    buffer[window] = values
    with mx.stream(mx.cpu):
        stored = mx.array(buffer).astype(dtype)
    return stored[window]


def small_chip(chip: Chip, threadgroups: int, one_tile: bool) -> Chip:
    """Where a kernel loops over tiles, each of so few threadgroups takes several."""
    most = chip.max_threadgroups if one_tile else min(threadgroups, chip.max_threadgroups)
    return replace(chip, cores=threadgroups, max_threadgroups=most)


def quantized_part(
    format: Format, part: str, shape: Shape, random: np.random.Generator
) -> np.ndarray:
    """Weights come out exact in every dtype, and so do their sums with small integers."""
    if part == "global":
        return NVFP4_RANGE * random.choice([0.5, 1, 2], shape)
    if part == "biases":
        return -random.integers(0, 2 ** (format.bits - 1) + 1, shape) / 2
    if part == "scales":
        choices: dict[str, list[float]] = {
            "affine": [0.5, 0.25, -0.25],
            "nvfp4": [0x30, 0x38, 0x3C],
        }
        if format.is_affine and format.bits > 5:
            return random.choice([0.5, 0.5, 0.5, 0], shape)
        return random.choice(choices.get(format.mode, [126, 127, 128]), shape)
    words = random.integers(0, 2**32, shape, np.uint32)
    # Four of E4M3's exponents, which leaves out NaN.
    return words & 0x9F9F9F9F | 0x40404040 if format.mode == "mxfp8" else words


def require_bytes(count: int, problem: object) -> None:
    device = mx.device_info()
    memory = int(device.get("memory_size", device.get("total_memory", 0)))
    if memory and count > memory:
        raise ValueError(f"{problem} is too large to verify in {memory / 2**30:.0f} GiB of memory")


def on_cpu(function: Callable[..., int], *first: Any) -> Callable[[Any], int]:
    """A judge whose reference owes nothing to the GPU."""

    def judge(results: Any) -> int:
        with mx.stream(mx.cpu):
            return function(*first, results)

    return judge


def repeating(values: Callable[[Shape], Any], shape: Shape, dtype: str) -> mx.array:
    """An array of any size from a short run of `values`, so that making it takes little memory."""
    size = math.prod(shape)
    if size > _MAX_AXIS - _PERIOD:  # it could not be flat, so it is joined from two parts
        axis = next(axis for axis, length in enumerate(shape) if length > 1)
        lengths = shape[axis] // 2, ceil_div(shape[axis], 2)
        parts = [repeating(values, (*shape[:axis], n, *shape[axis + 1 :]), dtype) for n in lengths]
        return mx.concatenate(parts, axis)
    run = mx.array(values((min(size, _PERIOD),))).astype(dtype_named(dtype))
    return (run if size <= _PERIOD else mx.tile(run, ceil_div(size, _PERIOD))[:size]).reshape(shape)


def uniform(random: np.random.Generator, bound: float, shape: Shape) -> mx.array:
    """Every value is a bfloat16, so that TF32 products of them are exact."""
    return mx.array(random.uniform(-bound, bound, shape).astype(np.float32)).astype(mx.bfloat16)
