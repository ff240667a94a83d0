"""Codes are decoded through half subnormals, and some loops sum over a power of two. Neither may
overflow, nor lose anything above the floors that docs/numerics.md gives."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_steelkit.core.quantized import Format
from tests.support.formats import (
    MXFP4,
    MXFP8,
    NVFP4,
    Q4,
    assert_equal,
    exact_weight,
    integers,
    multiply,
    stored,
    wide,
)
from tests.support.harness import FLOATS, Target

# The target and its rows.
LOOPS = {
    "gemv": (Target("m3-max"), 1),
    "fragments": (Target("m3-max"), 7),
    "staged": (Target("m3-max"), 33),
    "decoded": (Target("m5-max"), 7),
}
Q2, Q8 = Format("affine", 2, 32), Format("affine", 8, 64)
N, K = 9, 256

cases = pytest.mark.parametrize(
    ("loop", "format", "dtype"),
    [
        (loop, format, dtype)
        for loop in LOOPS
        for i, format in enumerate([Q4, MXFP4, Q8, MXFP8, Q2, NVFP4])
        for j, dtype in enumerate(FLOATS)
        if format == Q4 or (i % 3 == j if loop in ("gemv", "fragments") else i == j + 1)
    ],
    ids=str,
)


def product(loop, x, w, dtype):
    with LOOPS[loop][0].kit() as plans:
        result = multiply(stored(x, dtype), w.quantized(dtype), out_dtype=mx.float32)
    assert [plan.loop for plan in plans] == [loop]
    return result


def times(w, exponent):
    """nvfp4's scales have little range, so they go as far as they can."""
    if w.format.is_affine:
        return w._replace(scales=w.scales * 2.0**exponent, biases=w.biases * 2.0**exponent)
    if w.format == NVFP4:
        return w._replace(scales=w.scales + 8 * int(np.clip(exponent, -6, 7)))
    return w._replace(scales=w.scales + exponent)


@pytest.mark.sweep(keep=["gemv-affine4g64.*bf", "fragments-affine4g64.*float16"])
@cases
def test_sums_are_exact_at_the_ends_of_the_range(loop, format, dtype):
    """Each pair is the exponents of x and of the scales."""
    if dtype == mx.float16:
        pairs = [(14, 7), (-24, -19), (14, -19), (-24, 7)]
    else:
        pairs = [(110, 0), (0, 110), (119, -100), (-102, 119), (-100, 0), (0, -100), (-50, -50)]
    x, w = integers((LOOPS[loop][1], K)), exact_weight(format, (N, K))
    for of_x, of_w in pairs:
        scaled = times(w, of_w)
        expected = 2.0**of_x * x @ scaled.values.T
        if (2.0**of_x * abs(x) @ sum(map(abs, scaled.terms)).T).max() < 2.0**128:
            assert_equal(product(loop, 2.0**of_x * x, scaled, dtype), expected)
        else:
            assert format == NVFP4 and of_x == 119


@pytest.mark.sweep(keep=["gemv-affine4g64.*bf", "fragments-affine4g64.*float16"])
@cases
def test_the_largest_activation_does_not_overflow(loop, format, dtype):
    w = times(exact_weight(format, (N, K)), -10)
    x = np.zeros((LOOPS[loop][1], K))
    x[:, 77] = 2.0**15 if dtype == mx.float16 else 2.0**127
    assert_equal(product(loop, x, w, dtype), x @ w.values.T)


@pytest.mark.sweep(keep=["gemv"])
@pytest.mark.parametrize("loop", ["gemv", "fragments"])
def test_full_float32_precision_reaches_the_floor(loop):
    x, w = np.zeros((LOOPS[loop][1], K)), exact_weight(Q4, (N, K))
    w = w._replace(codes=np.ones((N, K), int), scales=np.ones((N, 4)), biases=np.zeros((N, 4)))
    for step in range(8):  # codes lie at several places of a half
        x[:] = 0
        x[:, step] = 2.0**-102 * (1 + 2.0**-23)
        assert_equal(product(loop, x, w, mx.float32), x @ w.values.T)


@pytest.mark.sweep(keep=["inf-gemv-affine4g64.*bf", "nan-fragments-affine4g64.*float16"])
@cases
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_infinity_and_nan_reach_their_own_results_and_no_others(loop, format, dtype, value):
    rows = LOOPS[loop][1] + 2 * (loop == "gemv")
    x, w = integers((rows, K)), exact_weight(format, (N, K))
    expected = x @ w.values.T
    x[-1, -1] = value
    w.scales[-1, -1] = value if format.is_affine else 0x7F if format == NVFP4 else 255
    result = wide(product(loop, x, w, dtype))
    np.testing.assert_array_equal(result[:-1, :-1], expected[:-1, :-1])
    assert not np.isfinite(result[-1]).any() and not np.isfinite(result[:, -1]).any()
    if loop != "gemv" or not format.is_affine:  # which sums a weight's two terms apart
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(result[-1, :-1], value * w.values[:-1, -1])
