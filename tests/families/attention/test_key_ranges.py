"""key_ranges, against float64 under the mask that they stand for."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given as drawn
from hypothesis import strategies as st

import mlx_steelkit as sk
from tests.support.attention_cases import (
    BOOLEAN,
    EVERYTHING,
    LAYOUTS,
    PLAIN,
    QUANTIZED,
    arguments,
    assert_gradients,
    attend,
    decoding_layers,
    each_layer,
    every_layer,
    laid_out,
    lazily,
    on_stock,
    sized,
)
from tests.support.attention_reference import Reference, band
from tests.support.harness import on, seeded
from tests.support.ragged_cases import only_within

routes = pytest.mark.parametrize(
    "target", [pytest.param(None, id="stock"), *on("m3-max", "m5-max").args[1]]
)


def ranged(problem, ranges):
    """The call's arguments, with NaN outside the ranges, and the reference's."""
    clean, ranges = arguments(problem), mx.array(ranges)
    keys, mask = mx.arange(problem.keys), clean.get("mask")
    seen = ((keys >= ranges[:, :1]) & (keys < ranges[:, 1:]))[:, None, None]
    if isinstance(mask, str):
        mask = mx.array(band(problem.queries, problem.keys, True))
    if mask is not None:
        seen = seen & mask if mask.dtype == mx.bool_ else mx.where(seen, mask, -mx.inf)
    given = clean | {role: only_within(clean[role], ranges) for role in "kv"}
    if problem.extra_dim:
        given["qk_extra"] = clean["qk_extra"][0], only_within(clean["qk_extra"][1], ranges)
    return given | {"key_ranges": ranges}, clean | {"mask": seen}


def assert_right(target, problem, ranges, layout="contiguous"):
    given, known = ranged(problem, ranges)
    given = {name: laid_out(x, layout) for name, x in given.items()}
    if target:
        result, plan = attend(target, given, problem.has_lse)
        assert plan.problem.ranged
    else:
        with on_stock() as plans:
            result = sk.scaled_dot_product_attention(**given, return_lse=problem.has_lse)
        (plan,) = plans
    Reference(**known, plans=[plan]).check(result)
    return plan


def assert_right_gradients(target, problem, ranges):
    given, known = ranged(problem, ranges)
    ranges = given.pop("key_ranges")

    def op(**arrays):
        return sk.scaled_dot_product_attention(**arrays, key_ranges=ranges)

    return assert_gradients(target, given, problem.has_lse, op, **known)


def ranges_of(keys):
    """Some are empty, backwards, or reach far outside the keys."""
    end = st.integers(-3, keys + 3) | st.sampled_from([0, keys, -(2**31), 2**31 - 1])
    return st.lists(
        st.lists(end, min_size=2, max_size=2).map(sorted) | st.tuples(end, end).map(list),
        min_size=2,
        max_size=4,
    )


bands = st.tuples(st.booleans(), st.just(0) | st.integers(1, 150))


@pytest.mark.sweep
@decoding_layers
def test_decoding(target):
    @seeded("decoding")
    @drawn(ranges_of(1100), bands)
    def holds(ranges, band):
        problem = sized(PLAIN, len(ranges), 8, 2, 1, 1100, causal=band[0], window=band[1] * 7)
        assert_right(target, problem, ranges)

    holds()


@pytest.mark.sweep(keep=["m3-max"])
@every_layer
def test_prompts(target):
    @seeded("prompts")
    @drawn(ranges_of(150), bands, st.integers(65, 170))
    def holds(ranges, band, queries):
        problem = sized(PLAIN, len(ranges), 2, 1, queries, 150, causal=band[0], window=band[1])
        assert_right(target, problem, ranges)

    holds()


@pytest.mark.sweep
@each_layer
def test_gradients(target):
    @seeded("gradients")
    @drawn(ranges_of(150), bands, st.integers(65, 100))
    def holds(ranges, band, queries):
        problem = sized(PLAIN, len(ranges), 2, 1, queries, 150, causal=band[0], window=band[1])
        assert_right_gradients(target, problem, ranges)

    holds()


SOME = [[0, 301], [130, 141], [7, 7], [45, 290]]


@pytest.mark.sweep(keep=["everything-70-stock", "quantized-3-stock", "boolean-3-stock"])
@routes
@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize(
    "problem", [EVERYTHING, QUANTIZED, BOOLEAN], ids=["everything", "quantized", "boolean"]
)
def test_other_options(target, problem, queries):
    assert_right(target, sized(problem, 4, 4, 2, queries, 301), SOME)


@pytest.mark.parametrize("queries", [1, 70, 320])
@pytest.mark.parametrize(
    "problem",
    [replace(PLAIN, causal=True, window=99), replace(PLAIN, mask="bfloat16")],
    ids=["band", "added"],
)
def test_the_stock_route(problem, queries):
    assert_right(None, sized(problem, 4, 2, 1, queries, 301), SOME)


@pytest.mark.sweep(keep=["stock"])
@routes
def test_gradients_under_a_mask_with_the_lse(target):
    assert_right_gradients(target, sized(BOOLEAN, 4, 2, 1, 70, 301), SOME)


def test_gradients_on_stock():
    assert_right_gradients(None, sized(PLAIN, 4, 2, 1, 70, 301, causal=True), SOME)


@pytest.mark.sweep
@each_layer
def test_any_strides(target):
    for layout in LAYOUTS:
        assert_right(target, sized(PLAIN, 4, 2, 1, 70, 301), SOME, layout)


@pytest.mark.sweep
@pytest.mark.parametrize("chip", ["m3-max", "m5-max"])
def test_keys_outside_the_ranges_are_not_read(chip):
    """Forward or backward: padding that is whole tiles adds not one byte."""

    def traffic(padding):
        given, _ = ranged(
            sized(PLAIN, 2, 2, 1, 70, 128 + 2 * padding), [[padding, padding + 128], [0, 0]]
        )
        arrays = [given.pop(role) for role in "qkv"]
        with sk.simulate(chip) as run:
            mx.eval(mx.grad(lambda x: sk.scaled_dot_product_attention(*x, **given).sum())(arrays))
        found = [each.counters.buffers for each in run.launches]
        return [(each["k"][0], each["v"][0]) for each in found if "k" in each]

    assert len(bare := traffic(0)) == 3 and min(map(min, bare)) > 0
    assert traffic(128) == bare


@lazily
def test_vmap_joins_the_batch(target):
    problem = sized(PLAIN, 2, 2, 1, 3, 301)
    given, ranges = arguments(problem), mx.array(SOME).reshape(2, 2, 2)
    with target.kit() as plans:
        found = mx.vmap(lambda x: sk.scaled_dot_product_attention(**given, key_ranges=x))(ranges)
    for result, each in zip(found, ranges, strict=True):
        Reference(**ranged(problem, each)[1], plans=plans).check(result)


@pytest.mark.parametrize("dtype", [mx.int64, mx.uint64, mx.uint32, mx.uint8])
def test_ranges_may_be_any_integers(dtype):
    problem = sized(PLAIN, 2, 2, 1, 3, 101)
    given, known = ranged(problem, [[5, 101], [0, 70]])
    given["key_ranges"] = mx.array(np.array([[5, mx.iinfo(dtype).max], [0, 70]], np.uint64)).astype(
        dtype
    )
    with on_stock() as plans:
        result = sk.scaled_dot_product_attention(**given)
    Reference(**known, plans=plans).check(result)


@pytest.mark.parametrize(
    ("ranges", "error", "message"),
    [
        (mx.array([0, 5]), ValueError, r"key_ranges must .* \(1, 2\)"),
        (mx.zeros((1, 2)), ValueError, "key_ranges must hold integers, not float32"),
        ([[0, 5]], TypeError, "key_ranges must be an mx.array, not list"),
    ],
)
def test_bad_ranges_raise_at_the_call(ranges, error, message):
    with pytest.raises(error, match=message):
        sk.scaled_dot_product_attention(**arguments(PLAIN), key_ranges=ranges)
