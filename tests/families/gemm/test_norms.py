"""A norm before a product, and several layers on one input."""

import functools
import itertools
import math
from dataclasses import replace
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given as drawn
from hypothesis import strategies as st

import mlx_steelkit as sk
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.quantized import FORMATS, Format
from mlx_steelkit.core.schedule import Schedule, Tile
from mlx_steelkit.families.gemm import examples, stock
from mlx_steelkit.families.gemm.linears import ops
from mlx_steelkit.families.gemm.linears.family import SeveralProducts
from mlx_steelkit.families.gemm.problem import Norm
from mlx_steelkit.runtime import budget, tuning
from mlx_steelkit.runtime.check import check, first_failure
from mlx_steelkit.runtime.plan import Plan, footprint
from mlx_steelkit.runtime.registry import family_of
from tests.support import transforms
from tests.support.formats import exact_weight
from tests.support.harness import (
    UNIT_ROUNDOFF,
    Target,
    assert_within,
    f64,
    needs_gpu,
    normal,
    on,
    seeded,
)
from tests.support.layouts import stored
from tests.support.machines import a_mac, clock, edited_header, kit_wins

EPS = 1e-5
Q4, Q3, MXFP4, NVFP4 = (
    Format(*each)
    for each in (("affine", 4, 64), ("affine", 3, 32), ("mxfp4", 4, 32), ("nvfp4", 4, 16))
)
STEEL, NAX = Target("m3-max"), Target("m5-max")
sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)


def weight(n, k, dtype, format=None, seed=0):
    """And its values, which are exact in every dtype."""
    if format is None:
        return (w := normal((n, k), dtype, seed + 1)), f64(w)
    coded = exact_weight(format, (n, k), seed, global_scale=format == NVFP4)
    return coded.quantized(dtype), coded.values


def normalized(x, scale, eps=EPS):
    x = f64(x)
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * (1 if scale is None else f64(scale))


def assert_layer(result, rows, values, bias=None, roundings=0):
    """`roundings` of the normalized rows are allowed, besides float32 sums and the result's own."""
    exact = rows @ values.T + (0 if bias is None else f64(bias))
    unit, sizes = UNIT_ROUNDOFF[result.dtype], abs(rows) @ abs(values.T)
    summing = (rows.shape[-1] + 32) * 2.0**-23 * sizes
    rounding = roundings * 4 * max(unit, 2.0**-10) * np.sqrt(rows**2 @ values.T**2)
    assert_within(result, exact, summing + rounding + unit * abs(exact) + 2.0**-24)


def roundings(plan):
    """The steel loops round nothing. MLX's own norm rounds twice."""
    return 2 if "norm" not in plan.problem.extras else int(plan.layer != "steel")


# A target, a format, rows, and the loop that they get.
LOOPS = [
    (STEEL, Q4, 1, "gemv"),
    (STEEL, None, 19, "fragments"),
    (NAX, None, 19, "thin"),
    (NAX, Q4, 19, "decoded"),
]
each_loop = pytest.mark.parametrize(("target", "format", "rows", "loop"), LOOPS, ids=str)


@each_loop
@pytest.mark.parametrize(
    ("size", "scale_size"), [(1, 1), (1e4, 1), (1e4, 40), (1e-6, 1), (1e-4, 1e-3)]
)
def test_float16_keeps_its_range(target, format, rows, loop, size, scale_size):
    """The squares, or x times the norm's weight, would leave float16 at these sizes."""
    x = (size * normal((rows, 192), mx.float32)).astype(mx.float16)
    scale = (scale_size * normal((192,), mx.float32, 5)).astype(mx.float16)
    w, values = weight(37, 192, mx.float16, format)
    with target.kit() as plans:
        y = sk.linear(x, w, norm=(scale, 1e-20))
    assert [(plan.loop, plan.problem.extras) for plan in plans] == [(loop, ["norm"])]
    assert_layer(y, normalized(x, scale, 1e-20), values, roundings=roundings(plans[0]))


@each_loop
@pytest.mark.parametrize("layout", ["transposed", "odd offset", "stepped", "reversed", "broadcast"])
def test_any_strides(target, format, rows, loop, layout):
    x, scale = (stored(normal(x, mx.float16), layout) for x in ((rows, 192), (192,)))
    w, values = weight(37, 192, mx.float16, format)
    with target.kit() as plans:
        y = sk.linear(x, w, norm=(scale, 1e-20))
    assert_layer(y, normalized(x, scale, 1e-20), values, roundings=roundings(plans[0]))


@each_loop
def test_a_row_of_nan_spoils_no_other(target, format, rows, loop):
    x, w = normal((rows, 192), mx.float16), weight(37, 192, mx.float16, format)[0]
    x[-1, 5] = math.nan
    with target.kit():
        y = sk.linear(x, w, norm=(mx.ones(192, mx.float16), 1e-20))
    assert mx.isnan(y[-1]).all() and mx.isfinite(y[:-1]).all()


def run_linears(target, shape, widths, formats, dtype=mx.bfloat16, norm="weighted"):
    """Checks the results, and returns the plans. The second layer has no bias."""
    k = shape[-1]
    x, scale = normal(shape, dtype), normal((k,), dtype, 5) if norm == "weighted" else None
    made = [weight(n, k, dtype, formats[i % len(formats)], i) for i, n in enumerate(widths)]
    biases = [None if i == 1 else normal((n,), dtype, i) for i, n in enumerate(widths)]
    with target.kit() as plans:
        results = sk.linears(x, [w for w, _ in made], biases, norm=norm and (scale, EPS))
    rows = normalized(x, scale) if norm else f64(x)
    for y, (_, values), bias in zip(results, made, biases, strict=True):
        assert y.dtype == dtype
        assert_layer(y, rows, values, bias, roundings(plans[0]) if norm else 0)
    return plans


@pytest.mark.parametrize(
    ("target", "shape", "format", "dtype", "norm", "loop"),
    [
        (STEEL, (1, 1, 576), Q4, mx.bfloat16, "weighted", "gemv"),
        sweep(STEEL, (1, 1152), Format("affine", 1, 32), mx.float16, "weighted", "gemv"),
        sweep(STEEL, (1, 1152), Format("affine", 2, 64), mx.bfloat16, "weighted", "gemv"),
        sweep(NAX, (7, 96), Q3, mx.float32, "weighted", "decoded"),
        sweep(STEEL, (3,), None, mx.float32, "weighted", "gemv"),
        sweep(STEEL, (2, 3, 64), NVFP4, mx.float16, "plain", "fragments"),
        sweep(STEEL, (31, 96), Q3, mx.float32, None, "fragments"),
        sweep(STEEL, (13, 77), None, mx.bfloat16, "plain", "gemv"),
        sweep(NAX, (2, 9, 301), None, mx.bfloat16, "weighted", "thin"),
        sweep(Target("m5-max", "m1-m4"), (32, 80), NVFP4, mx.bfloat16, "weighted", "decoded"),
    ],
    ids=str,
)
def test_three_layers_take_one_launch(target, shape, format, dtype, norm, loop):
    (plan,) = run_linears(target, shape, (40, 7, 17), [format], dtype, norm)
    assert (plan.op, plan.loop, len(plan.kernels)) == ("linears", loop, 1)


@pytest.mark.sweep
@on("m3-max", "m5-max")
@pytest.mark.parametrize("format", [None, Q4], ids=str)
def test_any_few_rows_widths_and_depth(target, format):
    widths = st.lists(st.integers(1, 90), min_size=3, max_size=3)

    @seeded(f"{target} {format}")
    @drawn(st.just(1) | st.integers(1, 32), widths, st.integers(1, 20))
    def holds(rows, widths, steps):
        (plan,) = run_linears(target, (rows, 64 * steps), widths, [format])
        assert plan.layer != "stock"

    holds()


@pytest.mark.parametrize("rows", [1, 2, 5, 13, 32, 40])
@pytest.mark.parametrize(("format", "k"), [(None, 2373), (None, 2376), (Q4, 2368)], ids=str)
@pytest.mark.parametrize("target", [pytest.param(Target("gpu"), marks=needs_gpu)], ids=str)
def test_on_the_gpu(target, format, k, rows):
    is_one = rows <= 32
    for dtype in target.dtypes:
        plans = run_linears(target, (rows, k), (264, 72, 75), [format], dtype)
        assert len(plans) == (1 if is_one else 3)

        # A slice at an odd offset cannot be read in aligned runs.
        x, scale = normal((rows, k), dtype), normal((k + 1,), dtype, 5)[1 if is_one else 0 :][:k]
        w, values = weight(75, k, dtype, format)
        with target.kit() as plans:
            y = sk.linear(x, w, norm=(scale, EPS))
            up = sk.gated_linear(x, w, w, activation=lambda _, up: up, norm=(scale, EPS))
        for result, plan in zip((y, up), plans, strict=True):
            assert plan.layer != "stock" and (plan.problem.norm is not None) == is_one
            assert_layer(result, normalized(x, scale), values, roundings=roundings(plan))


@pytest.mark.parametrize("target", [pytest.param(Target("gpu"), marks=needs_gpu)], ids=str)
@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize("format", [None, Q4], ids=str)
def test_rows_keep_their_range_on_the_gpu(target, format, rows):
    """Their sizes differ, and the last is NaN."""
    for dtype, size, scale_size in (
        (mx.float16, 1e4, 40),
        (mx.float16, 1e-4, 1e-3),
        (mx.bfloat16, 1e15, 1e5),
    ):
        sizes = size / mx.arange(1, rows + 2)[:, None]
        x = (sizes * normal((rows + 1, 192), mx.float32)).astype(dtype)
        x[-1, 5] = math.nan
        scale = (scale_size * normal((192,), mx.float32, 5)).astype(dtype)
        w, values = weight(37, 192, dtype, format)
        with target.kit() as plans:
            y = sk.linear(x, w, norm=(scale, 1e-20))
        assert plans[0].problem.norm and mx.isnan(y[-1]).all()
        assert_layer(y[:-1], normalized(x[:-1], scale, 1e-20), values, roundings=1)


def blank(n, k, format=None, dtype=mx.bfloat16):
    if format is None:
        return mx.zeros((n, k), dtype)
    mode, bits, group = format
    scales = mx.zeros((n, k // group), dtype if format.is_affine else mx.uint8)
    words = mx.zeros((n, k * bits // 32), mx.uint32)
    return sk.Quantized(words, scales, scales if format.is_affine else None, group, bits, mode)


def planned(chip, function, *arguments, **options):
    with sk.policy("kit"):
        return sk.explain(function, *arguments, chip=chip, macos=None, **options)


@pytest.mark.parametrize("chip", ["m1", "m3-max", "m5-max", "h100"])
@pytest.mark.parametrize("format", [None, *FORMATS[::4], MXFP4, NVFP4], ids=str)
def test_up_to_32_rows_every_call_is_one_launch(chip, format):
    other = mx.bfloat16 if chip == "h100" else mx.float32
    for rows, k, dtype in (
        *((rows, 4096, mx.float16) for rows in (1, 2, 4, 5, 16, 17, 32)),
        *((rows, 3 * format.group if format else 77, other) for rows in (1, 9, 32)),
    ):
        x, w, bias = mx.zeros((rows, k), dtype), blank(64, k, format, dtype), mx.zeros(64, dtype)
        norm = (mx.ones(k, dtype), EPS)
        for call in (
            (sk.linear, x, w),
            (sk.gated_linear, x, w, w),
            (sk.linears, x, [w] * 3, [bias] * 3),
        ):
            (plan,) = planned(chip, *call, norm=norm)
            assert plan.layer != "stock" and "norm" in plan.problem.extras and plan.parts == 1


@pytest.mark.parametrize(
    ("chip", "rows", "formats", "expected"),
    [
        ("m3-max", 33, [Q4] * 3, ["linear"] * 3),
        ("m3-max", 1, [Q4, Q3, Q4], ["linears norm", "linear norm"]),
        ("m3-max", 1, [Q4] * 5, ["linears norm"] * 2),
        ("m3-max", 1, [None] * 6, ["linears norm"]),
        ("h100", 1, [None] * 3, ["linears norm"]),
        ("h100", 33, [None] * 3, ["linear"] * 3),
    ],
)
def test_what_shares_a_launch(chip, rows, formats, expected):
    x, weights = mx.zeros((rows, 128), mx.bfloat16), [blank(64, 128, each) for each in formats]
    plans = planned(chip, sk.linears, x, weights, norm=(x[0], EPS))
    assert [" ".join([plan.op, *plan.problem.extras]) for plan in plans] == expected
    assert all(plan.layer != "stock" and plan.source for plan in plans)


@pytest.mark.parametrize("rows", [3, 40])
@transforms.lazily
def test_results_keep_their_order_across_launches(target, rows):
    run_linears(target, (rows, 64), (9, 8, 7, 6, 5, 4, 3, 2, 1), [Q4, Q4, None], mx.float32)


@pytest.mark.parametrize("format", [Q4, sweep(None), sweep(NVFP4)], ids=str)
@pytest.mark.parametrize("has_scale", [True, sweep(False)])
def test_a_warm_call_finds_each_of_its_own_arrays(format, has_scale):
    """The results take shapes of their own, as in a fused graph."""
    shapes = (1, 2, 1, 16), (1, 1, 1, 32), (32,)
    with a_mac() as run, sk.policy("kit"):
        for seed in (0, 10, 20):
            x, scale = normal((1, 1, 128), mx.float16, seed), normal((128,), mx.float16, seed + 1)
            scale = scale if has_scale else None
            layers = [weight(32, 128, mx.float16, format, seed + i) for i in range(3)]
            biases = [None, normal((32,), mx.float16, seed + 2), None]
            with mock.patch.object(ops, "linear_call", wraps=ops.linear_call) as cold:
                found = ops.shaped(shapes, x, [w for w, _ in layers], biases, (scale, EPS))
            assert cold.called == (seed == 0) and tuple(y.shape for y in found) == shapes
            for y, (_, values), bias in zip(found, layers, biases, strict=True):
                assert_layer(y.reshape(1, 1, 32), normalized(x, scale), values, bias)
    assert len(run.launches) == 3


def test_no_weight_is_copied():
    x, w = (
        normal((1, 1, 576), mx.bfloat16),
        [weight(n, 576, mx.bfloat16, Q4)[0] for n in (40, 7, 17)],
    )
    biases = [mx.ones(40, mx.bfloat16), None, mx.ones(17, mx.bfloat16)]
    (plan,) = planned("m3-max", sk.linears, x, w, biases, norm=(x[0, 0], EPS))
    assert plan.kernels[0].packed == {"norm", "c0", "c2"}


@pytest.mark.sweep
def test_a_small_grid_still_covers_every_layer():
    """The first-use check gives such a plan three threadgroups, which each take several tiles."""
    family = SeveralProducts()
    plan = family.catalogue(replace(parse_chip("m3-max"), max_threadgroups=5))[0]
    assert "for_one_tile" not in plan.kernels[0].body
    assert check(plan, sk.sim.Run()) is None
    assert first_failure(family.random_cases(plan), sk.sim.Run()) is None


def _quantized(w):
    return mx.quantize(mx.stop_gradient(mx.round(3 * w)), 32, 4)


def _with_scales(w, library):
    packed, scales, biases = _quantized(w)
    scales = scales * w[:, :1]  # so that the derivative passes through them
    if library is sk:
        return sk.Quantized(packed, scales, biases, 32, 4)
    codes = mx.stop_gradient(mx.dequantize(packed, mx.ones(scales.shape), 0 * biases, 32, 4))
    return codes * scales + biases


def _norm(x, scale):
    return x * mx.rsqrt(x.square().mean(-1, keepdims=True) + EPS) * scale


def _side_by_side(results):
    return mx.concatenate(results, -1)


# The kit's call, and plain MLX's. Each takes x, the norm's weight, two weights and a bias.
CALLS = {
    "linear": (
        lambda x, g, u, v, c: sk.linear(x, u + v, c, norm=(g, EPS)),
        lambda x, g, u, v, c: _norm(x, g) @ (u + v).T + c,
    ),
    "epilogue and lora": (
        lambda x, g, u, v, c: sk.linear(
            x, u, lora=(x[..., :2], v.T[:2]), epilogue=lambda y: mx.tanh(y * c), norm=(g, EPS)
        ),
        lambda x, g, u, v, c: mx.tanh((_norm(x, g) @ u.T + x[..., :2] @ v.T[:2]) * c),
    ),
    "gated": (
        lambda x, g, u, v, c: sk.gated_linear(x * g, u, v, up_bias=c, norm=(None, EPS)),
        lambda x, g, u, v, c: nn.silu(_norm(x * g, 1) @ u.T) * (_norm(x * g, 1) @ v.T + c),
    ),
    "linears": (
        lambda x, g, u, v, c: _side_by_side(sk.linears(x, [u, v[:3]], [c, None], norm=(g, EPS))),
        lambda x, g, u, v, c: _side_by_side([_norm(x, g) @ u.T + c, _norm(x, g) @ v[:3].T]),
    ),
    "one of linears": (
        lambda x, g, u, v, c: sk.linears(x * g, [u, u + v], [None, c])[1],
        lambda x, g, u, v, c: (x * g) @ (u + v).T + c,
    ),
    "quantized linears": (
        lambda x, g, u, v, c: _side_by_side(
            sk.linears(x, [_with_scales(w, sk) for w in (u, v)], [c, c], norm=(g, EPS))
        ),
        lambda x, g, u, v, c: _side_by_side(
            [_norm(x, g) @ _with_scales(w, mx).T + c for w in (u, v)]
        ),
    ),
}
SHAPES = ((2, 3, 32), (32,), (5, 32), (5, 32), (5,))


def _mapped(place):
    def transform(function):
        def run(*arrays):
            arrays = [mx.stack([x, 2 - x], -1) if i == place else x for i, x in enumerate(arrays)]
            axes = tuple(-1 if i == place else None for i in range(len(arrays)))
            return [mx.vmap(function, axes)(*arrays)]

        return run

    return transform


TRANSFORMS = {
    **transforms.TRANSFORMS,
    "compile": lambda f: lambda *xs: [mx.compile(f)(*xs)],
    "compiled grad": lambda f: mx.compile(transforms.gradient(f)),
    **{f"vmap {place}": _mapped(place) for place in (0, 1, 4)},
    "grad of vmap": lambda f: transforms.gradient(lambda *xs: _mapped(0)(f)(*xs)[0]),
}


def _transformed():
    for name, transform in itertools.product(CALLS, TRANSFORMS):
        # MLX compiles a graph with the C++ compiler, which takes seconds.
        is_slow = "compile" in transform and (name, transform) != ("linear", "compile")
        for route, target in (("kit", transforms.LAZY), ("stock", transforms.STOCK)):
            case = sweep if is_slow else pytest.param
            yield case(target, name, transform, id=f"{name}-{transform}-{route}")


@pytest.mark.parametrize(("target", "name", "transform"), list(_transformed()))
def test_transforms(target, name, transform):
    kit, plain = map(TRANSFORMS[transform], CALLS[name])
    arrays = [0.3 * normal(shape, mx.float32, i) for i, shape in enumerate(SHAPES)]
    with target.kit() as plans:
        mx.eval(results := kit(*arrays))
    with mx.stream(mx.cpu):
        for result, wanted in zip(results, plain(*arrays), strict=True):
            assert_within(result, f64(wanted), 1e-4 * abs(f64(wanted)).max())
    if target is transforms.LAZY:
        assert plans[0].op == "linears" or plans[0].problem.norm


def test_codes_have_no_derivative():
    x, w = normal((2, 64), mx.float32), weight(8, 64, mx.float32, Q4)[0]

    def loss(packed):
        return sk.linears(x, [w, w._replace(packed=packed)], norm=(None, EPS))[1].sum()

    with transforms.LAZY.kit(), pytest.raises(ValueError, match="no derivative"):
        mx.grad(loss)(w.packed)


@transforms.lazily
def test_dtypes_promote_as_after_mlxs_norm(target):
    x, w = normal((2, 16), mx.bfloat16), normal((8, 16), mx.bfloat16)
    with target.kit():
        assert sk.linear(x, w, norm=(mx.ones(16), EPS)).dtype == mx.float32
        results = sk.linears(x, [w, w.astype(mx.float32), w], norm=[None, np.float32(EPS)])
    assert [y.dtype for y in results] == [mx.bfloat16, mx.float32, mx.bfloat16]


@transforms.lazily
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 16), (2, 0, 16), (2, 8, 0)])
def test_empty_arrays(target, m, n, k):
    x, w, norm = mx.ones((m, k)), mx.ones((n, k)), (mx.ones(k), EPS)
    with target.kit():
        results = [sk.linear(x, w, norm=norm), *sk.linears(x, [w, w], norm=norm)]
    assert all(y.shape == (m, n) and not y.any() for y in results)


@transforms.lazily
def test_experts_get_mlxs_norm(target):
    x, w, indices = (
        normal((3, 1, 16), mx.float32),
        normal((4, 8, 16), mx.float32),
        mx.array([3, 0, 3]),
    )
    with target.kit() as plans:
        y = sk.linear(x, w, indices=indices, norm=(None, EPS))
    assert plans[0].problem.norm is None
    assert_within(y, normalized(x, None) @ f64(w[indices]).swapaxes(1, 2), 1e-4)


X, W = mx.ones((2, 16)), mx.ones((8, 16))


@pytest.mark.parametrize("policy", ["stock", "kit"])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sk.linear(X, W, norm=X[0]), TypeError, r"\[linear\] norm must be a pair"),
        (lambda: sk.linear(X, W, norm=(EPS, X[0])), TypeError, r"norm\[0\] must be an mx.array"),
        (lambda: sk.linear(X, W, norm=(None, "1e-5")), TypeError, "eps, must be a number"),
        (lambda: sk.linear(X, W, norm=(None, X[0, 0])), TypeError, "eps, must be a number"),
        (lambda: sk.linear(X, W, norm=(None, -1)), ValueError, "not negative"),
        (lambda: sk.linear(X, W, norm=(None, math.nan)), ValueError, "must be finite"),
        (lambda: sk.gated_linear(X, W, W, norm=(X, EPS)), ValueError, r"norm\[0\] must be \(in,\)"),
        (lambda: sk.linear(X > 0, W, norm=(None, EPS)), ValueError, "x must be floating-point"),
        (lambda: sk.linears(X, W), TypeError, "weights must be a list"),
        (lambda: sk.linears(X, blank(8, 64, Q4)), TypeError, "weights must be a list"),
        (lambda: sk.linears(X, []), ValueError, "at least one"),
        (lambda: sk.linears([1], [W]), TypeError, "x must be an mx.array"),
        (lambda: sk.linears(X, [W, W], [None]), ValueError, "has 1 for 2"),
        (
            lambda: sk.linears(X, [W, W.T]),
            ValueError,
            r"\[linears\] with weights\[1\] as w, the last",
        ),
        (lambda: sk.linears(X, [None]), TypeError, r"weights\[0\] as w, w must be an mx.array"),
        (lambda: sk.linears(X, [W], [X[0]]), ValueError, "bias must broadcast"),
    ],
)
def test_bad_arguments(call, error, message, policy):
    with sk.policy(policy), pytest.raises(error, match=message):
        sk.explain(call, chip="m3-max")


def _on_a_mac(several):
    x, w = normal((1, 64), mx.bfloat16), normal((24, 64), mx.bfloat16)
    call = functools.partial(sk.linears, x, [w, w] if several else [w], norm=(x[0], EPS))
    assert_layer(call()[-1], normalized(x, x[0]), f64(w), roundings=2 * 4)
    return sk.explain(call)[0]


@pytest.mark.parametrize("several", [sweep(False), True])
def test_first_use_checks_and_times_the_kernel(several):
    with a_mac(checked=False), kit_wins():
        assert _on_a_mac(several).layer == "steel"


@pytest.mark.sweep
def test_stock_runs_where_it_is_faster():
    with a_mac(checked=False), clock(lambda name: 1 + name.startswith("kit")):
        assert "stock is faster" in _on_a_mac(True).reason


@pytest.mark.parametrize(
    ("header", "old", "new"),
    [
        sweep("gemm/prologues.h", "(total / float(K) + eps)", "(total / float(K - 32) + eps)"),
        sweep("gemm/prologues.h", "scales.at(i) :", "scales.at(i ? i : N - 1) :"),
        sweep("kernels/in_turn.h", "worker.group >= 0", "worker.group > 0"),
    ],
)
def test_first_use_catches_a_broken_kernel(header, old, new):
    with (
        a_mac(checked=False),
        edited_header(header, old, new),
        pytest.warns(sk.FallbackWarning, match="wrong result"),
    ):
        assert _on_a_mac("in_turn" in header).layer == "stock"


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("target", "format", "rows", "loop"), [*LOOPS, (STEEL, Q3, 7, "")], ids=str
)
def test_gated_kernels_pass_their_check(target, format, rows, loop):
    x, w = mx.zeros((rows, 192), mx.bfloat16), blank(37, 192, format)
    (plan,) = planned(target.name, sk.gated_linear, x, w, w, norm=(x[0], EPS))
    assert plan.problem.norm and check(plan, sk.sim.Run(chip=target.name)) is None


def batched(chip, op, rows, format):
    """Its check has a batch of weights in every other case."""
    x = mx.zeros((2, rows, 128), mx.bfloat16)
    w = blank(24, 128, format)
    weights = {sk.linear: [w], sk.gated_linear: [w, w], sk.linears: [[w, w]]}[op]
    (plan,) = planned(chip, op, x, *weights, norm=(x[0, 0], EPS))
    assert "norm" in plan.problem.extras
    return plan


@pytest.mark.parametrize("format", [None, Q4], ids=str)
@pytest.mark.parametrize("op", [sk.linear, sk.gated_linear, sk.linears])
@pytest.mark.parametrize(
    ("chip", "layer"), [("m3-max", "steel"), ("m5-max", "nax"), ("h100", "hopper")]
)
def test_the_judges_of_a_batched_norm_tell_right_from_wrong(chip, layer, op, format):
    """Stock's float32 results stand in for a kernel's, so this covers every layer anywhere."""
    plan = batched(chip, op, 4, format)
    family = family_of(plan.problem)
    cases = list(itertools.islice(family.cases(plan, None), 2))
    assert plan.layer == layer
    for case in (*cases, *family.random_cases(cases[1].plan)):
        problem = case.plan.problem
        members = getattr(problem, "members", [problem])
        operands = problem.split(case.operands) if op is sk.linears else [case.operands]
        right = list(map(in_float32, members, operands))
        for results, is_right in ((right, True), ([y[::-1] for y in right], False)):
            assert (case.count_wrong(results if op is sk.linears else results[0]) == 0) == is_right
    assert op is sk.linears or cases[1].plan.problem.operands()["b"].shape[0] == 2


def in_float32(problem, operands):
    with mx.stream(mx.cpu):
        dense, arrays = stock.densified(
            problem, dict(zip(problem.operands(), operands, strict=True))
        )
        sums = stock.sums(dense, arrays, mx.float32)
        return (problem.program.evaluate(sums, []) if problem.gated else sums[0]).astype(
            mx.bfloat16
        )


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("target", "rows"),
    [(STEEL, 1), (NAX, 4), pytest.param(Target("gpu"), 1, marks=needs_gpu)],
    ids=str,
)
@pytest.mark.parametrize("format", [None, Q4], ids=str)
def test_a_batched_norm_passes_its_check(target, rows, format):
    chip = None if target.name == "gpu" else target.name
    assert (
        check(batched(chip, sk.gated_linear, rows, format), chip and sk.sim.Run(chip=chip)) is None
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("format", "op", "tile"),
    [
        (Q4, "linear", (16, 1024, 4)),
        (Q4, "gated_linear", (8, 1024, 4)),
        (Q3, "linear", (16, 1024, 8)),
        (Format("affine", 1, 32), "linear", (16, 1024, 4)),
        (Format("affine", 6, 128), "linear", (8, 256, 8)),
        (Format("affine", 8, 64), "linear", (16, 512, 4)),
        (NVFP4, "linear", (16, 1024, 4)),
    ],
    ids=str,
)
def test_simdgroups_share_one_rows_norm(format, op, tile):
    """The check has edges along N and K, a batch, and every kind of stride."""
    problem = examples.problem(op, (2, 1, 37, 256), "bfloat16", format=format)
    schedule = Schedule("steel", "gemv", Tile(1, *tile[:2], 1, tile[2]))
    plan = Plan(replace(problem, norm=Norm(EPS)), parse_chip("m3-max"), schedule, "a test")
    assert "StagedGemvLoop" in plan.kernels[0].config
    assert check(plan, sk.sim.Run()) is None


def test_a_tuned_tile_serves_several_weights():
    family, chip = SeveralProducts(), parse_chip("m3-max")
    (usual,) = family.plans(family.example("linears", (1, 64, 128), "bfloat16", None), chip)
    tuned = family.neighbours(usual)[0]
    tuning.store(usual.problem, chip, tuned, {})
    x, weights = mx.zeros((1, 128), mx.bfloat16), [blank(n, 128) for n in (64, 16, 16)]
    (plan,) = planned("m3-max", sk.linears, x, weights, norm=(x[0], EPS))
    assert plan.schedule == tuned != usual.schedule
    assert not family.takes(plan.problem, chip, tuned._replace(parts=2))
    huge = tuned._replace(tile=tuned.tile._replace(bm=1024, bn=1024, bk=1024))
    assert "no small problem" in check(replace(plan, schedule=huge), sk.sim.Run()).message


def test_a_trial_fits_its_budget():
    family, chip = SeveralProducts(), parse_chip("m1")
    (plan,) = family.plans(family.example("linears", (1, 65536, 8192), "bfloat16", Q4), chip)
    (small,), _, _ = family.trial(plan, budget.most_work(chip))
    assert footprint(small.problem) <= budget.MEMORY / 4 and small.kernels == plan.kernels


OWN_PROLOGUE = """
#include <steelkit/gemm/fragment_loop.h>
#include <steelkit/gemm/gemv.h>
#include <steelkit/kernels/fused.h>
#include <steelkit/nax/thin_loop.h>
using namespace steelkit;

// (x + k) over the sum of the row's magnitudes.
struct Own {
  template <typename T, int N>
  Run<float, N> apply(Run<T, N> x, int k) const thread {
    Run<float, N> found;
    for (int i = 0; i < N; ++i) found.values[i] = x.at(i) + (k + i);
    return found;
  }
  float term(float x) const thread { return metal::abs(x); }
  float factor(float total, int) const thread { return 1 / total; }
};
using Weight = Layouts<Layout::RowMajor, Layout::ColumnMajor>;
"""


@pytest.mark.parametrize(
    ("loop", "tile"),
    [
        sweep("GemvLoop<half, Shape, Weight, Own>", "4, 8, 256, 1, 4"),
        sweep("FragmentLoop<half, Shape, Aligned<false, false, true>, Own>", "8, 16, 32, 1, 4"),
        sweep(
            "nax::ThinLoop<half, Shape, Weight, Aligned<false, false, false>, Own>",
            "16, 32, 64, 1, 4",
        ),
    ],
)
def test_a_prologue_of_ones_own_is_one_text_for_every_layer(loop, tile):
    source = f"""
        using Shape = TileShape<{tile}>;
        using Loop = {loop};
        const Product<half, 0> product = {{
            {{{{1}}, 1}}, {{{{x, 96, 1, 5, 96}}}}, {{{{{{w, 1, 96, 96, 11}}}}}}}};
        threadgroup Loop::Storage storage;
        const Worker worker = {{
            0, 1, int(simdgroup_index_in_threadgroup), int(thread_index_in_simdgroup)}};
        const Fused<Product<half, 0>, half, Shape, 4> wiring = {{product, out}};
        Loop::run(wiring, TransformNone(), storage, worker, Own());
    """
    x, w = normal((5, 96), mx.float16), normal((11, 96), mx.float16)
    with sk.simulate("m5-max"):
        (y,) = sk.kernel("own", ["x", "w"], ["out"], source, OWN_PROLOGUE)(
            inputs=[x, w],
            output_shapes=[(5, 11)],
            output_dtypes=[mx.float16],
            grid=(128, 1, 1),
            threadgroup=(128, 1, 1),
        )
    rows = (f64(x) + np.arange(96)) / abs(f64(x)).sum(-1, keepdims=True)
    assert_layer(y, rows, f64(w), roundings="nax" in loop)
