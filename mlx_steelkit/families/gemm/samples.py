"""Made-up operands, for checks and timings. They leave MLX's random stream alone."""

import math

import mlx.core as mx
import numpy as np

from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.families.gemm.problem import Gathering, Gemm
from mlx_steelkit.runtime.samples import quantized_part


def structure(problem: Gemm, role: str, random: np.random.Generator) -> np.ndarray | None:
    """Typical values for masks, indices, segments and quantized arrays. None for other roles."""
    shape, dtype = problem.operands()[role]
    side, _, part = role.partition("_")
    if problem.format and side in ("b", "up") and part in ("", "scales", "biases", "global"):
        return quantized_part(problem.format, part, shape, random)
    if role.startswith("mask_"):
        live = random.random(shape) < 0.6
        return live if dtype == "bool" else live * random.choice([0.5, 1, -2], shape)
    if role == "targets":
        return random.integers(-1, problem.n + 1, shape)
    if role == "segments":
        cuts = np.linspace(0, min(problem.k, np.iinfo(dtype).max), problem.matrices + 1).astype(int)
        return np.stack([cuts[:-1], cuts[1:]], -1).reshape(shape)
    if role in ("lhs", "rhs") and isinstance(wiring := problem.wiring, Gathering):
        choices = math.prod(wiring.a_batch if role == "lhs" else wiring.b_batch)
        indices = random.integers(0, min(choices, np.iinfo(dtype).max), shape)
        return np.sort(indices) if wiring.sorted else np.asarray(indices)
    return None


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


def deciding_operands(problem: Gemm) -> dict[str, mx.array]:
    """Those whose values decide which work is done."""
    random = np.random.default_rng(0)
    return {
        role: mx.array(np.asarray(structure(problem, role, random))).astype(dtype_named(dtype))
        for role, (_, dtype) in problem.operands().items()
        if role in ("lhs", "rhs", "segments", "targets", "mask_out", "mask_lhs", "mask_rhs")
    }
