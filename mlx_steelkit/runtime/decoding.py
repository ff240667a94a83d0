"""Quantized weights written out as dense ones, for references, gradients and gaps in MLX."""

from collections.abc import Mapping
from dataclasses import replace

import mlx.core as mx

from mlx_steelkit.dispatch.problem import NVFP4_RANGE, Format, Gemm


def dequantized(
    format: Format, packed: mx.array, scales: mx.array, biases: mx.array | None = None
) -> mx.array:
    """In float32, without a global scale."""
    if scales.size * format.group % 32:
        # On a CPU, mx.dequantize takes only whole runs of 32 codes.
        return dequantized(format, mx.stack([packed] * 2), mx.stack([scales] * 2))[0]
    if biases is not None:
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
        if format.bits == 1:
            # On CUDA, mx.dequantize gives wrong values for these.
            codes = (packed[..., None] >> mx.arange(32, dtype=mx.uint32)) & 1
            groups = codes.reshape(*scales.shape, format.group) * scales[..., None]
            return (groups + biases[..., None]).flatten(-2)
    return mx.dequantize(
        packed, scales, biases, format.group, format.bits, format.mode, dtype=mx.float32
    )


def densified(
    problem: Gemm, arrays: Mapping[str, mx.array], rounding: mx.Dtype = mx.float32
) -> tuple[Gemm, dict[str, mx.array]]:
    """The same product with float32 weights, which were first rounded to `rounding`."""
    found = dict(arrays)
    if problem.format is None:
        return problem, found
    for side, _ in problem.sides:
        parts = found.pop(f"{side}_scales"), found.pop(f"{side}_biases", None)
        w = dequantized(problem.format, found[side], *parts).astype(rounding).astype(mx.float32)
        if (factor := found.pop(f"{side}_global", None)) is not None:
            w *= factor.reshape(-1 if factor.size == 1 else (*w.shape[:-2], 1, 1)) / NVFP4_RANGE
        found[side] = w
    return replace(problem, format=None, global_scales=(False, False)), found
