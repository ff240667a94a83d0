"""Seeded random graphs, dense in what the rules look for, against the plain function."""

import functools
import random

import mlx.core as mx
import pytest
from hypothesis import assume, example
from hypothesis import given as drawn
from hypothesis import strategies as st

import mlx_steelkit as sk
from tests.support.fusing import (
    TOLERANCES,
    arrays,
    assert_close,
    check,
    check_gradients,
    gradients,
    name_of,
)
from tests.support.harness import on, seeded

N = 4  # every axis has this length, so that a mistaken axis is a wrong value and no error
LOWEST = mx.finfo(mx.float32).min
# By a mask's place among the steps on the scores. In a row that is all masked, equal fills can tie
# a replaced score with one that is added to, and docs/compile.md gives such a row no gradient.
EQUAL_FILLS, DISTINCT_FILLS = [LOWEST] * 3, [0.75 * LOWEST, LOWEST, 0.5 * LOWEST]


def view(rng, x):
    order = rng.sample(range(x.ndim), x.ndim)
    rows = [*[axis for axis in order if axis != x.ndim - 1], x.ndim - 1]
    return rng.choice(
        [
            lambda: x.transpose(order),
            lambda: x.transpose(rows),
            lambda: x.reshape(2, -1, N).swapaxes(0, 1).reshape(x.shape),
            lambda: x.reshape(-1, 2)[:, ::-1].reshape(x.shape),
            lambda: mx.broadcast_to(x[..., :1, :], x.shape),
            lambda: mx.repeat(x[:2], 2, 0),
        ]
    )()


def operand(rng, x):
    """It broadcasts along some axes."""
    return x[tuple(rng.choice([slice(None), slice(1, 2)]) for _ in x.shape)]


def elementwise(rng, x, other, above):
    y = operand(rng, other)
    return rng.choice(
        [
            lambda: x + y,
            lambda: y - x,
            lambda: x * mx.sigmoid(y),
            lambda: x * mx.sigmoid(x) * other / 2,
            lambda: x * 0.5,
            lambda: mx.tanh(x / 2) * 2,
            lambda: mx.where(above(y, 0), x, 0.25),
            lambda: mx.maximum(x, y),
        ]
    )()


def product(rng, x, other):
    w = other[(rng.randrange(N),) * (other.ndim - 2)]
    experts = other.reshape(-1, N, N).swapaxes(1, 2)
    indices = mx.array(rng.choices(range(len(experts)), k=N))
    return (
        0.5
        * rng.choice(
            [
                lambda: x @ w.T,
                lambda: mx.sigmoid(x @ w.T) * (x @ (-w).T),
                lambda: x @ w,
                lambda: mx.fast.rms_norm(x, w[0], 0.1) @ w.T,
                lambda: (x @ w.T).swapaxes(0, 1) + (x @ (-w).T).swapaxes(0, -1),
                lambda: mx.addmm(operand(rng, w), x, w.T),
                lambda: x @ other,
                lambda: x @ w.T + 2 * (x @ w[:, :2] @ w[:2]),
                lambda: mx.gather_mm(x[..., None, :], experts, rhs_indices=indices).squeeze(-2),
                lambda: (
                    mx.gather_mm(x[..., None, :], experts, rhs_indices=indices)
                    + experts[:, 0][indices][..., None, :]
                ).squeeze(-2),
            ]
        )()
    )


def attention(rng, pick, fills, above):
    def keys():
        x = pick()
        return x[tuple(rng.choice([slice(None), slice(0, 1)]) for _ in x.shape[2:])]

    scores = pick() @ keys().swapaxes(-1, -2)
    for fill in fills[: rng.randrange(4)]:
        x, bias = scores, operand(rng, pick())
        scores = rng.choice(
            [
                lambda x=x: x * 0.5,
                lambda x=x: mx.tanh(x) * 3,
                lambda x=x, bias=bias: x + bias,
                lambda x=x, bias=bias, fill=fill: mx.where(above(bias, -0.3), x, fill),
                lambda x=x: mx.where(mx.tri(N, N, 0, mx.bool_), x, -1e9),
                lambda x=x: x + pick() @ keys().swapaxes(-1, -2),
                lambda x=x: view(rng, x),
            ]
        )()
    weights = mx.softmax(scores, axis=-1)
    return (view(rng, weights) if rng.random() < 0.3 else weights) @ keys()


def random_function(seed, fills=EQUAL_FILLS, compares_inputs=False):
    """With `compares_inputs`, no rounding can change what a comparison gives."""

    def fn(*given):
        rng, values = random.Random(seed), list(given)

        def above(x, limit):
            return (given[0][tuple(map(slice, x.shape))] if compares_inputs else x) > limit

        def pick():
            return values[-1] if rng.random() < 0.3 else rng.choice(values)

        for _ in range(rng.randint(2, 7)):
            step = rng.choice([view, elementwise, elementwise, product, product, attention])
            if step is attention:
                values.append(attention(rng, pick, fills, above))
            elif step is elementwise:
                values.append(elementwise(rng, values[-1], pick(), above))
            else:
                values.append(step(rng, values[-1], *[pick()] * (step is not view)))
        return values[-1], rng.choice(values)

    return fn, arrays(*[(N,) * (2 + seed % 3)] * 3, seed=seed)


@pytest.mark.parametrize(
    "first", [0, *[pytest.param(first, marks=pytest.mark.sweep) for first in (60, 120, 180)]]
)
def test_values_and_gradients(first):
    seen = set()
    for seed in range(first, first + 60):
        fn, given = random_function(seed)
        print("seed", seed)
        seen.update(map(name_of, check(fn, *given, ops=None)))
        check_gradients(fn, *given)
    assert seen >= {"attention", "gated_linear", "linear+", "matmul+"}


def is_well_conditioned(fn, given, dtype=mx.float32):
    """Whether the results stay within half the tolerance as the inputs' last bits move."""
    expected = fn(*given)
    for ulps in (1, 2, 3, 4) if dtype == mx.float32 else (0.5, -0.5):
        nudged = fn(*[x * (1 + ulps * mx.finfo(dtype).eps) for x in given])
        for x, y in zip(nudged, expected, strict=True):
            if abs(x - y).max() > TOLERANCES[dtype] / 2 * max(abs(y).max(), 1):
                return False
    return True


@pytest.mark.sweep
@drawn(st.integers(240, 2**30))
@example(1438)
@example(1891)
@example(5068)
@example(8709)
@example(9511)
def test_further_seeds(seed):
    fn, given = random_function(seed)
    check(fn, *given, ops=None)
    fn, given = random_function(seed, DISTINCT_FILLS)
    # Large inputs saturate a softmax, and its gradient is then mostly rounding error.
    while not is_well_conditioned(functools.partial(gradients, fn), given):
        given = [x / 2 for x in given]
    check_gradients(fn, *given)


@on()
def test_on_the_gpu(target):
    """In bfloat16, against the plain function in float32 on the CPU."""
    layers = set()

    @seeded("kernels")
    @drawn(st.integers(0, 2**30))
    def agrees(seed):
        fn, given = random_function(seed, [mx.finfo(mx.bfloat16).min] * 3, compares_inputs=True)
        with mx.stream(mx.cpu):
            given = [(x / 2).astype(mx.bfloat16) for x in given]
            exact = [x.astype(mx.float32) for x in given]
            # Some graphs magnify their own rounding.
            assume(is_well_conditioned(fn, exact, mx.bfloat16))
            expected = [y.astype(mx.bfloat16) for y in fn(*exact)]
        with target.kit() as plans:
            found = (fast := sk.compile(fn))(*given)
        assert fast.reason is None
        layers.update(plan.layer for plan in plans)
        assert_close(found, expected)

    agrees()
    assert layers and "stock" not in layers
