"""Compares a function under `sk.compile` with the plain one."""

import contextlib

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

import mlx_steelkit as sk
from tests.support.harness import normal

# As a share of a result's largest magnitude, or of the inputs' own, which is 1.
TOLERANCES = {mx.float32: 2e-5, mx.float16: 4e-3, mx.bfloat16: 3e-2}


def arrays(*shapes, dtype=mx.float32, seed=0):
    return [normal(shape, dtype, seed + i) for i, shape in enumerate(shapes)]


def assert_close(found, expected, precision=None):
    """`precision` is the narrowest dtype on the way, if that is not the result's."""
    mx.eval(expected)
    mx.eval(found)
    found, expected = tree_flatten([found]), tree_flatten([expected])
    assert [path for path, _ in found] == [path for path, _ in expected]
    for (path, x), (_, y) in zip(found, expected, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), path
        share = TOLERANCES[precision or y.dtype] if y.dtype in TOLERANCES else 0
        x, y = (np.array(each.astype(mx.float32) if share else each) for each in (x, y))
        largest = np.abs(y[np.isfinite(y)], dtype=float).max(initial=0)
        np.testing.assert_allclose(x, y, rtol=0, atol=share * max(largest, 1), err_msg=path)


def plans_of(fn, *args):
    with sk.policy("kit"):
        return sk.explain(fn, *args, chip="m3-max")


def name_of(plan):
    """Its op, with "+" if a linear layer or a product has an epilogue."""
    assert plan.layer != "stock", plan.reason
    if plan.op == "scaled_dot_product_attention":
        return "attention"
    return plan.op + "+" * (
        plan.op not in ("gated_linear", "linears") and bool(getattr(plan.problem, "program", None))
    )


@contextlib.contextmanager
def uncompiled():
    """The stock route, without mx.compile's fusion, which on a CPU takes a second a kernel."""
    with sk.simulate(), sk.policy("stock"):
        yield


def check(fn, *args, ops, precision=None):
    """The results agree on the stock route, and an M3 would get kernels for `ops`."""
    fast = sk.compile(fn)
    with uncompiled():
        assert_close(fast(*args), fn(*args), precision)
    assert fast.reason is None
    plans = plans_of(fast, *args)
    assert ops is None or sorted(map(name_of, plans)) == sorted(ops.split())
    return plans


def check_kernels(fn, *args, ops, precision=None, chip="m3-max"):
    """The results agree when the simulator runs kernels for `ops`."""
    with sk.simulate(chip, checked=False) as run:
        found = sk.compile(fn)(*args)
    assert {name_of(launch.plan) for launch in run.launches} == set(ops.split())
    assert_close(found, fn(*args), precision)


def gradients(fn, *args):
    """Of a fixed random mixture of its results, in each floating-point argument."""
    wanted = [i for i, x in enumerate(args) if x.dtype in TOLERANCES]

    def loss(*args):
        results = [y for _, y in tree_flatten([fn(*args)]) if y.dtype in TOLERANCES]
        return sum((y * normal(y.shape, mx.float32, 99)).sum() for y in results)

    return mx.grad(loss, wanted)(*args)


def check_gradients(fn, *args, precision=None):
    """They agree, and they come through the rewritten graph."""
    fast = sk.compile(fn)
    with sk.policy("stock"):
        assert_close(gradients(fast, *args), gradients(fn, *args), precision)
    assert fast.reason is None
