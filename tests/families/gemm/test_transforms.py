"""Gradients, jvp and compile of the products."""

import contextlib
import functools

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.families.gemm import gradients
from tests.support import reference
from tests.support.formats import MXFP4, NVFP4, exact_weight
from tests.support.harness import GPU, Target, f64, needs_gpu, on
from tests.support.transform_cases import (
    CASES,
    EVERY,
    QUANTIZED,
    Packed,
    every_case,
)
from tests.support.transforms import (
    LAZY,
    TRANSFORMS,
    assert_same,
    flat_gradient,
    gradient,
    jvps,
    lazily,
    second,
    whole_numbers,
)


@pytest.mark.sweep(keep=["^linear", "^epilogue", "^gather sorted"])
@on("m3-max")
@pytest.mark.parametrize("case", CASES)
def test_gradients_through_kernels(target, case):
    assert len(assert_same(target, gradient, case)) >= 3


@every_case
def test_explain_lists_the_plans_that_a_gradient_runs(case):
    step, arrays = gradient(EVERY[case].kit), whole_numbers(EVERY[case].shapes)
    with LAZY.kit() as plans:
        foreseen = sk.explain(step, *arrays)
        assert not plans
        step(*arrays)
    assert len(plans) > 1 and foreseen == plans


@pytest.mark.sweep(keep=["affine-"])
@on("m3-max")
@pytest.mark.parametrize("case", ["affine", "affine sorted"])
def test_quantized_gradients_through_kernels(target, case):
    plans = assert_same(target, gradient, case)
    # The way back to x reads the codes too, along their other axis.
    assert [plan.problem.weight for plan in plans if plan.problem.format] == [True, False]


@pytest.mark.sweep
@on("m3-max", gpu=False)
@pytest.mark.parametrize("case", ["global scales", "gated lora"])
def test_more_quantized_gradients_through_kernels(target, case):
    assert len(assert_same(target, gradient, case)) >= 3


@lazily
@pytest.mark.parametrize("epilogue", [None, mx.square])
@pytest.mark.parametrize("part", ["packed", "scales"])
def test_a_derivative_in_a_weights_integers_is_refused(target, epilogue, part):
    w, x = Packed((7, 32), MXFP4).w, mx.ones((2, 32))
    codes = getattr(w, part)

    def loss(codes):
        return sk.linear(x, w._replace(**{part: codes}), epilogue=epilogue).sum()

    with target.kit():
        for derivative in (mx.grad(loss), lambda codes: mx.jvp(loss, [codes], [codes])):
            with pytest.raises(ValueError, match="codes and uint8 scales have no derivative"):
                derivative(codes)
        assert not mx.grad(lambda codes: loss(mx.stop_gradient(codes)))(codes).any()


@lazily
@pytest.mark.parametrize("format", [Format("affine", 2, 32), NVFP4], ids=str)
def test_vmap_over_a_weights_own_arrays(target, format):
    coded = exact_weight(format, (3, 7, 32), global_scale=format == NVFP4)
    w, (x,) = coded.quantized(mx.float32), whole_numbers([(2, 32)])
    fields = {name: array for name, array in w._asdict().items() if isinstance(array, mx.array)}
    with target.kit():
        mapped = mx.vmap(lambda fields: sk.linear(x, w._replace(**fields), epilogue=mx.abs))(fields)
    np.testing.assert_array_equal(f64(mapped), abs(f64(x) @ coded.values.swapaxes(1, 2)))


@lazily
@pytest.mark.parametrize(
    ("case", "rows"), [("affine", (0, 5)), ("global scales", (3, 1, 0)), ("lora", (2, 0))]
)
def test_quantized_gradients_of_no_rows(target, case, rows):
    kit, _, (x, *shapes), _ = QUANTIZED[case]
    shapes = [(*rows, shape[-1]) if shape[:-1] == x[:-1] else shape for shape in (x, *shapes)]
    with target.kit():
        found = gradient(kit)(*whole_numbers(shapes))
    assert [x.shape for x in found] == shapes and not any(f64(x).any() for x in found)


@pytest.mark.sweep(keep=["linear"])
@on("m3-max")
@pytest.mark.parametrize("case", ["linear", "addmm", "epilogue"])
def test_jvp_through_kernels(target, case):
    assert len(assert_same(target, jvps, case)) >= 6


@pytest.mark.sweep
@on("m3-max")
def test_second_derivatives_and_checkpoint_through_kernels(target):
    assert len(assert_same(target, second, "matmul")) >= 5
    assert len(assert_same(target, TRANSFORMS["checkpoint"], "epilogue")) >= 3


@pytest.mark.sweep(
    keep=[
        "^grad-linear-kit",
        "^jvp-epilogue-kit",
        "^checkpoint-gated-kit",
        "^grad_of_grad-experts-kit",
        "^grad_of_jvp-affine-stock",
    ]
)
@lazily
@every_case
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_derivatives(target, case, transform):
    assert_same(target, TRANSFORMS[transform], case)


def jvp_by_transposing(function, primals, tangents):
    """The formulas' gradients scatter, and MLX has no jvp for that."""
    y = function(*primals)
    return mx.vjp(lambda g: mx.vjp(function, primals, [g])[1], [mx.zeros_like(y)], tangents)


@pytest.mark.sweep(keep=["linear-kit", "experts-stock"])
@lazily
@every_case
def test_jvp_of_grad(target, case):
    def transform(f):
        return jvps(flat_gradient(f), mx.jvp if f is EVERY[case].kit else jvp_by_transposing)

    scatters = ("gather lhs", "gather both", "gather epilogue", "lhs of a shared b", "sorted moe")
    refused = case in (
        *scatters,
        "captured table",
        "affine gather",
        "affine lhs",
        "global scale, lhs",
    )
    with pytest.raises(RuntimeError, match="scatter") if refused else contextlib.nullcontext():
        assert_same(target, transform, case)


@pytest.mark.parametrize("target", [LAZY, pytest.param(GPU, marks=needs_gpu)], ids=["lazy", "gpu"])
@pytest.mark.parametrize("case", ["linear", "epilogue", "sorted experts"])
def test_compile(target, case):
    def compiled(transform):
        return lambda f: mx.compile(transform(f)) if f is EVERY[case].kit else transform(f)

    assert_same(target, compiled(lambda f: lambda *xs: [f(*xs)]), case)
    assert_same(target, compiled(gradient), case)


@pytest.mark.sweep(keep=["None-compile"])
@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
@pytest.mark.parametrize("epilogue", [None, mx.exp])
def test_the_simulator_says_that_it_has_to_evaluate(transform, epilogue):
    a, b = whole_numbers([(2, 9, 12), (2, 12, 10)])
    with sk.simulate(), pytest.raises((ValueError, RuntimeError), match="evaluate"):
        transform(lambda a, b: sk.matmul(a, b, epilogue=epilogue))(a, b)


@pytest.mark.sweep(keep=["epilogue"])
@on("m3-max")
@pytest.mark.parametrize("case", ["matmul", "epilogue"])
def test_the_policy_is_bound_into_the_gradient(target, case):
    first, *rest = whole_numbers(CASES[case].shapes, dtype=mx.float16)
    seen = []

    def loss(first):
        with target.kit() as plans:
            seen.append(plans)
            return CASES[case].kit(first, *rest).sum()

    with sk.policy("stock"):
        mx.eval(mx.grad(loss)(first))
    assert len(seen[0]) >= 3 and all(plan.layer != "stock" for plan in seen[0])


@pytest.mark.parametrize(
    ("case", "weights"),
    [("gather rhs", 1), ("gather sorted", 1), ("experts", 2), ("sorted moe", 6)],
)
def test_experts_gradients_are_one_segmented_product_each(case, weights):
    plans = assert_same(LAZY, gradient, case)
    segmented = [plan.problem for plan in plans if plan.kernel == "segmented"]
    assert [problem.batch for problem in segmented] == [(4,)] * weights


def test_many_segments_are_summed_in_chunks(monkeypatch):
    monkeypatch.setattr(gradients, "_SEGMENT_CHUNK", 3 * 70 * 10)
    assert [plan.kernel for plan in assert_same(LAZY, gradient, "segmented")].count("masked") == 4


@on("m3-max")
def test_an_index_out_of_range_spoils_no_other_gradient(target):
    x, w, bias = whole_numbers(CASES["experts"].shapes, dtype=mx.float16)
    indices = mx.array([3, 4, 0, 2**32 - 1], mx.uint32)

    def loss(w, bias):
        return sk.linear(x, w, bias, indices=indices)[:, ::2].sum()

    with target.kit():
        found = mx.grad(loss, (0, 1))(w, bias)
    wanted = mx.grad(lambda *xs: reference.experts(x, *xs, indices[::2]).sum(), (0, 1))(w, bias)
    for result, expected in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(f64(result), f64(expected))


@lazily
@pytest.mark.parametrize(
    ("case", "shapes"),
    [
        ("linear", [(0, 12), (10, 12), (10,)]),
        ("linear", [(2, 3, 0), (10, 0), (10,)]),
        ("linear", [(0, 3, 12), (10, 12), (10,)]),
        ("experts", [(3, 1, 0, 12), (4, 10, 12), (4, 10)]),
        ("experts", [(0, 1, 2, 12), (4, 10, 12), (4, 10)]),
        ("experts", [(3, 1, 2, 0), (4, 10, 0), (4, 10)]),
        ("gather both", [(3, 9, 0), (4, 0, 10)]),
        ("segmented", [(9, 0), (0, 10)]),
        ("segmented", [(0, 70), (70, 10)]),
        ("float masks", [(0, 34, 33), (33, 35), (2, 2), (2, 2), (1, 2)]),
    ],
)
def test_gradients_of_empty_products(target, case, shapes):
    arrays = whole_numbers(shapes)
    with target.kit():
        found = gradient(CASES[case].kit)(*arrays)
        y = CASES[case].kit(*arrays)
    assert [x.shape for x in found] == shapes
    assert not any(f64(x).any() for x in found[:2])
    if case in ("linear", "experts"):
        assert f64(found[2]).sum() == f64(whole_numbers([y.shape], 1)[0]).sum()


@lazily
def test_each_gradient_has_its_arrays_dtype(target):
    dtypes = [mx.float16, mx.bfloat16, mx.float16, mx.float32, mx.bfloat16, mx.float16]
    for case in ("epilogue", "gated", "float masks"):
        kit, plain, shapes, _ = CASES[case]
        arrays = whole_numbers(shapes)
        mixed = [x.astype(dtype) for x, dtype in zip(arrays, dtypes, strict=False)]
        with target.kit():
            found = gradient(kit)(*mixed)
        for x, result, wanted in zip(mixed, found, gradient(plain)(*arrays), strict=True):
            assert result.dtype == x.dtype
            np.testing.assert_allclose(f64(result), f64(wanted.astype(x.dtype)))


@lazily
def test_out_dtype_and_integer_operands(target):
    a, b = whole_numbers(CASES["matmul"].shapes, dtype=mx.float16)
    for options in ({}, {"epilogue": lambda y, i, keep: y * i * keep, "operands": (1, True)}):
        kit = functools.partial(sk.matmul, out_dtype=mx.float32, **options)
        with target.kit():
            found, moved = gradient(kit)(a, b), jvps(kit)(a, b)
        assert {x.dtype for x in found} == {mx.float16} and {x.dtype for x in moved} == {mx.float32}
        wanted = gradient(mx.matmul)(a, b) + jvps(mx.matmul)(a, b)
        for result, expected in zip(found + moved, wanted, strict=True):
            np.testing.assert_array_equal(f64(result), f64(expected))


@lazily
def test_an_index_made_from_the_product_needs_stop_gradient(target):
    a, b, table = whole_numbers([(9, 12), (12, 10), (3,)])

    def picked(y, table, stop):
        return y * table[stop(y).astype(mx.int32) % 3]

    def kit(stop):
        return lambda a, b, table: sk.matmul(a, b, epilogue=lambda y: picked(y, table, stop))

    with target.kit():
        found = gradient(kit(mx.stop_gradient))(a, b, table)
        with pytest.raises(ValueError, match="indices"):
            gradient(kit(mx.positive))(a, b, table)
    wanted = gradient(lambda a, b, table: picked(a @ b, table, mx.stop_gradient))(a, b, table)
    for result, expected in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(f64(result), f64(expected))


class Block(nn.Module):
    """A router that picks experts, and an activation with a parameter."""

    def __init__(self):
        super().__init__()
        shapes = [(4, 6), (4, 5, 6), (4, 5, 6), (4, 6, 5), (6, 6)]
        random = np.random.default_rng(0)
        arrays = [mx.array(random.standard_normal(shape, np.float32)) for shape in shapes]
        self.router, self.gate, self.up, self.down, self.out = arrays
        self.slope = mx.ones((1,))

    def activation(self, y):
        return mx.where(y > 0, mx.erf(y), self.slope * y)

    def __call__(self, x, fused):
        scores = x @ self.router.T
        indices = mx.argpartition(-scores, 1, axis=-1)[:, :2]
        weights = mx.take_along_axis(mx.softmax(scores, -1), mx.stop_gradient(indices), -1)
        if fused:
            y = sk.moe(x, self.gate, self.up, self.down, indices, weights)
            return sk.linear(y, self.out, epilogue=self.activation).square().mean()
        experts = functools.partial(reference.experts, indices=mx.stop_gradient(indices))
        gate, up = (experts(x[:, None, None], w) for w in (self.gate, self.up))
        y = experts(gate * mx.sigmoid(gate) * up, self.down)[:, :, 0] * weights[..., None]
        return self.activation(y.sum(1) @ self.out.T).square().mean()


@lazily
@pytest.mark.parametrize("tokens", [5, 40])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_training_a_module(target, tokens, checkpointed):
    block, (x,) = Block(), whole_numbers([(tokens, 6)])
    forward = nn.utils.checkpoint(block, lambda x: block(x, True)) if checkpointed else None
    with target.kit():
        found = nn.value_and_grad(block, forward or (lambda x: block(x, True)))(x)[1]
    for name, wanted in nn.value_and_grad(block, lambda: block(x, False))()[1].items():
        scale = abs(f64(wanted)).max()
        assert scale > 0
        np.testing.assert_allclose(f64(found[name]), f64(wanted), rtol=0, atol=1e-5 * scale)


@pytest.mark.parametrize(
    "target", [pytest.param(LAZY, id="lazy"), pytest.param(GPU, id="gpu", marks=needs_gpu)]
)
@pytest.mark.parametrize(
    "case",
    ["linear", "addmm", "float masks", "gather both", "segmented", "experts", "affine", "lora"],
)
def test_a_wide_results_gradients_stay_on_16_bit_kernels(target, case):
    kit, plain, shapes, _ = EVERY[case]
    arrays = whole_numbers(shapes, dtype=mx.float16)
    with target.kit() as plans:
        mx.eval(found := gradient(functools.partial(kit, out_dtype=mx.float32))(*arrays))
    assert len(plans) > 2 and {plan.problem.dtype for plan in plans} == {"float16"}
    with mx.stream(mx.cpu):
        expected = gradient(plain)(*(x.astype(mx.float32) for x in arrays))
        for result, wanted in zip(found, expected, strict=True):
            assert result.dtype == mx.float16
            np.testing.assert_array_equal(f64(result), f64(wanted))


@pytest.mark.sweep(keep=["None"])
@on("m3-max")
@pytest.mark.parametrize("epilogue", [None, mx.abs])
@pytest.mark.parametrize(("value", "loss_scale"), [(1.0, 2.0**-26), (2.0**-14, 2.0**17)])
def test_a_wide_results_cotangent_is_not_narrowed_to_float16(target, epilogue, value, loss_scale):
    a, b = mx.ones((4, 8), mx.float16), mx.full((8, 256), value, mx.float16)

    def loss(a):
        return (sk.matmul(a, b, epilogue=epilogue, out_dtype=mx.float32) * loss_scale).sum()

    with target.kit():
        gradient = mx.grad(loss)(a)
    assert gradient.dtype == mx.float16 and (f64(gradient) == 256 * value * loss_scale).all()


@pytest.mark.sweep(keep=["^lora-as on CUDA"])
@pytest.mark.parametrize(
    "target",
    [LAZY, Target("m3-max"), pytest.param(GPU, marks=needs_gpu)],
    ids=["as on CUDA", "m3-max", "gpu"],
)
@pytest.mark.parametrize("case", ["lora", "lora of experts", "gated sorted lora"])
def test_float32_lora_factors_are_never_narrowed(target, case, monkeypatch):
    """In float16 one factor would vanish and the other overflow, and so would their gradients."""
    if target is LAZY:
        monkeypatch.setattr(gradients, "on_cuda", lambda: True)
    kit, plain, shapes, _ = EVERY[case]
    arrays = whole_numbers(shapes, dtype=mx.float16)
    places = [2, 3, 7, 8] if "gated" in case else [2, 3]
    sizes = [2.0**-30, 2.0**30] * 2
    factors = [arrays[i].astype(mx.float32) * size for i, size in zip(places, sizes, strict=False)]

    def derivatives(function):
        def of_factors(*factors):
            moved = dict(zip(places, factors, strict=True))
            return function(*(moved.get(i, x) for i, x in enumerate(arrays))).astype(mx.float16)

        result = of_factors(*factors)
        cotangent = 2.0**14 * whole_numbers([result.shape], 1, mx.float16)[0]
        found = (
            mx.vjp(of_factors, factors, [cotangent])[1] + mx.jvp(of_factors, factors, factors)[1]
        )
        return [f64(x) for x in (result, *found)]

    with target.kit() as plans:
        found = derivatives(kit)
    assert plans and all(plan.layer != "stock" for plan in plans)
    with mx.stream(mx.cpu):
        expected = derivatives(plain)
    assert all(np.isfinite(x).all() and x.any() for x in expected)
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


@on("m3-max")
@pytest.mark.parametrize("rows", [(2, 5), (5,), ()], ids=["whole", "broadcast", "one row"])
def test_a_bfloat16_cotangent_meets_every_bit_of_a_float32_factor(target, rows):
    """Each row and column of the cotangent has a single one, so no sum is rounded."""
    x, w = mx.ones((2, 5, 16), mx.bfloat16), mx.ones((10, 16), mx.bfloat16)
    factors = [2.0**-40 * mx.random.normal((*rows, 3)), 2.0**40 * mx.random.normal((3, 10))]
    cotangent = mx.eye(10, dtype=mx.bfloat16).reshape(2, 5, 10)
    with target.kit() as plans:
        found = mx.vjp(lambda *lora: sk.linear(x, w, lora=lora), factors, [cotangent])[1]
        mx.eval(found)
    assert {(plan.layer != "stock", plan.problem.dtype) for plan in plans} == {(True, "bfloat16")}
    left, right = map(f64, factors)
    of_left = right.T.reshape(2, 5, 3).sum(tuple(range(2 - len(rows))))
    np.testing.assert_allclose(f64(found[0]), of_left, atol=2.0**22 * (len(rows) < 2), rtol=0)
    np.testing.assert_array_equal(f64(found[1]), np.broadcast_to(left, (2, 5, 3)).reshape(10, 3).T)


@pytest.mark.parametrize("on_cuda", [False, True])
def test_a_row_with_no_expert_adds_nothing_to_a_float32_factors_gradient(on_cuda, monkeypatch):
    monkeypatch.setattr(gradients, "on_cuda", lambda: on_cuda)
    x, w, left = mx.ones((3, 1, 8), mx.float16), mx.ones((2, 8, 8), mx.float16), mx.ones((3, 1, 1))

    def layer(right):
        return sk.linear(x, w, lora=(left, right), indices=mx.array([1, 7, -1]))

    with sk.simulate():
        (found,) = mx.vjp(layer, [mx.ones((2, 1, 8))], [mx.ones((3, 1, 8), mx.float16)])[1]
    assert found[:, 0, 0].tolist() == [0, 1]
