"""Keeps MLX from holding a long chain's intermediates all at once.

MLX allocates a result when it queues the op, and frees it once the GPU has run the batch of ops
that last read it. The host only waits when more than ten batches are unfinished. On Metal a batch
ends after some 50 million elements. On Hopper it takes a billion, so gigabytes can be in flight.
"""

from collections.abc import Sequence

import mlx.core as mx

from mlx_steelkit.core.quirks.cuda import on_cuda

_BATCH_ELEMENTS = 2**30
_BATCHES = 6  # two steps then have more than ten, and a third waits for the first
# MLX takes many seconds to compile any op of its own that reads only a part of its input.
_EMPTY_KERNEL = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry steelkit_pace(.param .u64 ballast, .param .u64 token, .param .u64 result) { ret; }
"""


def after(earlier: Sequence[mx.array], arrays: Sequence[mx.array]) -> list[mx.array]:
    """`arrays`, for the step that follows `earlier`. MLX would start on many steps at once."""
    return list(mx.depends(list(arrays), paced(earlier)) if earlier else arrays)


def paced(results: Sequence[mx.array]) -> list[mx.array]:
    """What a chain's next step should depend on, so that CUDA has two steps in flight at most."""
    if not (results and on_cuda()):
        return list(results)
    zeros = mx.zeros(4, mx.uint32)
    # MLX counts the span of an input. This one's is never read, so it need not exist.
    ballast = mx.as_strided(zeros, (2,), (_BATCH_ELEMENTS,))
    token = mx.depends(zeros, list(results))
    for _ in range(_BATCHES):
        (token,) = mx.fast.precompiled_cuda_kernel(
            name="steelkit_pace",
            compiled_source=_EMPTY_KERNEL,
            inputs=[ballast, token],
            output_shapes=[zeros.shape],
            output_dtypes=[zeros.dtype],
            scalars=[],
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
        )
    return [token]


def hastened(x: mx.array, steps: int) -> mx.array:
    """MLX queues the ops that are furthest from its outputs first. This moves `x` further off."""
    for _ in range(steps):
        x = mx.depends(x, [])
    return x
