"""Made-up operands, for checks and timings. They leave MLX's random stream alone."""

import math

import mlx.core as mx
import numpy as np

from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quantized import NVFP4_RANGE, Format
from mlx_steelkit.families.gemm.problem import Gathering, Gemm


def structure(problem: Gemm, role: str, random: np.random.Generator) -> np.ndarray | None:
    """Typical values for masks, indices, segments and quantized arrays. None for other roles."""
    shape, dtype = problem.operands()[role]
    side, _, part = role.partition("_")
    if problem.format and side in ("b", "up") and part in ("", "scales", "biases", "global"):
        return quantized_part(problem.format, part, shape, random)
    if role.startswith("mask_"):
        live = random.random(shape) < 0.6
        return live if dtype == "bool" else live * random.choice([0.5, 1, -2], shape)
    if role == "segments":
        cuts = np.linspace(0, min(problem.k, np.iinfo(dtype).max), problem.matrices + 1).astype(int)
        return np.stack([cuts[:-1], cuts[1:]], -1).reshape(shape)
    if role in ("lhs", "rhs") and isinstance(wiring := problem.wiring, Gathering):
        choices = math.prod(wiring.a_batch if role == "lhs" else wiring.b_batch)
        indices = random.integers(0, min(choices, np.iinfo(dtype).max), shape)
        return np.sort(indices) if wiring.sorted else np.asarray(indices)
    return None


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


def random_operands(problem: Gemm) -> list[mx.array]:
    """Every value is a bfloat16, so that TF32 products of them are exact."""
    operands, random = problem.operands(), np.random.default_rng(0)
    keys = mx.random.split(mx.random.key(0), len(operands))
    arrays = []
    for (role, (shape, dtype)), key in zip(operands.items(), keys, strict=True):
        if (values := structure(problem, role, random)) is not None:
            array = mx.array(values)
        elif "float" in dtype:
            array = mx.random.uniform(-1, 1, shape, mx.bfloat16, key=key)
        else:
            array = mx.ones(shape)
        arrays.append(array.astype(dtype_named(dtype)))
    return arrays
