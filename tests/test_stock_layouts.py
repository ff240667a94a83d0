"""The stock route against float64, with operands and cotangents in every layout.

MLX picks kernels by strides, and some of them are wrong for some, so this matters most on a GPU.
"""

import functools
import math
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from attention_cases import LAYOUTS, PLAIN, WITH_LSE, arguments, on_stock, sized
from attention_reference import Reference
from transform_cases import EVERY
from transforms import whole_numbers

import mlx_steelkit as sk
from harness import f64, needs_gpu, normal
from mlx_steelkit.core.quirks.cuda import on_cuda
from mlx_steelkit.families.attention import stock
from mlx_steelkit.sim.buffers import View
from strategies import Operand

everywhere = pytest.mark.parametrize(
    "device", [pytest.param(mx.cpu, id="cpu"), pytest.param(mx.gpu, id="gpu", marks=needs_gpu)]
)

# On CUDA, MLX has a backward kernel only for a multiple of 128 queries.
TRAINING = sized(PLAIN, 2, 4, 2, 128, 128, causal=True)
PROBLEMS = {
    "causal": TRAINING,
    "ragged": replace(TRAINING, queries=37, keys=70, causal=False),
    "window": replace(TRAINING, window=40),
    "boolean mask": replace(TRAINING, mask="bool"),
    "added mask": replace(TRAINING, mask="bfloat16"),
    "sinks": replace(TRAINING, sinks=True),
    "decoding": replace(TRAINING, queries=1, keys=300),
    "unfused": sized(WITH_LSE, 2, 4, 2, 20, 33, softcap=3.0, statistics=False),
}
ATTENTION_LAYOUTS = LAYOUTS | {
    "shared by heads": lambda x: mx.broadcast_to(x[:, :1], x.shape),
    "one value": lambda x: mx.broadcast_to(x[0, 0, 0, 1], x.shape),
}


def assert_attention(given, cotangent, is_refused_alone):
    moved = [x for x in ("q", "k", "v", "mask", "sinks") if isinstance(given.get(x), mx.array)]
    moved = [role for role in moved if given[role].dtype != mx.bool_]

    def attend(*arrays):
        return sk.scaled_dot_product_attention(**given | dict(zip(moved, arrays, strict=True)))

    primals = [given[role] for role in moved]
    with on_stock() as plans:
        (result,), found = mx.vjp(attend, primals, [cotangent])
        mx.eval(result, found)
        reference = Reference(**given, plans=plans)
        if is_refused_alone:
            with pytest.raises(RuntimeError, match="STRIDES"):
                mx.eval(attend(*primals))
        else:
            reference.check(attend(*primals))
    reference.check(result)
    expected = reference.gradients(cotangent, reference.deltas(cotangent, out=result))
    for role, gradient in zip(moved, found, strict=True):
        expected[role].rounded(gradient.dtype).check(gradient)
        # The bounds above allow for the worst case, which is far from the usual one.
        exact = expected[role].exact
        assert np.linalg.norm(f64(gradient) - exact) <= 0.1 * max(np.linalg.norm(exact), 30), role


@pytest.mark.parametrize("roles", ["cotangent", "q", "k v mask"])
@pytest.mark.parametrize("layout", ATTENTION_LAYOUTS)
@pytest.mark.parametrize("name", PROBLEMS)
@everywhere
def test_attention(device, name, layout, roles):
    problem = PROBLEMS[name]
    if device == mx.cpu:  # where no size picks another kernel
        problem = replace(problem, queries=min(problem.queries, 12), keys=12)
    with mx.stream(device):
        given = arguments(problem)
        given["cotangent"] = normal(given["q"].shape, given["q"].dtype, 9)
        for role in roles.split():
            if isinstance(given.get(role), mx.array):
                given[role] = ATTENTION_LAYOUTS[layout](given[role])
        cotangent = given.pop("cotangent")
        # Only a copy of every cache could spare cuDNN a reversed one, which it refuses.
        takes_cudnn = on_cuda() and name not in ("decoding", "unfused")
        assert_attention(given, cotangent, takes_cudnn and (layout, roles[0]) == ("reversed", "k"))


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


def stored(x, layout):
    """`x` in other strides. A broadcast repeats its first row.

    On CUDA, MLX's quantized kernels fault on a contiguous vector that is not aligned.
    """
    axes = tuple(range(x.ndim))
    order, step, offset = {
        "contiguous": (axes, 1, 0),
        "transposed": (axes[:-2] + axes[-2:][::-1], 1, 0),
        "batch inside": (axes[::-1], 1, 0),
        "odd offset": (axes, 1, 8 if x.ndim == 1 and on_cuda() else 1),
        "stepped": (axes, 2, 0),
        "reversed": (axes, -1, 0),
        "broadcast": (axes, 1, 0),
    }[layout]
    if layout == "broadcast" and x.ndim:
        return mx.broadcast_to(x[:1], x.shape)
    values = np.flip(f64(x), axes if step < 0 else ()).astype(np.float32)
    return Operand(x.shape, x.dtype, order, (step,) * x.ndim, offset, 0).holding(values)


@pytest.mark.parametrize("case", EVERY)
@everywhere
def test_products(device, case):
    """Whole numbers, so that float32 gives the exact results, as float64 would."""
    kit, plain, shapes, slack = EVERY[case]
    usual = whole_numbers(shapes, dtype=mx.float16)
    with mx.stream(mx.cpu):
        usual += whole_numbers([plain(*(x.astype(mx.float32) for x in usual)).shape], 1, mx.float16)
    wrong = []
    for layout in ("transposed", "batch inside", "odd offset", "stepped", "reversed", "broadcast"):
        for of_operands, of_cotangent in ((layout, "contiguous"), ("contiguous", layout)):
            with mx.stream(device), on_stock() as plans:
                arrays = [stored(x, of_operands) for x in usual[:-1]]
                cotangent = stored(usual[-1], of_cotangent)
                results, gradients = mx.vjp(kit, arrays, [cotangent])
                found = [f64(x) for x in (kit(*arrays), *results, *gradients)]
            assert {plan.layer for plan in plans} == {"stock"}
            with mx.stream(mx.cpu):
                *wide, seed = (mx.array(f64(x), mx.float32) for x in (*arrays, cotangent))
                results, gradients = mx.vjp(plain, wide, [seed])
                expected = [f64(x) for x in (*results, *results, *gradients)]
            for i, (x, wanted) in enumerate(zip(found, expected, strict=True)):
                assert x.shape == wanted.shape
                if not (abs(x - wanted) <= slack * abs(wanted).max(initial=0)).all():
                    wrong.append(f"array {i}: operands {of_operands}, cotangent {of_cotangent}")
    assert not wrong, "; ".join(wrong)


@pytest.fixture
def as_on_cuda(monkeypatch):
    for module in ("cuda_faults", "stock"):
        monkeypatch.setattr(f"mlx_steelkit.runtime.{module}.on_cuda", lambda: True)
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
