"""Drop-ins for `mx.quantized_matmul` and `mx.gather_qmm`. Each takes an epilogue too."""

import math

import mlx.core as mx

from mlx_steelkit.core.arguments import Operands, Stream
from mlx_steelkit.core.quantized import format_of
from mlx_steelkit.families.gemm.call import Call, given, weighted
from mlx_steelkit.families.gemm.epilogue import run
from mlx_steelkit.families.gemm.product import Epilogue

_ROLES = ("a", "b", "b_scales", "b_biases")


def quantized_matmul(
    x: mx.array,
    w: mx.array,
    /,
    scales: mx.array,
    biases: mx.array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    epilogue: Epilogue | None = None,
    operands: Operands = (),
    out_dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """`x @ w.T`, or without `transpose` `x @ w`, for a `w` as `mx.quantize` packs it.

    Weights are decoded inside the kernel, and never written out.
    """
    layout = (group_size, bits, mode, bool(transpose))
    call, arrays = quantized_call("quantized_matmul", x, w, scales, biases, *layout)
    return run(call, arrays, epilogue, operands, out_dtype, stream)


def quantized_call(
    op: str,
    x: mx.array,
    w: mx.array,
    scales: mx.array,
    biases: mx.array | None,
    group_size: int | None,
    bits: int | None,
    mode: str,
    transpose: bool,
) -> tuple[Call, list[mx.array]]:
    format = format_of(op, mode, bits, group_size)
    if biases is None:
        return weighted(op, _ROLES[:3], transpose, False, format), [x, w, scales]
    return weighted(op, _ROLES, transpose, False, format), [x, w, scales, biases]


def gather_qmm(
    x: mx.array,
    w: mx.array,
    /,
    scales: mx.array,
    biases: mx.array | None = None,
    lhs_indices: mx.array | None = None,
    rhs_indices: mx.array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: mx.array | None = None,
    *,
    sorted_indices: bool = False,
    epilogue: Epilogue | None = None,
    operands: Operands = (),
    out_dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """`gather_mm` with a quantized `w`. nvfp4's `global_scale` has an entry for each matrix."""
    format = format_of("gather_qmm", mode, bits, group_size)
    is_batched = isinstance(w, mx.array) and (w.ndim > 2 or lhs_indices is not None)
    if global_scale is not None and rhs_indices is None and is_batched:
        # A kernel finds a matrix's global scale by its index.
        rhs_indices = mx.arange(math.prod(w.shape[:-2]), stream=stream).reshape(w.shape[:-2])
        sorted_indices = False
    roles, indices = given(lhs=lhs_indices, rhs=rhs_indices)
    more, parts = given(b_biases=biases, b_global=global_scale)
    roles = ("a", "b", *roles, "b_scales", *more)
    call = weighted("gather_qmm", roles, bool(transpose), bool(sorted_indices), format)
    return run(call, (x, w, *indices, scales, *parts), epilogue, operands, out_dtype, stream)
