"""The masked, gathered and segmented products, written out: in NumPy or in differentiable MLX."""

import math

import mlx.core as mx
import numpy as np


def masked(xp, a, b, block, out=None, lhs=None, rhs=None):
    def apply(x, mask):
        if mask is None:
            return x
        rows, cols = x.shape[-2:]
        grid = (math.ceil(rows / block), math.ceil(cols / block))
        mask = xp.broadcast_to(mask, xp.broadcast_shapes(mask.shape, grid))
        return x * xp.repeat(xp.repeat(mask, block, -1), block, -2)[..., :rows, :cols]

    return apply(apply(a, lhs) @ apply(b, rhs), out)


def gathered(a, b, lhs=None, rhs=None):
    def pick(x, indices):
        return x if indices is None else x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])[indices]

    return pick(a, lhs) @ pick(b, rhs)


def segmented(xp, a, b, segments):
    steps = xp.arange(a.shape[1])
    inside = (segments[..., :1] <= steps) & (steps < segments[..., 1:])
    return (a * inside[..., None, :]) @ b


def experts(x, w, bias=None, indices=None):
    y = gathered(x, w.swapaxes(-1, -2), None, indices)
    if bias is None:
        return y
    return y + (bias if indices is None else bias[indices][..., None, :])


def as_numpy(x):
    """Floats as float64, and the rest as they are."""
    if x is None or not mx.issubdtype(x.dtype, mx.floating):
        return x if x is None else np.array(x)
    return np.array(x.astype(mx.float32)).astype(np.float64)
