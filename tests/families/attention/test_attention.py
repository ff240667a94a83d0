"""The results of scaled_dot_product_attention's kernels, against float64 and against MLX."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_steelkit as sk
from mlx_steelkit.core.quantized import Format
from tests.support.attention_cases import (
    BOOLEAN,
    CAPPED,
    EVERYTHING,
    LAYOUTS,
    MASKED,
    PLAIN,
    Q4,
    Q8,
    QUANTIZED,
    WITH_LSE,
    arguments,
    assert_right,
    attend,
    decoding_layers,
    each_layer,
    every_layer,
    form,
    laid_out,
    random_mask,
    sized,
)
from tests.support.attention_reference import Reference, band
from tests.support.formats import MXFP4, MXFP8, NVFP4, wide
from tests.support.harness import UNIT_ROUNDOFF, assert_within, normal, on, seeded, tf32_variable
from tests.support.strategies import operands

MIXED_CACHE = form("float16", 128, key_format=Q8, value_format=Q4, mask="bool", sinks=True)
ODD_CACHE = form("bfloat16", 96, key_format=MXFP4, value_format=Format("affine", 3, 32))
LATENT = form("bfloat16", 512, extra_dim=64)

PREFILL = {
    "plain": PLAIN,
    "lse": WITH_LSE,
    "192/128, boolean mask, sinks": MASKED,
    "256, softcap": CAPPED,
    "every option": EVERYTHING,
    "8, negative scale": form("float16", 8, scale=-0.7, has_lse=True),
    "248/136": form("bfloat16", 248, 136),
    "4 bits": QUANTIZED,
    "8 and 4 bits, boolean mask, sinks": MIXED_CACHE,
    "mxfp4 and 3 bits, added mask": replace(ODD_CACHE, mask="bfloat16"),
    "nvfp4 values alone": form("float16", 40, 208, value_format=NVFP4, softcap=4.0),
}

# With (heads, their K and V's heads, queries, keys).
DECODING = {
    "one row": (WITH_LSE, 3, 3, 1, 203),
    "one row, split": (form("bfloat16", 128), 2, 2, 1, 1101),
    "two heads, every option": (EVERYTHING, 4, 2, 1, 77),
    "two queries, 4 bits": (QUANTIZED, 2, 2, 2, 130),
    "two heads, mxfp4 and 3 bits, split": (ODD_CACHE, 2, 1, 1, 1030),
    "one row of 248/136": (PREFILL["248/136"], 2, 2, 1, 50),
    "three heads, 192/128": (MASKED, 6, 2, 1, 99),
    "15 rows, every option, split": (EVERYTHING, 3, 1, 5, 1077),
    "28 rows, 8 and 4 bits, split": (MIXED_CACHE, 4, 1, 7, 1025),
    "two tiles": (WITH_LSE, 11, 1, 8, 70),
    "256, softcap": (CAPPED, 4, 1, 1, 61),
    "mxfp8 keys alone": (form("bfloat16", 64, key_format=MXFP8), 4, 1, 1, 90),
    "512, one row": (form("float16", 512), 1, 1, 1, 45),
    "latent": (LATENT, 16, 1, 1, 75),
    "latent, 4 bits, split": (replace(LATENT, key_format=Q4, value_format=Q4), 5, 1, 1, 1024),
}


@pytest.mark.sweep(
    keep=["plain-m3-max", "plain-m5-max", "plain.*m1-m4", "every option-m3-max", "^4 bits-m5-max"]
)
@every_layer
@pytest.mark.parametrize("problem", PREFILL.values(), ids=PREFILL)
def test_prefill(target, problem):
    assert_right(target, sized(problem, 2, 4, 2, 65, 37))
    assert_right(target, sized(problem, 1, 2, 1, 70, 141, causal=True, window=75), seed=1)
    assert_right(target, sized(problem, 1, 1, 1, 133, 66, causal=True), seed=2)


@pytest.mark.sweep(keep=["one row", "two queries, 4 bits", "two tiles"])
@decoding_layers
@pytest.mark.parametrize("case", DECODING.values(), ids=DECODING)
def test_decoding(target, case):
    problem = sized(case[0], 2, *case[1:])
    plan = assert_right(target, problem)
    assert plan.kernel == "attention_decode" + "_split" * (problem.keys >= 1024)
    window = 1024 if problem.keys >= 1024 else 19
    assert_right(target, replace(problem, batch=1, causal=True, window=window), seed=1)


@pytest.mark.sweep
@every_layer
def test_few_tiles_of_queries_over_many_keys(target):
    """Under causality the parts differ in length. Masks and sinks count once across them."""
    plan = assert_right(target, sized(WITH_LSE, 1, 1, 1, 21, 1601, causal=True))
    assert plan.parts > 1
    assert assert_right(target, sized(EVERYTHING, 1, 2, 1, 11, 1100)).parts > 1


@pytest.mark.sweep
@decoding_layers
def test_more_parts_than_one_burst(target):
    plan = assert_right(target, sized(WITH_LSE, 1, 1, 1, 1, 18001))
    assert plan.parts > 32


@decoding_layers
def test_parts_with_no_visible_key(target):
    problem, keys = sized(EVERYTHING, 1, 3, 1, 5, 1077), np.arange(1077)
    seen = np.stack([keys < 3, keys > 1070, keys == 600, keys < 0, keys >= 0])
    mask = mx.array(np.where(seen, 0, -np.inf), mx.float16)
    assert assert_right(target, problem, mask=mask).parts > 1


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", "m5-max", "m5-max:m1-m4", gpu=False)
def test_float32(target):
    plan = assert_right(target, sized(form("float32", 64), 2, 2, 1, 70, 99, causal=True))
    assert ("TF32" in plan.reason) == (plan.layer == "nax")


@pytest.mark.sweep(keep=["20"])
@on("m5-max", gpu=False)
@pytest.mark.parametrize("queries", [1, 20])
def test_strict_float32_on_an_m5(target, queries):
    given = arguments(sized(form("float32", 64), 1, 1, 1, queries, 99))
    with tf32_variable("0"), target.kit() as plans:
        result = sk.scaled_dot_product_attention(**given)
    assert [plan.layer for plan in plans] == ["steel"]
    Reference(**given).check(result)


def tallies(seen, dim, dtype):
    """Keys that no logit tells apart, and values that count them, by their position modulo dim."""
    queries, keys = seen.shape
    marks = np.arange(keys)[:, None] % dim == np.arange(dim)
    given = {"q": mx.zeros((1, 2, queries, dim), dtype), "k": normal((1, 1, keys, dim), dtype)}
    counts = seen.astype(float) @ marks
    return given | {"v": mx.array(marks).astype(dtype)[None, None], "scale": 1.0}, counts


@pytest.mark.sweep(keep=["7-129-True-m3-max"])
@every_layer
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 130), (7, 3), (7, 129), (33, 33), (64, 128), (130, 63), (129, 161)]
)
def test_each_query_sees_exactly_its_band(target, queries, keys, causal):
    for window in (-1, 1, 2, 32, 33, 64, 97, keys - 1, keys, 2**31 - 1):
        given, counts = tallies(band(queries, keys, causal, window), 64, mx.float16)
        given |= {"mask": "causal" if causal else None, "window_size": window}
        (out, lse), _ = attend(target, given, return_lse=True, checked=window in (-1, 33))
        totals = np.broadcast_to(counts.sum(1), (1, 2, queries))
        np.testing.assert_array_equal(np.rint(np.exp(wide(lse))), totals, f"window {window}")
        shares = counts / np.maximum(totals[..., None], 1)
        assert_within(out, shares, 1.01 * UNIT_ROUNDOFF[mx.float16] * shares)


STRIDED = {
    "prefill": sized(EVERYTHING, 2, 2, 1, 65, 45),
    "quantized prefill": sized(QUANTIZED, 2, 2, 2, 65, 45, causal=True),
    "two rows": sized(EVERYTHING, 2, 4, 2, 1, 77),
    "two quantized rows": sized(QUANTIZED, 2, 2, 2, 2, 77, causal=True),
    "many rows": sized(WITH_LSE, 2, 11, 1, 8, 45),
}


@pytest.mark.sweep(keep=["^prefill-m3-max", "two quantized rows-m3-max"])
@each_layer
@pytest.mark.parametrize("problem", STRIDED.values(), ids=STRIDED)
def test_strides_change_no_bit(target, problem):
    given = arguments(problem)
    expected, plan = attend(target, given, problem.has_lse)
    Reference(**given, plans=[plan]).check(expected)
    names = list(LAYOUTS)
    for turn in range(1, len(names)):
        # Each array takes every layout, beside arrays of other layouts.
        strided = {
            role: laid_out(x, names[1 + (turn + i) % (len(names) - 1)])
            for i, (role, x) in enumerate(given.items())
        }
        result, _ = attend(target, strided, problem.has_lse)
        for found, wanted in zip(result, expected, strict=True):
            np.testing.assert_array_equal(wide(found), wide(wanted), f"turn {turn}")


@each_layer
@pytest.mark.parametrize("queries", [1, 65])
def test_a_giant_cache_is_not_copied(target, queries):
    keys, given = 2**24, arguments(sized(WITH_LSE, 1, 1, 1, queries, 200, causal=True, window=99))
    k, v = (mx.broadcast_to(given[role][:, :, :1], (1, 1, keys, 64)) for role in "kv")
    mx.eval(given, k, v)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    result, _ = attend(target, given | {"k": k, "v": v}, return_lse=True)
    mx.eval(result)
    assert mx.get_peak_memory() - before < keys
    Reference(**given | {"k": k[:, :, :200], "v": v[:, :, :200]}).check(result)


@each_layer
@pytest.mark.parametrize("queries", [1, 65])
def test_joining_the_heads_afterwards_is_free(target, queries):
    (out, _), _ = attend(target, arguments(sized(WITH_LSE, 2, 3, 3, queries, 40)), return_lse=True)
    by_token = out.transpose(0, 2, 1, 3)
    mx.eval(by_token)
    assert np.array(by_token, copy=False).flags.c_contiguous


@pytest.mark.sweep(keep=["added-m3-max"])
@each_layer
@pytest.mark.parametrize("problem", [BOOLEAN, EVERYTHING], ids=["boolean", "added"])
def test_masks_broadcast(target, problem):
    problem = sized(problem, 2, 2, 1, 66, 35, window=50)
    for shape in [(), (35,), (66, 1), (66, 35), (2, 1, 35), (2, 1, 1, 35), (2, 1, 66, 35)]:
        assert_right(target, problem, mask=random_mask(shape, problem.mask))
    # Metal puts so few elements in another address space.
    assert_right(target, sized(problem, 1, 1, 1, 65, 5), mask=random_mask((5,), problem.mask))


@on()
@pytest.mark.parametrize("mask", ["bool", "bfloat16"])
@pytest.mark.parametrize("dim", [64, 128])
def test_each_way_that_hopper_loads_a_mask(target, dim, mask):
    """In pairs, singly or by strides, over whole blocks of keys and a last, shorter one."""
    for keys in (262, 259):
        problem = sized(form("bfloat16", dim, mask=mask), 2, 2, 1, 133, keys)
        for shape in [(2, 1, 1, keys), (1, 2, 133, keys)]:
            for layout in ("contiguous", "odd offset", "transposed", "reversed"):
                assert_right(target, problem, mask=laid_out(random_mask(shape, mask), layout))


@pytest.mark.sweep
@each_layer
def test_added_masks_of_integers_and_of_the_lowest_float(target):
    problem = sized(EVERYTHING, 1, 2, 1, 66, 35)
    assert_right(target, problem, mask=(3 * normal((66, 35), mx.float32)).astype(mx.int8))
    problem = sized(PREFILL["mxfp4 and 3 bits, added mask"], 1, 2, 1, 66, 70)
    lowest = mx.array(mx.finfo(mx.bfloat16).min, mx.bfloat16)
    assert_right(target, problem, mask=mx.where(mx.arange(70) >= 66, 0, lowest))


@each_layer
@pytest.mark.parametrize("sink", [-np.inf, -60000.0, 60000.0])
def test_sinks_far_from_the_logits(target, sink):
    problem = sized(EVERYTHING, 1, 2, 1, 66, 35)
    assert_right(target, problem, sinks=mx.array([sink, 1.0], mx.float16))


@pytest.mark.sweep(keep=["falling-1-1-.*m3-max", "rising-1-70-.*m3-max", "rising-1-70-.*m5-max"])
@each_layer
@pytest.mark.parametrize(("heads", "queries", "keys"), [(1, 1, 203), (11, 8, 70), (1, 70, 141)])
@pytest.mark.parametrize("trend", [-1, 1], ids=["falling", "rising"])
def test_large_logits(target, heads, queries, keys, trend):
    """Products pass float16's range, and the peak moves with every block or with none."""
    problem = sized(WITH_LSE, 1, heads, 1, queries, keys, causal=True)
    given = arguments(problem)
    q, k = given["q"], given["k"]
    q[..., 0], k[..., 0] = 300, 400 + trend * mx.arange(keys)
    assert_right(target, problem, q=q, k=k, scale=0.01)
    assert_right(target, problem, q=q, k=-k, scale=0.25)
    assert_right(target, problem, q=100 * given["q"][..., ::-1], k=k, scale=1.0)


@each_layer
def test_a_softcap_saturates(target):
    for scale, cap in [(1e3, 30.0), (1e30, 2.0), (0.1, 1e4), (0.1, 1e-3), (0.0, 5.0)]:
        assert_right(target, sized(EVERYTHING, 1, 1, 1, 65, 40, scale=scale, softcap=cap))


@pytest.mark.sweep(keep=["^0.0-m3-max"])
@each_layer
@pytest.mark.parametrize("scale", [0.0, 1e-38, -1e-38])
def test_a_vanishing_scale_still_hides_keys(target, scale):
    problem = sized(PREFILL["8, negative scale"], 1, 2, 1, 70, 50, causal=True)
    assert_right(target, replace(problem, scale=scale))


@each_layer
def test_nan_stays_in_the_rows_that_read_it(target):
    given = arguments(sized(WITH_LSE, 1, 2, 2, 70, 70, causal=True))
    reference = Reference(**given)
    given["q"][0, 0, 5, 3] = given["k"][0, 1, 40, 9] = mx.nan
    (out, lse), _ = attend(target, given, return_lse=True)
    spoiled = np.stack([np.arange(70) == 5, np.arange(70) >= 40])[None]
    assert np.isnan(wide(out)[spoiled]).all() and np.isnan(wide(lse)[spoiled]).all()
    reference.out.map(lambda x: x[~spoiled]).check(mx.array(wide(out)[~spoiled], mx.float32))


@each_layer
@pytest.mark.parametrize(("dim", "value_dim"), [(57, 63), (64, 61), (60, 64)])
def test_other_head_dims_are_padded(target, dim, value_dim):
    for queries in (1, 66):
        odd = replace(WITH_LSE, dim=dim, value_dim=value_dim, causal=True)
        assert_right(target, sized(odd, 2, 2, 2, queries, 70))


@each_layer
def test_one_head_of_extra_keys_serves_all(target):
    given = arguments(sized(EVERYTHING, 2, 4, 2, 65, 37))
    q_extra, k_extra = given["qk_extra"]
    result, _ = attend(target, given | {"qk_extra": (q_extra, k_extra[:, :1])}, return_lse=True)
    Reference(**given | {"qk_extra": (q_extra, mx.repeat(k_extra[:, :1], 2, 1))}).check(result)


@pytest.mark.sweep(keep=["2-m3-max", "70-m5-max"])
@each_layer
@pytest.mark.parametrize("queries", [2, 70])
def test_a_cache_that_mlx_quantized(target, queries):
    """As mlx-lm keeps it: grown in steps, and sliced to the tokens so far."""

    def cache(seed):
        parts = mx.quantize(normal((2, 2, 256, 64), mx.bfloat16, seed), 64, 4)
        return sk.Quantized(*(x[..., :131, :] for x in parts), 64, 4)

    problem = sized(QUANTIZED, 2, 2, 2, queries, 131, causal=True, scale=0.125)
    assert_right(target, problem, k=cache(1), v=cache(2))


@st.composite
def problems(draw):
    lengths = st.sampled_from([65, 96, 127, 128, 129]) | st.integers(65, 140)
    problem = draw(st.sampled_from([PLAIN, WITH_LSE, BOOLEAN, MASKED]))
    kv_heads, group = draw(st.sampled_from([(1, 1), (1, 2), (2, 1), (1, 3), (2, 2)]))
    queries = draw(st.integers(1, 64) if problem is PLAIN else lengths)
    sizes = draw(st.integers(1, 2)), kv_heads * group, kv_heads, queries
    return sized(
        problem,
        *sizes,
        draw(st.integers(1, 70) | lengths),
        causal=draw(st.booleans()),
        window=draw(st.just(0) | st.integers(1, 100)),
        scale=problem.scale * draw(st.sampled_from([1, 0.5, 16])),
    )


@pytest.mark.sweep
@every_layer
@pytest.mark.parametrize("stream", range(2))
def test_random_problems_agree_with_float64_and_mlx(target, stream):
    @seeded(f"{target} {stream}")
    @given(problems(), st.data())
    def agree(problem, data):
        found = arguments(problem)
        for role in "qkv":
            found[role] = data.draw(
                operands(found[role].shape, found[role].dtype), label=role
            ).build()
        result, plan = attend(target, found, problem.has_lse)
        reference = Reference(**found, plans=[plan])
        reference.check(result)

        with mx.stream(mx.cpu):
            widened = {role: mx.contiguous(found[role].astype(mx.float32)) for role in "qkv"}
            stock = wide(mx.fast.scaled_dot_product_attention(**found | widened))
        # MLX has no one answer for a query that sees no key.
        stock = np.where(reference.seen.any(3, keepdims=True), stock, 0)
        assert_within(result[0] if problem.has_lse else result, stock, 2 * reference.out.bound)

    agree()
