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


def paced(results: Sequence[mx.array]) -> list[mx.array]:
    """What a chain's next step should depend on, so that CUDA has two steps in flight at most."""
    if not (results and on_cuda()):
        return list(results)
    zeros = mx.zeros(4, mx.uint32)
    # MLX counts the span of an input. Only this one's first element is ever read.
    ballast = mx.as_strided(zeros, (2,), (_BATCH_ELEMENTS,))
    token = mx.depends(zeros, list(results))
    for _ in range(_BATCHES):
        token = mx.take_along_axis(ballast, token, 0)
    return [token]


def hastened(x: mx.array, steps: int) -> mx.array:
    """MLX queues the ops that are furthest from its outputs first. This moves `x` further off."""
    for _ in range(steps):
        x = mx.depends(x, [])
    return x
