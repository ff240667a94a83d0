"""Gradients, jvp, vmap and compile, against the stock composition in float32 on the CPU."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_steelkit as sk
import reference
from formats import MXFP4, NVFP4, exact_weight, multiply
from harness import GPU, Target, f64, needs_gpu, on
from mlx_steelkit.dispatch.problem import Format
from mlx_steelkit.ops import gradients, product
from mlx_steelkit.runtime import stock


class Case(NamedTuple):
    kit: Callable
    plain: Callable
    shapes: list  # of the arrays to differentiate
    slack: float = 0.0  # of the largest result, where a division rounds


def tail(y, scale, shift):
    return mx.where(y > 0, y * y, -y) * scale + shift


def fusing(case, *shapes):
    """`case` with an epilogue whose operands have these shapes."""
    return Case(
        lambda *xs: case.kit(*xs[:-2], epilogue=tail, operands=xs[-2:]),
        lambda *xs: tail(case.plain(*xs[:-2]), *xs[-2:]),
        [*case.shapes, *shapes],
    )


def masking(*masks):
    return Case(
        lambda a, b, *own, **fused: sk.block_masked_mm(a, b, 32, *own, *masks, **fused),
        lambda a, b, *own: reference.masked(mx, a, b, 32, *own, *masks),
        [(2, 34, 33), (33, 35), *[(2, 2), (2, 2, 2), (1, 2)][len(masks) :]],
    )


def gathering(a, b, lhs=None, rhs=None, **options):
    return Case(
        lambda a, b, **fused: sk.gather_mm(a, b, lhs, rhs, **options, **fused),
        lambda a, b: reference.gathered(a, b, lhs, rhs),
        [a, b],
    )


def routing(x, indices, **options):
    return Case(
        functools.partial(sk.linear, indices=indices, **options),
        functools.partial(reference.experts, indices=indices),
        [x, (4, 10, 12), (4, 10)],
    )


def glu(gate, up, scale=1):
    return mx.maximum(gate, 0) * up * scale


def gating(x, experts=(), indices=None, **options):
    def kit(x, gate, up, gate_bias, up_bias, scale):
        biases = {"gate_bias": gate_bias, "up_bias": up_bias}
        return sk.gated_linear(
            x, gate, up, activation=glu, operands=(scale,), indices=indices, **biases, **options
        )

    def plain(x, gate, up, gate_bias, up_bias, scale):
        sides = (reference.experts(x, *w, indices) for w in ((gate, gate_bias), (up, up_bias)))
        return glu(*sides, scale)

    return Case(kit, plain, [x, *[(*experts, 10, 12)] * 2, *[(*experts, 10)] * 2, (10,)])


def mixing(tokens):
    indices = mx.array(np.random.default_rng(0).choice([0, 1, 3], (tokens, 2)))

    def plain(x, gate, up, down, weights, *biases):
        x = x[:, None, None]
        sides = (reference.experts(x, w, biases[i], indices) for i, w in enumerate((gate, up)))
        y = reference.experts(glu(*sides), down, biases[2], indices)
        return (y[:, :, 0] * weights[..., None]).sum(1)

    return Case(
        lambda *xs: sk.moe(*xs[:4], indices, xs[4], biases=xs[5:], activation=glu),
        plain,
        [(tokens, 6), (4, 5, 6), (4, 5, 6), (4, 7, 5), (tokens, 2), (4, 5), (4, 5), (4, 7)],
    )


class Packed:
    """Fixed codes, which `kit` and `plain` join with the floats that have these `shapes`."""

    def __init__(self, shape, format=None, seed=0):
        format = format or Format("affine", 2, 32)
        coded = exact_weight(format, shape, seed)
        self.w = coded.quantized(mx.float32)
        self.values = mx.array(coded.elements if format.is_affine else coded.values, mx.float32)
        self.shapes = {"affine": [coded.scales.shape] * 2, "nvfp4": [shape[:-2]]}.get(
            format.mode, []
        )

    def kit(self, *floats):
        if len(floats) == 2:
            return self.w._replace(scales=floats[0], biases=floats[1])
        factor = 2688 * floats[0].astype(mx.float32) if floats else None
        return self.w._replace(global_scale=factor)

    def plain(self, *floats):
        if len(floats) == 2:
            scales, biases = (mx.repeat(x, self.w.group_size, -1) for x in floats)
            return self.values * scales + biases
        return self.values * floats[0].reshape(*floats[0].shape, 1, 1) if floats else self.values


def quantized(x, w, transpose=True, lhs=None, rhs=None, **options):
    if lhs is not None or rhs is not None:
        options |= {"lhs_indices": lhs, "rhs_indices": rhs}

    def plain(x, *floats):
        values = w.plain(*floats)
        return reference.gathered(x, values.swapaxes(-1, -2) if transpose else values, lhs, rhs)

    return Case(
        lambda x, *floats, **fused: multiply(x, w.kit(*floats), transpose, **options, **fused),
        plain,
        [x, *w.shapes],
        2.0**-20 * (w.w.mode == "nvfp4"),
    )


def adapting(rows, sides, packed, indices=None, **options):
    """One or two weights, each with a bias and a LoRA."""
    experts = () if indices is None else (4,)
    weights = [Packed((*experts, 5, 32), seed=i) if packed else None for i in range(sides)]
    each = [(*experts, 5), (*rows, 2), (*experts, 2, 5)]
    each += weights[0].shapes if packed else [(*experts, 5, 32)]

    def by_side(arrays, join):
        for i, w in enumerate(weights):
            bias, left, right, *floats = arrays[i * len(each) : (i + 1) * len(each)]
            yield join(w, *floats) if packed else floats[0], bias, (left, right)

    def kit(x, *arrays):
        (w, bias, lora), *up = by_side(arrays, Packed.kit)
        if not up:
            return sk.linear(x, w, bias, lora=lora, indices=indices, **options)
        named = {"gate_bias": bias, "gate_lora": lora, "up_bias": up[0][1], "up_lora": up[0][2]}
        return sk.gated_linear(x, w, up[0][0], activation=glu, indices=indices, **named, **options)

    def plain(x, *arrays):
        sums = [
            reference.experts(x, w, bias, indices) + reference.gathered(*lora, None, indices)
            for w, bias, lora in by_side(arrays, Packed.plain)
        ]
        return glu(*sums) if sides == 2 else sums[0]

    return Case(kit, plain, [(*rows, 32), *each * sides])


def mixing_quantized(tokens):
    dense = mixing(tokens)
    packed = [Packed((4, 32, 32), Format("affine", 1, 32), seed) for seed in range(3)]

    def through(function, join):
        def joined(x, weights, *floats):
            experts = (join(w, *floats[2 * i : 2 * i + 2]) for i, w in enumerate(packed))
            return function(x, *experts, weights, None, None, None)

        return joined

    shapes = [(tokens, 32), (tokens, 2), *packed[0].shapes * 3]
    return Case(through(dense.kit, Packed.kit), through(dense.plain, Packed.plain), shapes)


FLAGS = mx.array([[True, False], [True, True]])
LHS, RHS = mx.array([[1], [1], [0]]), mx.array([3, 0, 3, 1], mx.uint32)
SORTED = mx.array([[0, 0, 0, 0, 1], [3, 3, 3, 3, 3]])
SEGMENTS = mx.array([[[0, 0], [3, 66]], [[60, 99], [9, 5]]])
PLACES = mx.array([2, 0, 0, 1, 2, 2, 1, 0, 2, 2])
LINEAR = Case(sk.linear, reference.experts, [(2, 9, 12), (10, 12), (10,)])
SEGMENTED = Case(
    lambda a, b, **fused: sk.segmented_mm(a, b, SEGMENTS, **fused),
    lambda a, b: reference.segmented(mx, a, b, SEGMENTS),
    [(9, 70), (70, 10)],
)
CASES = {
    "matmul": Case(sk.matmul, mx.matmul, [(9, 12), (12, 10)]),
    "broadcast": Case(sk.matmul, mx.matmul, [(2, 1, 9, 12), (3, 12, 10)]),
    "vector": Case(sk.matmul, mx.matmul, [(12,), (2, 12, 10)]),
    "linear": LINEAR,
    "addmm": Case(
        lambda c, a, b, **fused: sk.addmm(c, a, b, 0.5, -2.0, **fused),
        lambda c, a, b: 0.5 * (a @ b) - 2.0 * c,
        [(9, 1), (2, 9, 12), (12, 10)],
    ),
    "epilogue": fusing(LINEAR, (9, 1), (2, 9, 10)),
    "gated": gating((2, 9, 12)),
    "masked": masking(FLAGS, FLAGS.T, FLAGS[::-1]),
    "float masks": masking(),
    "gather rhs": gathering((3, 1, 9, 12), (2, 2, 12, 10), rhs=RHS),
    "gather lhs": gathering((3, 9, 12), (2, 12, 10), lhs=LHS),
    "gather both": gathering((3, 9, 12), (4, 12, 10), LHS, RHS),
    "gather sorted": gathering((2, 5, 2, 12), (4, 12, 10), rhs=SORTED, sorted_indices=True),
    "segmented": SEGMENTED,
    "experts": routing((3, 1, 2, 12), RHS),
    "sorted experts": routing((2, 5, 1, 12), SORTED, sorted_indices=True),
    "moe": mixing(5),
}
# These reach no kernel that the others miss.
MORE = {
    "scalar operands": fusing(CASES["vector"], (), (2, 1)),
    "scaled epilogue": fusing(CASES["addmm"], (10,), ()),
    "one array twice": Case(
        lambda a: sk.matmul(a, a, epilogue=tail, operands=(a, a)),
        lambda a: tail(a @ a, a, a),
        [(9, 9)],
    ),
    "captured table": Case(
        lambda a, b, table: sk.matmul(a, b, epilogue=lambda y: y * table[PLACES]),
        lambda a, b, table: (a @ b) * table[PLACES],
        [(9, 12), (12, 10), (3,)],
    ),
    "masked epilogue": fusing(masking(FLAGS, None), (35,), (34, 1)),
    "masked vector": Case(
        lambda a, b, mask: sk.block_masked_mm(a, b, 32, mask_rhs=mask),
        lambda a, b, mask: reference.masked(mx, a[None], b, 32, rhs=mask)[0],
        [(33,), (33, 35), (2, 2)],
    ),
    "gather epilogue": fusing(CASES["gather both"], (4, 1, 1), (10,)),
    "one index": gathering((9, 12), (4, 12, 10), rhs=mx.array(2)),
    "one expert": gathering((4, 9, 12), (12, 10), rhs=mx.zeros((4,), mx.int8)),
    "lhs of a shared b": gathering((3, 9, 12), (12, 10), lhs=LHS),
    "too few to sort": gathering((2, 1, 12), (4, 12, 10), rhs=RHS[1:3], sorted_indices=True),
    "sorted epilogue": fusing(CASES["sorted experts"], (2, 5, 1, 1), (5, 1, 10)),
    "segmented epilogue": fusing(SEGMENTED, (2, 1, 1), (9, 10)),
    "gated experts": gating((3, 1, 2, 12), (4,), RHS),
    "gated sorted": gating((2, 5, 1, 12), (4,), SORTED, sorted_indices=True),
    "sorted moe": mixing(32),
}
QUANTIZED = {
    "affine": quantized((2, 5, 64), Packed((7, 64))),
    "untransposed": quantized((2, 1, 3, 7), Packed((3, 7, 64)), False),
    "mxfp4 vector": fusing(quantized((32,), Packed((7, 32), MXFP4)), (7,), ()),
    "affine epilogue": fusing(quantized((5, 32), Packed((7, 32))), (7,), (5, 1)),
    "affine gather": quantized((3, 2, 32), Packed((2, 2, 7, 32)), True, LHS, RHS),
    "affine lhs": quantized((3, 2, 7), Packed((2, 7, 32)), False, LHS),
    "affine sorted": quantized((2, 5, 1, 32), Packed((4, 7, 32)), rhs=SORTED, sorted_indices=True),
    "global scale": quantized((2, 3, 16), Packed((7, 16), NVFP4)),
    "global scales": quantized((3, 1, 2, 7), Packed((2, 2, 7, 16), NVFP4), False, rhs=RHS),
    "global scale, lhs": quantized((3, 2, 16), Packed((7, 16), NVFP4), lhs=LHS),
    "lora": adapting((2, 3), 1, False),
    "lora of experts": adapting((4, 2), 1, True, RHS),
    "gated lora": adapting((2, 3), 2, True),
    "gated sorted lora": adapting((2, 5, 1), 2, True, SORTED, sorted_indices=True),
    "quantized moe": mixing_quantized(3),
}
EVERY = CASES | MORE | QUANTIZED
every_case = pytest.mark.parametrize("case", EVERY)


class Stock:
    """A target whose calls all take the stock route."""

    @contextlib.contextmanager
    def kit(self):
        with Target("m3-max").kit() as plans, sk.policy("stock"), mx.stream(mx.cpu):
            yield plans


class Lazy:
    """The simulator has to evaluate, so here the rules are tested around a lazy body.

    That body hides its own derivatives, as a kernel would: only the rules can give them.
    """

    @contextlib.contextmanager
    def kit(self):
        def executor(plan, alpha, beta, **_):
            body = stock.composition(plan.problem, alpha, beta)
            shapes = [operand.shape for operand in plan.problem.operands().values()]

            def launch(*arrays):
                assert [x.shape for x in arrays] == shapes
                launched.append(plan)
                return mx.stop_gradient(body(*map(mx.stop_gradient, arrays)))

            return launch

        launched = []
        with pytest.MonkeyPatch.context() as patch, mx.stream(mx.cpu):
            patch.setattr(product, "executor", executor)
            patch.setattr("harness.launched_plans", lambda run: launched)
            with Target("m3-max").kit() as plans:
                yield plans


LAZY, STOCK = Lazy(), Stock()
lazily = pytest.mark.parametrize("target", [LAZY, STOCK], ids=["kit", "stock"])


def whole_numbers(shapes, seed=0, dtype=mx.float32):
    """Values from -1 to 1, so that results and derivatives are exact. Few values, no zeros."""
    random = np.random.default_rng(seed)
    values = (random.choice([-1, 0, 1] if np.prod(s) > 8 else [-1, 1], s) for s in shapes)
    return [mx.array(np.asarray(x)).astype(dtype) for x in values]


def assert_same(target, transform, case, shapes=None):
    """Returns the plans."""
    kit, plain, usual, slack = EVERY[case]
    dtype = mx.float16 if isinstance(target, Target) else mx.float32
    arrays = whole_numbers(shapes or usual, dtype=dtype)
    with target.kit() as plans:
        results = transform(kit)(*arrays)
        mx.eval(results)
    with mx.stream(mx.cpu):
        expected = transform(plain)(*(x.astype(mx.float32) for x in arrays))
        for result, wanted in zip(results, expected, strict=True):
            assert result.dtype == dtype and result.shape == wanted.shape
            bound = slack * abs(f64(wanted)).max(initial=0)
            np.testing.assert_allclose(f64(result), f64(wanted), rtol=0, atol=bound)
        assert any(f64(wanted).any() for wanted in expected)
    assert plans and all((plan.layer == "stock") == (target is STOCK) for plan in plans)
    return plans


def gradient(function):
    def loss(*arrays):
        y = function(*arrays)
        return (y * whole_numbers([y.shape], 1, y.dtype)[0]).sum()

    def every(*arrays):
        return list(mx.grad(lambda arrays: loss(*arrays))(arrays))

    return every


def jvps(function, jvp=mx.jvp):
    """Along all arrays at once, and along each."""

    def run(*arrays):
        tangents = whole_numbers([x.shape for x in arrays], 2, arrays[0].dtype)
        results = jvp(function, arrays, tangents)[1]
        for i, x in enumerate(arrays):

            def alone(x, i=i):
                return function(*arrays[:i], x, *arrays[i + 1 :])

            results += jvp(alone, [x], [tangents[i]])[1]
        return results

    return run


def flat_gradient(function):
    return lambda *arrays: mx.concatenate([x.reshape(-1) for x in gradient(function)(*arrays)])


def second(function):
    """Times its first array, since a product's second derivative in one factor is zero."""
    return gradient(
        flat_gradient(lambda *arrays: function(*arrays) * arrays[0].reshape(-1)[:5].sum())
    )


TRANSFORMS = {
    "grad": gradient,
    "jvp": jvps,
    "checkpoint": lambda f: gradient(mx.checkpoint(f)),
    "grad_of_grad": second,
    "grad_of_jvp": lambda f: gradient(lambda *xs: mx.jvp(f, xs, xs)[1][0]),
}


@on("m3-max")
@pytest.mark.parametrize("case", CASES)
def test_gradients_through_kernels(target, case):
    assert len(assert_same(target, gradient, case)) >= 3


@on("m3-max")
@pytest.mark.parametrize("case", ["affine", "affine sorted"])
def test_quantized_gradients_through_kernels(target, case):
    plans = assert_same(target, gradient, case)
    # The way back to x reads the codes too, along their other axis.
    assert [plan.problem.weight for plan in plans if plan.problem.format] == [True, False]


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


@on("m3-max")
@pytest.mark.parametrize("case", ["linear", "addmm", "epilogue"])
def test_jvp_through_kernels(target, case):
    assert len(assert_same(target, jvps, case)) >= 6


@on("m3-max")
def test_second_derivatives_and_checkpoint_through_kernels(target):
    assert len(assert_same(target, second, "matmul")) >= 5
    assert len(assert_same(target, TRANSFORMS["checkpoint"], "epilogue")) >= 3


@lazily
@every_case
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_derivatives(target, case, transform):
    assert_same(target, TRANSFORMS[transform], case)


def jvp_by_transposing(function, primals, tangents):
    """The formulas' gradients scatter, and MLX has no jvp for that."""
    y = function(*primals)
    return mx.vjp(lambda g: mx.vjp(function, primals, [g])[1], [mx.zeros_like(y)], tangents)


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


def stacked(function, axes):
    """What mx.vmap means. Stock's own has gaps that the formulas would fall into."""

    def run(*arrays):
        def one(i):
            pairs = zip(arrays, axes, strict=True)
            return function(*(x if axis is None else mx.take(x, i, axis) for x, axis in pairs))

        return mx.stack([one(i) for i in range(3)])

    return run


def mapping(case, axes):
    return lambda f: mx.vmap(f, axes) if f is EVERY[case].kit else stacked(f, axes)


# MLX refuses to map mx.addmm over its addend alone.
BIAS_ALONE = {
    "linear": [(None, None, -1)],
    "epilogue": [(None, None, -1, None, None)],
    "lora": [(None, -1, None, None, None)],
    "gated": [(None, None, None, -1, None, None), (None, None, None, None, -1, None)],
}


@lazily
@every_case
def test_vmap_over_each_operand_and_all(target, case):
    shapes = EVERY[case].shapes
    alone = [tuple(-1 if j == i else None for j in range(len(shapes))) for i in range(len(shapes))]
    for axes in [*alone, (0,) * len(shapes)]:
        mapped = [
            shape if axis is None else (*shape, 3) if axis else (3, *shape)
            for shape, axis in zip(shapes, axes, strict=True)
        ]
        vmap = mapping(case, axes)
        if target is STOCK and axes in BIAS_ALONE.get(case, ()):
            with pytest.raises(ValueError, match="addmm"):
                assert_same(target, vmap, case, mapped)
            continue
        assert_same(target, lambda f, vmap=vmap: lambda *xs: [vmap(f)(*xs)], case, mapped)
        assert_same(target, lambda f, vmap=vmap: gradient(vmap(f)), case, mapped)


def assert_vmap_of_grad(target, case):
    shapes = EVERY[case].shapes

    def transform(function):
        vmap = mx.vmap if function is EVERY[case].kit else stacked
        return lambda *xs: [vmap(flat_gradient(function), (0,) * len(shapes))(*xs)]

    assert_same(target, transform, case, [(3, *shape) for shape in shapes])


@lazily
@every_case
def test_vmap_of_grad(target, case):
    assert_vmap_of_grad(target, case)


@pytest.mark.parametrize("target", [pytest.param(GPU, marks=needs_gpu)], ids=str)
def test_vmap_of_grad_through_kernels(target):
    assert_vmap_of_grad(target, "epilogue")


@lazily
@pytest.mark.parametrize("structure", ["lhs", "rhs", "sorted", "segments", "mask"])
def test_vmap_over_indices_segments_and_masks(target, structure):
    a, b = whole_numbers([(4, 2, 12), (4, 12, 10)])
    indices = mx.array([[0, 1, 1, 3], [2, 2, 2, 2], [0, 0, 3, 3]])
    kit, plain, mapped = {
        "lhs": (
            lambda a, b, i: sk.gather_mm(a, b, i),
            lambda a, b, i: reference.gathered(a, b, i),
            indices,
        ),
        "rhs": (
            lambda a, b, i: sk.gather_mm(a, b, None, i, epilogue=mx.square),
            lambda a, b, i: mx.square(reference.gathered(a, b, None, i)),
            indices,
        ),
        "sorted": (
            lambda a, b, i: sk.gather_mm(a, b, None, i, sorted_indices=True),
            lambda a, b, i: reference.gathered(a, b, None, i),
            indices,
        ),
        "segments": (
            lambda a, b, s: sk.segmented_mm(a[0], b[0], s),
            lambda a, b, s: reference.segmented(mx, a[0], b[0], s),
            3 * indices.reshape(3, 2, 2),
        ),
        "mask": (
            lambda a, b, m: sk.block_masked_mm(a, b, mask_lhs=m),
            lambda a, b, m: reference.masked(mx, a, b, 64, lhs=m),
            indices[..., None, None] > 0,
        ),
    }[structure]

    def results(function):
        mapping = lambda a, b: function(a, b, mapped)  # noqa: E731
        return [mapping(a, b), *gradient(mapping)(a, b)]

    axes = (None, None, 0)
    with target.kit():
        found = results(mx.vmap(kit, axes))
    for result, wanted in zip(found, results(stacked(plain, axes)), strict=True):
        np.testing.assert_array_equal(f64(result), f64(wanted))


@pytest.mark.parametrize("target", [LAZY, pytest.param(GPU, marks=needs_gpu)], ids=["lazy", "gpu"])
@pytest.mark.parametrize("case", ["linear", "epilogue", "sorted experts"])
def test_compile(target, case):
    def compiled(transform):
        return lambda f: mx.compile(transform(f)) if f is EVERY[case].kit else transform(f)

    assert_same(target, compiled(lambda f: lambda *xs: [f(*xs)]), case)
    assert_same(target, compiled(gradient), case)


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
@pytest.mark.parametrize("epilogue", [None, mx.exp])
def test_the_simulator_says_that_it_has_to_evaluate(transform, epilogue):
    a, b = whole_numbers([(2, 9, 12), (2, 12, 10)])
    with sk.simulate(), pytest.raises((ValueError, RuntimeError), match="evaluate"):
        transform(lambda a, b: sk.matmul(a, b, epilogue=epilogue))(a, b)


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


@on("m3-max", gpu=False)
@pytest.mark.parametrize("epilogue", [None, mx.abs])
@pytest.mark.parametrize(("value", "loss_scale"), [(1.0, 2.0**-26), (2.0**-14, 2.0**17)])
def test_a_wide_results_cotangent_is_not_narrowed_to_float16(target, epilogue, value, loss_scale):
    a, b = mx.ones((4, 8), mx.float16), mx.full((8, 256), value, mx.float16)

    def loss(a):
        return (sk.matmul(a, b, epilogue=epilogue, out_dtype=mx.float32) * loss_scale).sum()

    with target.kit():
        gradient = mx.grad(loss)(a)
    assert gradient.dtype == mx.float16 and (f64(gradient) == 256 * value * loss_scale).all()
