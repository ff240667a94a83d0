"""The row-wise kernels against float64."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_steelkit as sk
from mlx_steelkit.families.rowwise.family import RowwiseKernels
from mlx_steelkit.families.rowwise.rope import Rope
from mlx_steelkit.families.rowwise.top_k import TopK
from mlx_steelkit.families.rowwise.weighted_sum import WeightedSum
from mlx_steelkit.runtime import check, routing
from mlx_steelkit.runtime.binder import executor
from tests.support.harness import UNIT_ROUNDOFF, Target, assert_within, f64, normal, on, seeded
from tests.support.layouts import stored

LAYOUTS = st.sampled_from(
    ["contiguous", "transposed", "batch inside", "odd offset", "stepped", "reversed", "broadcast"]
)
SIZES = st.tuples(*[st.integers(1, most) for most in (3, 3, 9, 9)])
TOKENS = st.tuples(st.integers(1, 3), st.integers(1, 3))
SEEDS = st.integers(0, 2**16)


def launched(target, form, *arrays):
    with target.kit() as plans:
        mx.eval(results := form(*arrays))
    assert [plan.kernel for plan in plans] == [form.op]
    return results


def rounding(exact, dtype):
    return UNIT_ROUNDOFF[dtype] * abs(exact) + (2.0**-25 if dtype == mx.float16 else 0)


def rotated(form, x, weight, offset, freqs):
    """And the bound on its error in float32, where an angle is good to a few units of its own."""
    x, pairs = f64(x), np.arange(form.dims // 2)
    if weight is not None:
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + form.eps) * f64(weight)
    frequencies = 1 / f64(freqs) if form.base is None else form.base ** (-pairs / len(pairs))
    positions = np.array(offset).reshape(-1, 1, 1, 1) + np.arange(x.shape[2])[:, None]
    angles = form.scale * positions * frequencies
    first, second = (2 * pairs, 2 * pairs + 1) if form.traditional else (pairs, pairs + len(pairs))
    turned = (x[..., first] + 1j * x[..., second]) * form.mscale * np.exp(1j * angles)
    bound = 2.0**-20 * abs(x)
    x[..., first], x[..., second] = turned.real, turned.imag
    drift = abs(angles) * (4 + abs(np.log2(frequencies))) * 2.0**-23
    bound[..., first] = bound[..., second] = abs(turned) * (2.0**-20 + drift)
    return x, bound


ROPES = {
    "qwen3": (Rope(128, 128, False, 1e6, 1.0, 1e-6), mx.bfloat16),
    "llama3": (Rope(64, 64, False, None, 1.0), mx.float16),
    "yarn": (Rope(64, 64, False, None, 1.0, None, 1.34375), mx.bfloat16),
    "partial": (Rope(80, 36, False, 1e4, 0.25, 1e-5, 1.25), mx.float32),
    "traditional": (Rope(200, 70, True, None, 0.5, 0.0), mx.float32),
    "one pair": (Rope(2, 2, True, 10.0, 1.0, 1e-5), mx.bfloat16),
}


@pytest.mark.sweep(keep=["partial"])
@on("m3-max")
@pytest.mark.parametrize("name", ROPES)
def test_rope(target, name):
    form, dtype = ROPES[name]

    @seeded(name)
    @given(SIZES, st.sampled_from([1, 300, 10**5]), LAYOUTS, SEEDS)
    def agrees(sizes, longest, layout, seed):
        (batch, length, *heads), random = sizes, np.random.default_rng(seed)
        q, k = (normal((batch, n, length, form.head_dim), dtype, seed + n) for n in heads)
        named = {
            "q": q,
            "k": k[::-1],
            "q_norm": normal((form.head_dim,), dtype, 1),
            "k_norm": normal((form.head_dim,), dtype, 2),
            "offset": mx.array(random.integers(-3, longest, (batch,) * (seed % 2), np.int32)),
            "freqs": mx.array(10 ** random.uniform(0, 5, form.dims // 2), mx.float32),
        }
        named = {role: stored(named[role], layout) for role in form.roles}
        for side, found in zip("qk", launched(target, form, *named.values()), strict=True):
            others = named.get(f"{side}_norm"), named["offset"], named.get("freqs")
            exact, bound = rotated(form, named[side], *others)
            assert_within(found, exact, bound + rounding(abs(exact) + bound, dtype))

    agrees()


def softmax(x):
    x = np.exp(x - x.max(-1, keepdims=True))
    return x / x.sum(-1, keepdims=True)


def chosen(form, scores):
    """NumPy's stable sort puts NaN last too."""
    order = np.argsort(-scores if form.descending else scores, kind="stable")
    return order[..., : form.k] if form.descending else order[..., -form.k :]


ROUTERS = {
    "qwen3": (TopK(128, 8, True, False, "Normalized"), mx.bfloat16),
    "mixtral": (TopK(32, 2, False, True, "Softmax"), mx.float16),
    "qwen2": (TopK(64, 4, True, True, "AsTheyAre"), mx.float32),
    "deepseek": (TopK(256, 8, False, True, "Normalized", True), mx.float32),
    "widest": (TopK(1024, 32, False, False, "Softmax"), mx.float32),
}


@pytest.mark.sweep(keep=["qwen3"])
@on("m3-max")
@pytest.mark.parametrize("name", ROUTERS)
def test_top_k(target, name):
    form, dtype = ROUTERS[name]

    @seeded(name)
    @given(TOKENS, st.integers(form.k, form.capacity), LAYOUTS, SEEDS)
    def agrees(tokens, experts, layout, seed):
        x = stored(mx.round(8 * normal((*tokens, experts), dtype, seed)) / 8, layout)  # many tie
        values = [stored(abs(normal(x.shape, dtype)), layout)] * form.has_values
        indices, weights = launched(target, form, x, *values)
        scores = softmax(f64(x)) if form.softmax_first else f64(x)
        assert indices.tolist() == chosen(form, scores).tolist()
        exact = np.take_along_axis(f64(*values) if values else scores, np.array(indices), -1)
        if form.weights != "AsTheyAre":
            exact = (
                softmax(exact) if form.weights == "Softmax" else exact / exact.sum(-1)[..., None]
            )
        # Probabilities are rounded before they are compared: each weight's own, and its sum's.
        roundings = 3 if form.softmax_first else 1
        assert_within(weights, exact, 2.0**-19 * exact + roundings * rounding(exact, dtype))

    agrees()


@pytest.mark.sweep(keep=["True"])
@on("m3-max")
@pytest.mark.parametrize("descending", [False, True])
def test_top_k_orders_special_values_as_a_sort_does(target, descending):
    special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-30, -1e-30, 3e38, -3e38]
    scores = np.random.default_rng(0).choice(special, (1, 30, 37)).astype(np.float32)
    scores[0, :3] = np.array([[np.nan], [-np.inf], [-0.0]])
    form = TopK(64, 32, False, descending, "AsTheyAre")
    indices, weights = launched(target, form, mx.array(scores))
    np.testing.assert_array_equal(np.array(indices), chosen(form, scores))
    np.testing.assert_array_equal(f64(weights), np.take_along_axis(scores, np.array(indices), -1))


@on("m3-max")
def test_probabilities_that_round_alike_tie(target):
    """The first scores are the highest, but not by enough to show in bfloat16."""
    form, dtype = ROUTERS["qwen3"]
    x = (-(2.0**-20) * mx.arange(128))[None, None].astype(dtype)
    assert launched(target, form, x)[0].tolist() == [[list(range(120, 128))]]


@on("m3-max")
def test_a_row_with_no_probabilities_still_names_experts(target):
    form, dtype = ROUTERS["qwen3"]
    x = normal((3, 100), dtype)
    x[0, 5], x[1, 7], x[2] = mx.nan, mx.inf, -mx.inf
    indices, weights = launched(target, form, x[None])
    assert indices[0].tolist() == [list(range(92, 100))] * 3 and mx.isnan(weights).all()


SUMS = {
    "qwen3": (WeightedSum(8, True), mx.bfloat16, mx.bfloat16),
    "deepseek": (WeightedSum(3, False), mx.float16, mx.float32),
    "float32": (WeightedSum(2, True), mx.float32, mx.float32),
}


@pytest.mark.sweep(keep=["qwen3"])
@on("m3-max")
@pytest.mark.parametrize("name", SUMS)
def test_weighted_sum(target, name):
    form, dtype, weights_dtype = SUMS[name]

    @seeded(name)
    @given(TOKENS, st.sampled_from([1, 3, 128, 300]), LAYOUTS, SEEDS)
    def agrees(tokens, width, layout, seed):
        shapes = (*tokens, form.k, width), (*tokens, form.k), (*tokens, width)
        kinds = zip(shapes, (dtype, weights_dtype, dtype), form.roles, strict=False)
        y, weights, *residual = (stored(normal(*kind[:2], seed), layout) for kind in kinds)
        (found,) = launched(target, form, y, weights, *residual)
        terms = [f64(y) * f64(weights)[..., None], *(f64(x)[:, :, None] for x in residual)]
        terms = np.concatenate(terms, 2)
        bound = (form.k + 2) * 2.0**-24 * abs(terms).sum(2)
        assert_within(found, terms.sum(2), bound + rounding(abs(terms.sum(2)) + bound, dtype))

    agrees()


@pytest.mark.parametrize("op", ["rope", "top_k", "weighted_sum"])
def test_first_use_passes_a_kernel_and_sees_one_wrong_element(op):
    family = RowwiseKernels()
    plan = next(each for each in family.checklist(Target("m3-max").chip) if each.op == op)
    with sk.simulate() as run:
        assert check.check(plan, run) is None
        case = next(iter(family.cases(plan, run)))
        results = executor(case.plan, run)(*case.operands)
    for result in results:
        result[(-1,) * result.ndim] += 1
    assert case.count_wrong(results) == len(results)


@on("m3-max")
def test_auto_checks_a_kernel_but_does_not_time_it(target, monkeypatch):
    monkeypatch.setattr(routing, "_faster", None)
    form, dtype, _ = SUMS["qwen3"]
    with target.kit() as plans, sk.policy("auto"):
        form(*(mx.ones(shape, dtype) for shape, _ in form.small("", "", "")))
    assert [plan.kernel for plan in plans] == ["weighted_sum"]
