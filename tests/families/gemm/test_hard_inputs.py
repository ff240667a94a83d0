"""Inputs that broke other kernel libraries. The simulator runs only the ends of giant grids."""

import dataclasses
import io
import re

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.families.gemm.source.variant import variant_of
from mlx_steelkit.runtime.context import current_route
from tests.support.harness import (
    GPU,
    assert_product,
    f64,
    needs_gpu,
    normal,
    on,
    require_buffer,
    sparse_ones,
    tf32_variable,
)

EVERY_CHIP = [f"m{n}{size}" for n in range(1, 6) for size in ("", "-pro", "-max", "-ultra")]


def last(count):
    return lambda grid: [
        (x, y, 0) for x in range(max(0, grid[0] - count), grid[0]) for y in range(grid[1])
    ]


def windows(shape, strides, dtype):
    """A giant array whose rows are overlapping, and so all different, windows of a small one."""
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return mx.as_strided(normal((span,), dtype), shape, strides)


@pytest.mark.sweep(keep=["stacked-m3-max"])
@on("m3-max", "m5-max")
@pytest.mark.parametrize("batch_stride", [128, 1], ids=["stacked", "batched"])
def test_element_count_past_2_to_the_31(target, batch_stride):
    dtype = target.dtypes[0]
    require_buffer(131074 * 128 * 128 * dtype.size)
    a, b = windows((131074, 128, 32), (batch_stride, 1, 1), dtype), normal((32, 128), dtype)
    with target.kit(threadgroups=last(16)) as plans:
        result = sk.matmul(a, b)
    assert result.size > 2**31
    assert_product(result[-2:], a[-2:], b, plan=plans[0])


@pytest.mark.sweep(keep=["1-m3-max"])
@on("m3-max", "m5-max")
@pytest.mark.parametrize("columns", [1, 24])
def test_row_offset_past_2_to_the_31(target, columns, monkeypatch):
    rows, depth, dtype = 25000, 131072, mx.bfloat16
    require_buffer(rows * depth * dtype.size)
    if target is GPU:
        a = mx.contiguous(mx.ones((rows, depth), dtype))
    else:
        a = sparse_ones((rows, depth), last_rows=8)
    monkeypatch.setattr("mlx_steelkit.families.gemm.planner._parts", lambda *_: 1)
    with target.kit(threadgroups=last(1)):
        result = sk.matmul(a, mx.ones((depth, columns), dtype))
    assert (f64(result if target is GPU else result[-8:]) == depth).all()


@on("m3-max", "m5-max")
def test_empty_k_gives_beta_c(target):
    c, a, b = (mx.ones(shape, mx.float16) for shape in ((2, 2), (2, 0), (0, 2)))
    with target.kit():
        assert sk.addmm(c, a, b, beta=2.0).tolist() == [[2, 2], [2, 2]]
        assert sk.matmul(a, b).tolist() == [[0, 0], [0, 0]]


@pytest.mark.sweep(keep=["m3-max"])
@on(*EVERY_CHIP)
def test_either_side_of_mlxs_dispatch_threshold(target):
    w = windows((4096, 12288), (8, 1), mx.bfloat16)
    for m in (896, 1024):
        x = windows((m, 12288), (16, 1), mx.bfloat16)
        with target.kit(threadgroups=last(1)):
            result = sk.matmul(x, w.T)
        assert_product(result[-1:, -8:], x[-1:], w[-8:].T)


@pytest.mark.sweep
@on("m5-max", gpu=False)
def test_float32_loses_precision_only_where_mlx_would(target):
    a, b = normal((8, 256), mx.float32), normal((256, 1024), mx.float32)
    with tf32_variable("0"), target.kit():
        assert_product(sk.matmul(a, b), a, b)
    with tf32_variable(None), target.kit() as plans:
        relaxed = sk.matmul(a, b)
    assert_product(relaxed, a, b, plan=plans[0])
    with pytest.raises(AssertionError, match="elements are off"):
        assert_product(relaxed, a, b)


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", "m5-max")
def test_the_stride_of_a_length_one_axis_is_ignored(target):
    b = normal((64, 40), mx.float16)
    for row_stride in (0, 1, 7, 64):
        a = mx.as_strided(normal((6 * 64,), mx.float16), (6, 1, 64), (64, row_stride, 1))
        with target.kit():
            assert_product(sk.matmul(a, b), a, b)


@pytest.mark.sweep(keep=["32-m3-max"])
@on("m3-max", "m5-max")
@pytest.mark.parametrize("rows", [1, 31, 32])
def test_bfloat16_is_never_narrowed_to_float16(target, rows):
    x, w = 1e5 * normal((rows, 64), mx.bfloat16), 1e-3 * normal((48, 64), mx.bfloat16)
    with target.kit():
        assert_product(sk.linear(x, w), x, w.T)


@on("m3-max", "m5-max")
def test_permuted_batch_views(target):
    a = normal((84, 3, 3, 64), mx.float16).swapaxes(1, 2)[:5]
    b = normal((84, 3, 3, 64), mx.float16, 1).transpose(0, 2, 3, 1)[:5]
    with target.kit():
        assert_product(sk.matmul(a, b), a, b)


@pytest.mark.sweep
@on("m3-max", "m5-max")
def test_one_kernel_name_at_two_dtypes_in_one_eval(target):
    cases = [(normal((40, 24), dtype), normal((24, 40), dtype)) for dtype in target.dtypes]
    with target.kit() as plans:
        results = [sk.matmul(a, b) for a, b in cases]
    mx.eval(results)
    for result, (a, b), plan in zip(results, cases, plans, strict=True):
        assert_product(result, a, b, plan=plan)


@pytest.mark.sweep
@on("m3-max", "m5-max")
def test_sizes_past_16_bits(target):
    for m, n, k in ((65541, 5, 3), (5, 65541, 3), (5, 5, 65541)):
        a, b = normal((m, k), mx.bfloat16), normal((k, n), mx.bfloat16)
        with target.kit():
            assert_product(sk.matmul(a, b), a, b)


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", "m5-max")
def test_nan_and_infinity_stay_in_their_rows_and_columns(target):
    a, b = normal((21, 37), mx.float16), normal((37, 45), mx.float16)
    a[20, 36], b[0, 44] = mx.nan, mx.inf
    with target.kit():
        result = sk.matmul(a, b)
    assert_product(result[:20, :44], a[:20], b[:, :44])
    assert np.isnan(f64(result[20])).all() and np.isinf(f64(result[:20, 44])).all()


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", "m5-max")
def test_beta_zero_ignores_nan_in_c(target):
    a, b = normal((9, 8), mx.float16), normal((8, 9), mx.float16)
    with target.kit():
        result = sk.addmm(mx.full((9, 9), mx.nan, mx.float16), a, b, 2.0, 0.0)
    assert_product(result, a, b, alpha=2.0)


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", "m5-max")
@pytest.mark.parametrize("sizes", [(70, 70, 20), (1, 70, 20), (40, 40, 700)])
def test_threadgroups_take_several_tiles_when_the_grid_is_capped(target, sizes):
    m, n, k = sizes
    a, b = normal((3, m, k), mx.float16), normal((3, k, n), mx.float16)
    with target.kit() as plans:
        current_route().session.chip = dataclasses.replace(target.chip, max_threadgroups=2)
        assert_product(sk.matmul(a, b), a, b)
    assert not variant_of(plans[0]).one_tile


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max")
@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 3, 1), (1, 1, 5000), (2, 1, 3)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_inputs_small_enough_for_constant_memory(target, sizes, batch):
    m, n, k = sizes
    a, b, c = (normal(batch + shape, mx.float16) for shape in ((m, k), (k, n), (m, n)))
    with target.kit():
        assert_product(sk.addmm(c, a, b, 2.0, 3.0), a, b, c, 2.0, 3.0)


@pytest.mark.parametrize("target", [pytest.param(GPU, marks=needs_gpu)], ids=str)
@pytest.mark.parametrize("sizes", [(2048, 2304, 1024), (2047, 2305, 1021), (2050, 2302, 1020)])
def test_many_waves_in_all_four_layouts_repeat_bit_for_bit(target, sizes):
    m, n, k = sizes
    for a in (normal((m, k), mx.bfloat16), normal((k, m), mx.bfloat16).T):
        for b in (normal((k, n), mx.bfloat16), normal((n, k), mx.bfloat16).T):
            with target.kit():
                first, *repeats = (sk.matmul(a, b) for _ in range(5))
            assert_product(first, a, b)
            assert all(mx.array_equal(first, repeat) for repeat in repeats)


@pytest.mark.parametrize(("m", "n", "k"), [(20, 0, 300), (0, 20, 300), (20, 20, 0)])
def test_an_empty_product_never_reaches_mlxs_own(m, n, k):
    """On the CPU that corrupts the heap, if an operand is strided."""
    x, w = mx.ones((m, k + 8))[:, 8:], mx.ones((n, k + 8))[:, 8:]
    for result in (sk.linear(x, w), sk.matmul(x, w.T, epilogue=mx.abs), sk.linear(x, w, w.sum(1))):
        mx.export_to_dot(graph := io.StringIO(), result)
        assert not re.search("Matmul|AddMM", graph.getvalue())
        assert result.shape == (m, n) and not result.any()
    assert not mx.grad(lambda x: sk.linear(x, w).sum())(x).any()


def test_sorted_experts_with_no_inputs_give_their_biases():
    w, w_down, bias = mx.ones((2, 3, 0)), mx.ones((2, 1, 3)), mx.array([[5.0], [7.0]])
    indices = mx.tile(mx.array([1, 0]), (40, 1))
    result = sk.moe(mx.ones((40, 0)), w, w, w_down, indices, biases=(None, None, bias))
    assert result.tolist() == [[[7], [5]]] * 40
