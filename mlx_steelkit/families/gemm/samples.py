"""Made-up operands, for checks and timings. They leave MLX's random stream alone."""

import functools
import math

import mlx.core as mx
import numpy as np

from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.families.gemm.problem import Gathering, Gemm
from mlx_steelkit.runtime.samples import quantized_part, repeating, uniform


def structure(problem: Gemm, role: str, random: np.random.Generator) -> np.ndarray | None:
    """Typical values for masks, indices, segments and quantized arrays. None for other roles."""
    shape, dtype = problem.operands()[role]
    if problem.format and (part := _quantized_part(role)) is not None:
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


def _quantized_part(role: str) -> str | None:
    side, _, part = role.partition("_")
    return part if side in ("b", "up") and part in ("", "scales", "biases", "global") else None


def random_operands(problem: Gemm) -> list[mx.array]:
    random = np.random.default_rng(0)

    def operand(role: str, shape: Shape, dtype: str) -> mx.array:
        if problem.format and (part := _quantized_part(role)) is not None:
            values = functools.partial(quantized_part, problem.format, part, random=random)
            return repeating(values, shape, dtype)
        if (found := structure(problem, role, random)) is not None:
            return mx.array(found).astype(dtype_named(dtype))
        return repeating(
            functools.partial(uniform, random, 1) if "float" in dtype else np.ones, shape, dtype
        )

    return [operand(role, *each) for role, each in problem.operands().items()]


def deciding_operands(problem: Gemm) -> dict[str, mx.array]:
    """Those whose values decide which work is done."""
    random = np.random.default_rng(0)
    return {
        role: mx.array(np.asarray(structure(problem, role, random))).astype(dtype_named(dtype))
        for role, (_, dtype) in problem.operands().items()
        if role in ("lhs", "rhs", "segments", "targets", "mask_out", "mask_lhs", "mask_rhs")
    }
