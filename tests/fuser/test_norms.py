"""The rules for layers that share an input, and for a norm before them."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from tests.support.fusing import arrays, check, check_gradients, check_kernels

SHAPES = (1, 2, 64), (64,), (32, 64), (64, 64)  # x, the norm's weight, and two layers'


def rms(x, g):
    return mx.fast.rms_norm(x, g, 0.25)


def by_hand(x, g, axis=-1, root=mx.rsqrt, total=mx.mean):
    wide = x.astype(mx.float32)
    return (wide * root(total(wide.square(), axis, keepdims=True) + 0.25)).astype(x.dtype) * g


def qkv(x, g, a, b):
    h = rms(x, g)
    return h @ a.T, mx.addmm(g, h, b.T), h @ b[:8].T


# With the ops, and how many of them take a norm.
CASES = {
    "shared input": (lambda x, g, a, b: (x @ a.T, x @ b.T), "linears", 0),
    "rows in two shapes": (lambda x, g, a, b: (x @ a.T, x.reshape(2, 1, 64) @ b.T), "linears", 0),
    "one with a tail": (lambda x, g, a, b: (x @ a.T, x + x @ b.T), "linear linear+", 0),
    "one feeds the other": (lambda x, g, a, b: (y := x @ b.T, x @ y[0].T), "linear linear", 0),
    "q, k and v": (qkv, "linears", 1),
    "no weight": (lambda x, g, a, b: rms(x, None) @ a.T, "linear", 1),
    "by hand": (lambda x, g, a, b: x + by_hand(x, g) @ b.T, "linear+", 1),
    "gated": (
        lambda x, g, a, b: nn.silu((h := rms(x, g)) @ a.T) * (h @ b[:32].T),
        "gated_linear",
        1,
    ),
    "returned": (lambda x, g, a, b: (h := rms(x, g), h @ a.T), "linear", 0),
    "also an operand": (lambda x, g, a, b: (h := rms(x, g)) + h @ b.T, "linear+", 0),
    "of heads": (lambda x, g, a, b: rms(x.reshape(4, 32), None).reshape(2, 64) @ a.T, "linear", 0),
    "of columns": (lambda x, g, a, b: by_hand(x, g, axis=1) @ a.T, "linear", 0),
    "a root": (lambda x, g, a, b: by_hand(x, g, root=mx.sqrt) @ a.T, "linear", 0),
    "a sum": (lambda x, g, a, b: by_hand(x, g, total=mx.sum) @ a.T, "linear", 0),
    "weighted by row": (lambda x, g, a, b: by_hand(x, g[:2, None]) @ a.T, "linear", 0),
}


def has_norm(plan):
    return getattr(plan.problem, "members", [plan.problem])[0].norm is not None


@pytest.mark.parametrize("name", CASES)
def test_cases(name):
    fn, ops, norms = CASES[name]
    for dtype in (mx.float32, mx.bfloat16):
        assert sum(map(has_norm, check(fn, *arrays(*SHAPES, dtype=dtype), ops=ops))) == norms
    check_gradients(fn, *arrays(*SHAPES))


@pytest.mark.sweep
def test_on_a_kernel():
    check_kernels(qkv, *arrays(*SHAPES), ops="linears")
