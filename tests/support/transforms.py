"""Transforms of a case, against those of its plain formula in float32 on the CPU."""

import contextlib

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_map

import mlx_steelkit as sk
from mlx_steelkit.runtime import calls
from mlx_steelkit.runtime.registry import family_of
from tests.support.harness import Target, f64
from tests.support.transform_cases import (
    EVERY,
)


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
        def executor(plan, *_):
            body = family_of(plan.problem).stock(plan.problem)
            shapes = [operand.shape for operand in plan.problem.operands().values()]

            def launch(*arrays):
                assert [x.shape for x in arrays] == shapes
                launched.append(plan)
                return tree_map(mx.stop_gradient, body(*map(mx.stop_gradient, arrays)))

            return launch

        launched = []
        with pytest.MonkeyPatch.context() as patch, mx.stream(mx.cpu):
            patch.setattr(calls, "executor", executor)
            patch.setattr("tests.support.harness.launched_plans", lambda run: launched)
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
