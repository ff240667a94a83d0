"""The same values in other strides."""

import mlx.core as mx
import numpy as np

from tests.support.harness import f64
from tests.support.strategies import Operand


def stored(x, layout):
    """`x` in other strides. A broadcast repeats its first row."""
    if layout == "unaligned":
        return mx.concatenate([mx.zeros(1, x.dtype), x.reshape(-1)])[1:].reshape(x.shape)
    if layout == "reversed batch":
        return mx.contiguous(x[::-1])[::-1] if x.ndim > 2 else x
    axes = tuple(range(x.ndim))
    order, step, offset = {
        "contiguous": (axes, 1, 0),
        "transposed": (axes[:-2] + axes[-2:][::-1], 1, 0),
        "batch inside": (axes[::-1], 1, 0),
        "odd offset": (axes, 1, 1),
        "stepped": (axes, 2, 0),
        "reversed": (axes, -1, 0),
        "broadcast": (axes, 1, 0),
    }[layout]
    if layout == "broadcast" and x.ndim:
        return mx.broadcast_to(x[:1], x.shape)
    values = np.flip(f64(x), axes if step < 0 else ()).astype(np.float32)
    return Operand(x.shape, x.dtype, order, (step,) * x.ndim, offset, 0).holding(values)
