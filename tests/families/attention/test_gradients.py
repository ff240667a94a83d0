"""Attention under MLX's transforms. Gradients are checked against float64."""

import functools
from dataclasses import replace
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.families.attention import gradients, rules
from tests.support.attention_cases import (
    BOOLEAN,
    CAPPED,
    EVERYTHING,
    MASKED,
    PLAIN,
    QUANTIZED,
    WITH_LSE,
    arguments,
    assert_backward_ran,
    assert_gradients,
    each_layer,
    every_layer,
    form,
    laid_out,
    lazily,
    random_mask,
    sized,
)
from tests.support.formats import wide
from tests.support.harness import normal, on

FORMS = {
    "plain": PLAIN,
    "lse": WITH_LSE,
    "192/128, boolean mask, sinks": MASKED,
    "256, softcap": CAPPED,
    "every option": EVERYTHING,
}


@pytest.mark.sweep(keep=["lse-m3-max", "lse-m5-max"])
@every_layer
@pytest.mark.parametrize("problem", FORMS.values(), ids=FORMS)
def test_gradients(target, problem):
    assert_gradients(target, arguments(sized(problem, 2, 4, 2, 65, 37)), problem.has_lse)
    banded = sized(problem, 1, 2, 1, 70, 141, causal=True, window=75)
    assert_gradients(target, arguments(banded, 1), problem.has_lse)


@pytest.mark.sweep(keep=["133-66-m3-max", "133-66-m5-max"])
@each_layer
@pytest.mark.parametrize(("queries", "keys"), [(133, 66), (129, 1), (1, 129), (3, 1030)])
def test_rows_with_no_key_and_mostly_padded_tiles(target, queries, keys):
    assert_gradients(target, arguments(sized(WITH_LSE, 1, 2, 1, queries, keys, causal=True)), True)


@on()
def test_a_softcap_on_hoppers_wider_blocks(target):
    problem = sized(replace(CAPPED, dim=128, value_dim=128), 2, 4, 2, 197, 391, causal=True)
    assert_gradients(target, arguments(problem), True)


@pytest.mark.sweep
@each_layer
def test_no_row_has_a_key(target):
    given = arguments(sized(BOOLEAN, 1, 2, 1, 70, 40)) | {"mask": mx.array(False)}
    assert not any(wide(x).any() for x in assert_gradients(target, given, True).values())


@pytest.mark.sweep(keep=["m3-max"])
@each_layer
def test_padded_dims_and_strides(target):
    given = arguments(sized(replace(WITH_LSE, dim=57, value_dim=63), 1, 2, 2, 66, 40))
    assert_gradients(target, given, True)
    given = arguments(sized(WITH_LSE, 2, 2, 1, 66, 40))
    for layout in ("heads inside", "odd offset", "transposed"):
        assert_gradients(target, {role: laid_out(x, layout) for role, x in given.items()}, True)


@pytest.mark.sweep
@each_layer
@pytest.mark.parametrize("shape", [(35,), (150, 1), (2, 1, 150, 35)])
def test_a_broadcast_masks_gradient_over_several_chunks(target, shape, monkeypatch):
    monkeypatch.setattr(gradients, "_CHUNK_SCORES", 1)
    given = arguments(sized(EVERYTHING, 2, 2, 1, 150, 35))
    assert_gradients(target, given | {"mask": random_mask(shape, "float16")}, True)


@pytest.mark.sweep
@on("m3-max", "m5-max", gpu=False)
def test_float32(target):
    assert_gradients(target, arguments(sized(form("float32", 32), 1, 2, 1, 40, 70, causal=True)))


@pytest.mark.sweep(keep=["m3-max"])
@each_layer
def test_the_queries_gradient_through_a_quantized_cache(target):
    assert_gradients(target, arguments(sized(QUANTIZED, 1, 2, 1, 65, 70, causal=True)))


@pytest.mark.parametrize("problem", FORMS.values(), ids=FORMS)
def test_stock_gradients(problem):
    for sizes in [(2, 4, 2, 9, 37), (1, 2, 1, 40, 21)]:
        given = arguments(sized(problem, *sizes, causal=True))
        assert_gradients(None, given, problem.has_lse)


def small(seed=0):
    return [arguments(sized(WITH_LSE, 1, 2, 1, 65, 40), seed)[role] for role in "qkv"]


def loss(q, k, v):
    out = sk.scaled_dot_product_attention(q, k, v, scale=0.125, mask="causal")
    return mx.square(out.astype(mx.float32)).sum()


def assert_near_stock(function, found, *arrays):
    with sk.policy("stock"), mx.stream(mx.cpu):
        expected = wide(function(*(x.astype(mx.float32) for x in arrays)))
    np.testing.assert_allclose(wide(found), expected, atol=2**-7 * abs(expected).max())


@each_layer
def test_gradients_are_deterministic(target):
    with target.kit():
        first, second = (mx.grad(loss, (0, 1, 2))(*small()) for _ in range(2))
    assert all(map(mx.array_equal, first, second))


@lazily
@pytest.mark.parametrize(
    "step",
    [
        lambda: mx.grad(mx.compile(lambda *qkv: loss(*qkv)), (0, 1, 2)),
        lambda: mx.compile(mx.grad(loss, (0, 1, 2))),
        lambda: mx.grad(mx.checkpoint(loss), (0, 1, 2)),
    ],
    ids=["of compile", "compiled", "of checkpoint"],
)
def test_gradients_with_other_transforms(target, step):
    with target.kit() as plans:
        found = step()(*small())
        mx.eval(found)
    assert_backward_ran(target, plans)
    for i in range(3):
        assert_near_stock(mx.grad(loss, i), found[i], *small())


@lazily
@pytest.mark.parametrize("axes", [(0, 0, 0), (2, None, None), (None, 0, 1)])
@pytest.mark.parametrize("function", [loss, mx.grad(loss, 1)], ids=["forward", "gradient"])
def test_vmap(target, function, axes):
    arrays = [
        x if axis is None else mx.stack([x, y], axis)
        for x, y, axis in zip(small(), small(3), axes, strict=True)
    ]

    def one_by_one(*arrays):
        each = (
            [
                x if axis is None else mx.take(x, i, axis)
                for x, axis in zip(arrays, axes, strict=True)
            ]
            for i in range(2)
        )
        return mx.stack([function(*chosen) for chosen in each])

    with target.kit():
        found = mx.vmap(function, axes)(*arrays)
        mx.eval(found)
    assert_near_stock(one_by_one, found, *arrays)


def tangent(q, k, v):
    return mx.jvp(lambda q: loss(q, k, v), [q], [mx.ones_like(q)])[1][0]


def curvature(q, k, v):
    return mx.grad(lambda q: mx.grad(loss, 1)(q, k, v).astype(mx.float32).square().sum())(q)


def curvature_with_the_lse(q, k, v):
    def both(k, q):
        out, lse = sk.scaled_dot_product_attention(q, k, v, scale=0.125, return_lse=True)
        return mx.square(out.astype(mx.float32)).sum() + mx.square(lse).sum()

    return mx.grad(lambda q: mx.grad(both)(k, q).astype(mx.float32).square().sum())(q)


@pytest.mark.sweep
@pytest.mark.parametrize("derivative", [tangent, curvature, curvature_with_the_lse])
def test_other_derivatives_are_stocks_or_are_refused(derivative):
    with sk.simulate() as run:
        with pytest.raises(sk.UnsupportedError, match="jvp or a second derivative"):
            derivative(*small())
        with sk.policy("auto"):
            found = derivative(*small())
    assert run.launches
    assert_near_stock(derivative, found, *small())


def test_an_unused_masks_gradient_is_never_built(monkeypatch):
    monkeypatch.setattr(gradients, "in_chunks", None)
    given = arguments(sized(EVERYTHING, 1, 2, 1, 65, 40))
    attend = functools.partial(sk.scaled_dot_product_attention, return_lse=True)
    with sk.simulate():
        found = mx.grad(lambda v: attend(**given | {"v": v})[0].sum())(given["v"])
    assert wide(found).any()


def test_later_steps_share_the_rules():
    def step(seed):
        given = arguments(sized(EVERYTHING, 1, 2, 1, 65, 40), seed)
        # The mask's gradient is wanted in every other step.
        name = ["v", "mask"][seed % 2]
        loss = mx.grad(lambda x: sk.scaled_dot_product_attention(**given | {name: x}).sum())
        assert wide(loss(given[name])).any()

    with sk.simulate(checked=False):
        step(0), step(1)
        with mock.patch.object(rules, "with_rules", None):
            step(2), step(3)


def test_packed_codes_have_no_derivative():
    given = arguments(sized(QUANTIZED, 1, 2, 1, 65, 70))

    def of_codes(packed):
        return sk.scaled_dot_product_attention(**given | {"k": given["k"]._replace(packed=packed)})

    with sk.simulate(), pytest.raises(ValueError, match="no derivative"):
        mx.vjp(of_codes, [given["k"].packed], [normal(given["q"].shape, mx.bfloat16)])


@pytest.mark.sweep(keep=["plain-kit"])
@pytest.mark.parametrize("policy", ["kit", "auto"])
@pytest.mark.parametrize("op", ["plain", "flex"])
def test_explain_lists_the_plans_of_both_passes(op, policy):
    given = arguments(sized(WITH_LSE, 1, 2, 1, 66, 40))
    attend = sk.scaled_dot_product_attention
    if op == "flex":
        attend = functools.partial(sk.flex_attention, score_mod=lambda s, b, h, i, j: 2 * s)
    step = mx.grad(lambda q: attend(q, given["k"], given["v"], scale=0.1).sum())
    with sk.simulate(checked=False) as run, sk.policy(policy):
        plans = sk.explain(step, given["q"])
        assert not run.launches
        step(given["q"])
    assert [plan.kernel for plan in plans] == ["attention", "attention_dq", "attention_dkv"]
    assert plans == list(dict.fromkeys(launch.plan for launch in run.launches))


def test_explain_raises_where_the_gradient_would():
    q = mx.zeros((1, 1, 9, 512), mx.float16)
    step = mx.grad(lambda q: sk.scaled_dot_product_attention(q, q, q, scale=1).sum())
    with sk.policy("kit"), pytest.raises(sk.UnsupportedError, match="backward kernel"):
        sk.explain(step, q, chip="m3-max")
    with sk.policy("auto"):
        assert [plan.layer for plan in sk.explain(step, q, chip="m3-max")] == ["steel", "stock"]
