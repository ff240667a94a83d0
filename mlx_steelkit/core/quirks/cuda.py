"""Ways round the faults of MLX's ops on CUDA. Elsewhere they change nothing."""

from collections.abc import Callable

import mlx.core as mx


def on_cuda() -> bool:
    return mx.default_device().type is mx.gpu and mx.cuda.is_available()


def packed(x: mx.array) -> mx.array:
    """With no gaps or repeats: gathers ignore a batch's stride, and quantized products refuse any
    strides but the plain ones. An array that has those already is not copied."""
    if not on_cuda():
        return x
    x = mx.contiguous(x)
    # That leaves the stride of an axis of length 1 as it was.
    return x.reshape(-1).reshape(x.shape) if 1 in x.shape[-2:] and x.size < 2**31 else x


def aligned(x: mx.array) -> mx.array:
    """In a buffer of its own: quantized products fault on an input that starts off a 16-byte
    boundary. An element-wise op would not do, since it may write over its operand."""
    return mx.concatenate([x, x[..., :0]], -1) if on_cuda() else x


def grouped(
    product: Callable[[mx.array, mx.array], mx.array], a: mx.array, b: mx.array
) -> mx.array:
    """A segmented or sorted product, whose kernel rounds float32 operands to float16."""
    if mx.float32 not in (a.dtype, b.dtype) or not (a.size and b.size and on_cuda()):
        return product(a, b)
    of_a, of_b = into_float16s_range(a), into_float16s_range(b)
    return product(a * of_a, b * of_b) / of_a / of_b


def into_float16s_range(x: mx.array) -> mx.array:
    """The power of two that brings the largest finite element to between 2^14 and 2^15."""
    x = mx.stop_gradient(x).astype(mx.float32)
    largest = mx.where(mx.isfinite(x), mx.abs(x), 0).max()
    exponent = (largest.view(mx.int32) >> 23) - 127
    return ((mx.minimum(14 - exponent, 100) + 127) << 23).view(mx.float32)
