"""MLX has no test for a tracer, but a compiled function runs its Python every time for one."""

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.quirks.tracers import is_followed, is_traced
from tests.support.harness import normal

transforms = pytest.mark.parametrize("transform", [mx.grad, mx.vmap, mx.compile])


@transforms
def test_mlx_replays_a_compiled_function_unless_its_argument_is_traced(transform):
    runs, counts, plain = [], [], mx.zeros(())
    probe = mx.compile(lambda x: runs.append(x) or -x)

    def function(x):
        for argument in (plain, plain, plain, plain + 1, x.sum(), x.sum()):
            runs.clear()
            probe(argument)
            counts.append(len(runs))
        return x.sum()

    transform(function)(mx.zeros((2, 3)))
    # The first calls trace it.
    assert counts[2:] == [0, 0, 1, 1]


@transforms
@pytest.mark.parametrize("ask", [is_followed, is_traced])
def test_only_what_depends_on_a_transforms_argument_is_traced(ask, transform):
    found, plain = [], mx.zeros((2, 3))

    def function(x):
        found.extend(map(ask, (x, x + 1, plain, plain + 1)))
        return x.sum()

    transform(function)(mx.zeros((2, 3)))
    assert found == [True, True, False, False]


def after_an_inner_gradient(function, x):
    """The gradient of `function`, whose argument MLX has unmarked by the time that it is called."""

    def total(x):
        mx.grad(lambda y: (x * y).sum())(mx.ones(()))
        assert not is_followed(x)
        return function(x).square().sum()

    return mx.grad(total)(x)


def halved_slope(y, *_):
    return y * mx.stop_gradient(y)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sk.linear(x, x, epilogue=halved_slope),
        lambda x: sk.linear_cross_entropy(x, x, mx.array([1, 2, 0]), epilogue=halved_slope),
        lambda x: sk.flex_attention(*[x[None, None]] * 3, score_mod=halved_slope),
    ],
    ids=["linear", "loss", "flex"],
)
def test_a_stop_gradient_holds_for_unmarked_arrays(function):
    x = normal((3, 8), mx.float32) / 4
    with sk.policy("stock"), mx.stream(mx.cpu):
        expected = mx.grad(lambda x: function(x).square().sum())(x)
        assert mx.allclose(after_an_inner_gradient(function, x), expected, atol=1e-6)


def patched(x):
    mx.random.seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    sk.patch(model)
    return model(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sk.linear(x, x),
        lambda x: sk.linears(x, [x, x])[1],
        lambda x: sk.scaled_dot_product_attention(*[x[None, None]] * 3, scale=1),
        patched,
    ],
    ids=["linear", "linears", "attention", "patched"],
)
def test_kernels_have_gradients_in_unmarked_arrays(function):
    x = normal((3, 8), mx.float32) / 4
    with sk.policy("stock"), mx.stream(mx.cpu):
        expected = mx.grad(lambda x: function(x).square().sum())(x)
    with sk.simulate(checked=False) as run:
        function(x)  # a warm call must not serve the one in the transform
        forward = len(run.launches)
        found = after_an_inner_gradient(function, x)
    assert len(run.launches) > 2 * forward > 0
    assert mx.allclose(found, expected, atol=1e-5)


def test_an_unmarked_masks_gradient_is_refused_and_not_zero():
    def total(arrays):
        q, mask = arrays
        mx.grad(lambda y: (mask * y).sum())(mx.ones(()))
        return sk.scaled_dot_product_attention(q, q, q, scale=1, mask=mask).sum()

    with pytest.raises(ValueError, match=r"an inner mx\.grad"), sk.policy("kit"):
        sk.explain(mx.grad(total), [mx.ones((1, 1, 3, 8)), mx.ones((3, 3))], chip="m3-max")
