"""Gradients, jvp, vmap and compile, against the stock composition in float32 on the CPU."""

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from harness import GPU, Target, f64, needs_gpu, on
from mlx_steelkit.ops import product

# Name, the kit's function, MLX's, and the operands' shapes.
CASES = {
    "matmul": (sk.matmul, mx.matmul, [(9, 12), (12, 10)]),
    "broadcast": (sk.matmul, mx.matmul, [(2, 1, 9, 12), (3, 12, 10)]),
    "vector": (sk.matmul, mx.matmul, [(12,), (2, 12, 10)]),
    "linear": (sk.linear, lambda x, w, b: x @ w.T + b, [(2, 9, 12), (10, 12), (10,)]),
    "addmm": (
        lambda c, a, b: sk.addmm(c, a, b, 0.5, -2.0),
        lambda c, a, b: 0.5 * (a @ b) - 2.0 * c,
        [(9, 1), (2, 9, 12), (12, 10)],
    ),
}
cases = pytest.mark.parametrize("case", CASES)


@pytest.fixture(params=[Target("m3-max"), pytest.param(GPU, marks=needs_gpu)], ids=["lazy", "gpu"])
def lazy_target(request, monkeypatch):
    """The simulator has to evaluate, so without a GPU the rules are tested around a lazy body.

    That body hides its own derivatives, as a kernel would: only the rules can give them.
    """

    def executor(plan, alpha, beta, **_):
        def launch(*arrays):
            a, b, *c = map(mx.stop_gradient, arrays)
            return alpha * (a @ (b.swapaxes(-1, -2) if plan.problem.weight else b)) + beta * sum(c)

        return lambda *arrays: (plans.append(plan), launch(*arrays))[1]

    plans = []
    if request.param is not GPU:
        monkeypatch.setattr(product, "executor", executor)
        monkeypatch.setattr("harness.launched_plans", lambda run: plans)
    return request.param


def whole_numbers(shapes, seed=0):
    """Values from -1 to 1: every result and derivative below is exact in float16."""
    keys = mx.random.split(mx.random.key(seed), len(shapes))
    return [
        mx.random.randint(-1, 2, shape, key=key).astype(mx.float16)
        for shape, key in zip(shapes, keys, strict=True)
    ]


def assert_same(target, transform, case, arrays, at_least):
    kit, stock, _ = CASES[case]
    with target.kit() as plans:
        results = transform(kit)(*arrays)
        mx.eval(results)
    with mx.stream(mx.cpu):
        expected = transform(stock)(*(x.astype(mx.float32) for x in arrays))
        for result, reference in zip(results, expected, strict=True):
            assert result.dtype == mx.float16 and result.shape == reference.shape
            assert (f64(result) == f64(reference)).all() and f64(reference).any()
    assert len(plans) >= at_least and all(plan.layer != "stock" for plan in plans)


def gradient(function):
    def loss(*arrays):
        y = function(*arrays)
        return (y * whole_numbers([y.shape], 1)[0]).sum()

    return lambda *arrays: mx.grad(loss, tuple(range(len(arrays))))(*arrays)


@on("m3-max")
@cases
def test_gradients(target, case):
    assert_same(target, gradient, case, whole_numbers(CASES[case][2]), at_least=3)


@on("m3-max")
@pytest.mark.parametrize("case", ["linear", "addmm"])
def test_jvp_of_each_operand_and_of_all(target, case):
    def jvps(function):
        def run(*arrays):
            tangents = whole_numbers([x.shape for x in arrays], 2)
            tangents = [t.astype(x.dtype) for t, x in zip(tangents, arrays, strict=True)]
            results = mx.jvp(function, arrays, tangents)[1]
            for i, x in enumerate(arrays):

                def alone(x, i=i):
                    return function(*arrays[:i], x, *arrays[i + 1 :])

                results += mx.jvp(alone, [x], [tangents[i]])[1]
            return results

        return run

    assert_same(target, jvps, case, whole_numbers(CASES[case][2]), at_least=6)


@on("m3-max")
def test_second_derivatives_and_checkpoint(target):
    arrays = whole_numbers(CASES["matmul"][2])

    def second(function):
        return gradient(lambda a, b: gradient(function)(a, b)[0] * a)

    assert_same(target, second, "matmul", arrays, at_least=5)
    assert_same(target, lambda f: gradient(mx.checkpoint(f)), "matmul", arrays, at_least=3)


@on("m3-max")
def test_the_policy_is_bound_into_the_gradient(target):
    a, b = whole_numbers(CASES["matmul"][2])
    seen = []

    def loss(a):
        with target.kit() as plans:
            seen.append(plans)
            return sk.matmul(a, b).sum()

    with sk.policy("stock"):
        mx.eval(mx.grad(loss)(a))
    assert len(seen[0]) == 3 and all(plan.layer != "stock" for plan in seen[0])


@cases
def test_vmap_over_each_operand_and_all(lazy_target, case):
    shapes = CASES[case][2]
    alone = [tuple(-1 if j == i else None for j in range(len(shapes))) for i in range(len(shapes))]
    for axes in [*alone, (0,) * len(shapes)]:
        mapped = [
            shape if axis is None else (*shape, 3) if axis else (3, *shape)
            for shape, axis in zip(shapes, axes, strict=True)
        ]

        def vmapped(function, axes=axes):
            return lambda *arrays: [mx.vmap(function, axes)(*arrays)]

        assert_same(lazy_target, vmapped, case, whole_numbers(mapped), at_least=2)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: gradient(mx.vmap(f)),
        lambda f: mx.vmap(gradient(f)),
        lambda f: mx.compile(gradient(mx.vmap(f))),
    ],
    ids=["grad_of_vmap", "vmap_of_grad", "compiled"],
)
def test_nested_transforms(lazy_target, transform):
    arrays = whole_numbers([(3, *shape) for shape in CASES["linear"][2]])
    assert_same(lazy_target, transform, "linear", arrays, at_least=4)


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_the_simulator_says_that_it_has_to_evaluate(transform):
    a, b = whole_numbers([(2, 9, 12), (2, 12, 10)])
    with sk.simulate(), pytest.raises((ValueError, RuntimeError), match="evaluate"):
        transform(lambda a, b: sk.matmul(a, b))(a, b)
