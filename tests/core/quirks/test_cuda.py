"""On CUDA, MLX's products mishandle some strides and narrow float32. Here the CPU stands in."""

import functools
import math

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.families.attention import stock
from mlx_steelkit.sim.buffers import View
from tests.support.attention_cases import on_stock
from tests.support.harness import f64, needs_gpu, normal
from tests.support.layouts import stored
from tests.support.transform_cases import EVERY
from tests.support.transforms import whole_numbers


def test_on_cuda_mlxs_gradient_meets_only_contiguous_arrays(monkeypatch):
    met = []

    def attend(*factors, **_):
        def vjp(primals, cotangent, _):
            met.extend([*primals, cotangent])
            return primals

        ruled = mx.custom_function(lambda q, k, v: q + 0)
        ruled.vjp(vjp)
        return ruled(*factors)

    monkeypatch.setattr(stock, "on_cuda", lambda: True)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attend)
    x = normal((1, 16, 2, 64), mx.float16).swapaxes(1, 2)
    with sk.policy("stock"), mx.stream(mx.cpu):
        mx.vjp(lambda *xs: sk.scaled_dot_product_attention(*xs, scale=1), [x] * 3, [x])
    assert [memoryview(each).c_contiguous for each in (x, *met)] == [False, *[True] * 4]


@pytest.fixture
def as_on_cuda(monkeypatch):
    for module in ("core.quirks.cuda", "families.gemm.stock"):
        monkeypatch.setattr(f"mlx_steelkit.{module}.on_cuda", lambda: True)
    with mx.stream(mx.cpu), on_stock():
        yield


def has_plain_strides(x):
    """Those of axes of length 1 too."""
    return View.of(x).strides == tuple(math.prod(x.shape[i + 1 :]) for i in range(x.ndim))


@pytest.mark.usefixtures("as_on_cuda")
@pytest.mark.parametrize("layout", ["transposed", "batch inside", "odd offset", "broadcast"])
@pytest.mark.parametrize("case", ["gather both", "affine", "affine epilogue", "gated sorted lora"])
def test_on_cuda_gathers_and_quantized_products_meet_only_packed_weights(case, layout, monkeypatch):
    met = []

    def noted(product, count, a, *rest, **options):
        met.extend(x for x in rest[:count] if isinstance(x, mx.array))
        return product(a, *rest, **options)

    for name, count in (("gather_mm", 1), ("gather_qmm", 3), ("quantized_matmul", 3)):
        monkeypatch.setattr(mx, name, functools.partial(noted, getattr(mx, name), count))
    EVERY[case].kit(*(stored(x, layout) for x in whole_numbers(EVERY[case].shapes)))
    assert met and all(map(has_plain_strides, met))


@pytest.mark.parametrize("case", ["segmented", "gather sorted"])
@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
@pytest.mark.parametrize("where", ["as on CUDA", pytest.param("gpu", marks=needs_gpu)])
def test_float32_keeps_its_range_in_grouped_products(where, size, case, request, monkeypatch):
    def narrowing(product, a, b, *rest, **options):
        return product(*(x.astype(mx.float16).astype(x.dtype) for x in (a, b)), *rest, **options)

    if where != "gpu":
        request.getfixturevalue("as_on_cuda")
        for name in ("segmented_mm", "gather_mm"):
            monkeypatch.setattr(mx, name, functools.partial(narrowing, getattr(mx, name)))
    kit, plain, shapes, _ = EVERY[case]
    a, b = (x * size for x in whole_numbers(shapes))
    with on_stock():
        found = f64(kit(a, b))
    with mx.stream(mx.cpu):
        np.testing.assert_array_equal(found, f64(plain(a, b)))
