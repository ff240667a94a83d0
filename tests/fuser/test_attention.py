"""The rules for attention, as MLX's op and as people write it by hand."""

import math

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_steelkit as sk
from mlx_steelkit.fuser.graph import Graph, Node, Value, make, replace
from mlx_steelkit.fuser.rewrite import evaluate
from mlx_steelkit.fuser.rules import attention
from tests.support.fusing import (
    arrays,
    assert_close,
    check,
    check_gradients,
    check_kernels,
    gradients,
    plans_of,
)

Q, KV, GROUPED = (2, 4, 3, 16), (2, 4, 5, 16), (2, 2, 5, 16)
SCORES = (2, 4, 3, 5)
DTYPES = [mx.float32, mx.float16, mx.bfloat16]
sdpa = mx.fast.scaled_dot_product_attention


def t(x):
    return x.swapaxes(-1, -2)


def attend(q, k, v, change=lambda s: s):
    return mx.softmax(change(q @ t(k) / 4), axis=-1) @ v


def grouped(q, k, v):
    return attend(q.reshape(2, 2, 2, 3, 16), k[:, :, None], v[:, :, None]).reshape(Q)


def einsums(q, k, v, bias):
    scores = mx.einsum("bqhgd,bkhd->bhgqk", q, k) * 0.25 + bias
    return mx.einsum("bhgqk,bkhd->bqhgd", mx.softmax(scores, axis=-1), v)


def exponentials(q, k, v):
    scores = q @ t(k)
    weights = mx.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def upcast(q, k, v):
    scores = (q * 0.5) @ t(k * 0.5)
    return mx.softmax(scores.astype(mx.float32), axis=-1).astype(q.dtype) @ v


def sunk(q, k, v, sinks, change=lambda s: s):
    logits = mx.concatenate([change(q @ t(k) / 4), mx.broadcast_to(sinks, (*Q[:-1], 1))], axis=-1)
    return mx.softmax(logits, axis=-1)[..., :-1] @ v


def latent(q, k, v, q2, k2, mask):
    rotary = mx.where(mask, (q2 * 0.25) @ t(k2), mx.finfo(q.dtype).min)
    return sdpa(q, k, v, scale=0.25, mask=rotary)


FORMS = {
    "by hand": (attend, [Q, KV, KV], {"scale": 0.25, "group": 1}),
    "one head": (attend, [Q[2:], KV[2:], (5, 8)], {"value_dim": 8}),
    "flat heads": (attend, [Q[1:], KV[1:], KV[1:]], {}),
    "shared keys": (attend, [Q[1:], KV[2:], KV[2:]], {}),
    "keys shared by the batch": (attend, [Q, KV[1:], KV[1:]], {}),
    "shared queries": (attend, [Q[2:], KV, KV], {}),
    "one key head": (attend, [Q, (2, 1, 5, 16), (2, 1, 5, 16)], {"group": 4}),
    "one key head, many value heads": (attend, [Q, (2, 1, 5, 16), KV], {"group": 1}),
    "grouped": (grouped, [Q, GROUPED, GROUPED], {"group": 2}),
    "repeated": (
        lambda q, k, v: attend(q, mx.repeat(k, 2, 1), mx.repeat(v, 2, 1)),
        [Q, GROUPED, GROUPED],
        {"group": 2},
    ),
    "tiled": (
        lambda q, k, v: attend(q, mx.tile(k, (1, 2, 1, 1)), mx.tile(v, (1, 2, 1, 1))),
        [Q, GROUPED, GROUPED],
        {"group": 1},
    ),
    "einsums": (einsums, [(2, 3, 2, 4, 16), (2, 5, 2, 16), (2, 5, 2, 16), (3, 5)], {"group": 4}),
    "exponentials": (exponentials, [Q, KV, KV], {}),
    "upcast": (upcast, [Q, KV, KV], {"scale": 0.25}),
    "softcap": (
        lambda q, k, v: attend(q, k, v, lambda s: mx.tanh(s / 2) * 2),
        [Q, KV, KV],
        {"softcap": 2, "scale": 0.25},
    ),
    "biases": (
        lambda q, k, v, a, b: attend(q, k, v, lambda s: a + s - b),
        [Q, KV, KV, (4, 1, 5), (2, 1, 3, 5)],
        {},
    ),
    "two products": (
        lambda q, k, v, q2, k2: attend(q, k, v, lambda s: s + q2 @ t(k2) / 8),
        [Q, KV, KV, (2, 4, 3, 8), (2, 1, 5, 8)],
        {"extra_dim": 8},
    ),
    "sinks last": (sunk, [Q, KV, KV, (4, 1, 1)], {"sinks": True}),
    "op": (lambda *qkv: sdpa(*qkv, scale=0.25), [Q, GROUPED, GROUPED], {"group": 2}),
    "op, causal": (
        lambda *qkv: sdpa(*qkv, scale=0.25, mask="causal"),
        [Q, GROUPED, GROUPED],
        {"causal": True, "mask": None, "window": 0},
    ),
    "op, one query": (
        lambda *qkv: sdpa(*qkv, scale=0.25, mask="causal", window_size=2),
        [(2, 4, 1, 16), GROUPED, GROUPED],
        {"mask": None, "window": 2},
    ),
    "op, more queries than keys": (
        lambda *qkv: sdpa(*qkv, scale=0.25, mask="causal"),
        [(2, 4, 7, 16), KV, KV],
        {"mask": "bool"},
    ),
    "op, window and sinks": (
        lambda q, k, v, s: sdpa(q, k, v, scale=0.25, mask="causal", window_size=2, sinks=s),
        [Q, GROUPED, GROUPED, (4,)],
        {"causal": True, "window": 2, "sinks": True},
    ),
    "op, additive": (
        lambda q, k, v, m: sdpa(q, k, v, scale=0.25, mask=m),
        [Q, GROUPED, GROUPED, (4, 3, 5)],
        {},
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(name):
    fn, shapes, facts = FORMS[name]
    (plan,) = check(fn, *arrays(*shapes), ops="attention")
    assert {fact: getattr(plan.problem, fact) for fact in facts} == facts
    check(fn, *arrays(*shapes, dtype=mx.float16), ops="attention")
    check_gradients(fn, *arrays(*shapes))


def test_returned_scores_are_a_product_of_their_own():
    def fn(q, k, v):
        return mx.softmax(s := q @ t(k) / 4, axis=-1) @ v, s

    check(fn, *arrays(Q, KV, KV), ops="attention matmul+")
    check_gradients(fn, *arrays(Q, KV, KV))


def changed(change):
    return lambda q, k, v: attend(q, k, v, change)


NEAR_MISSES = {
    "weights returned": lambda q, k, v: ((p := mx.softmax(q @ t(k), axis=-1)) @ v, p),
    "scores used": lambda q, k, v: (mx.softmax(s := q @ t(k), axis=-1) @ v, s.max(-1)),
    "over the queries": lambda q, k, v: mx.softmax(q @ t(k), axis=-2) @ v,
    "weights scaled by row": lambda q, k, v: (mx.softmax(q @ t(k), axis=-1) * q[..., :1]) @ v,
    "weights on the right": lambda q, k, v: t(q) @ mx.softmax(q @ t(k), axis=-1),
    "weights transposed": lambda q, k, v: t(mx.softmax(q @ t(k), axis=-1)) @ q,
    "a small fill": changed(lambda s: mx.where(mx.arange(5) > 1, s, -1.0)),
    "a cap after a mask": changed(lambda s: mx.tanh(mx.where(mx.arange(5) > 1, s, -1e9))),
    "a scale after a bias": changed(lambda s: (s + mx.arange(5)) * 2),
    "subtracted from": changed(lambda s: mx.arange(5) - s),
    "divided into": changed(lambda s: 1 / (s + 99)),
    "heads exchanged": changed(lambda s: s.reshape(4, 2, 3, 5).swapaxes(0, 1)),
    "rows joined": changed(lambda s: s.reshape(2, 4, 5, 3).swapaxes(2, 3)),
    "truncated": changed(lambda s: s.astype(mx.int32).astype(s.dtype)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_as_products(name):
    plans = check(NEAR_MISSES[name], *arrays(Q, KV, KV), ops=None)
    assert [plan.op for plan in plans] == ["matmul"] * 2


def i_and_j(queries=3, keys=5, dtype=mx.int32):
    return mx.arange(keys - queries, keys, dtype=dtype)[:, None], mx.arange(keys, dtype=dtype)


def hidden_unless(condition, dtype=mx.int32):
    return lambda s: mx.where(condition(*i_and_j(dtype=dtype)), s, -math.inf)


@pytest.mark.parametrize(
    ("change", "window"),
    [
        (hidden_unless(lambda i, j: i >= j), 0),
        (hidden_unless(lambda i, j: ~(j > i)), 0),
        (hidden_unless(lambda i, j: (j < i + 1) & (i < j + 3)), 3),
        (hidden_unless(lambda i, j: mx.tri(3, 5, 2, dtype=mx.bool_)), 0),
        (lambda s: mx.where(mx.less(*i_and_j()), -1e9, s), 0),
        (lambda s: s + mx.less(*i_and_j()) * -1e9, 0),
        (lambda s: s + mx.where(mx.greater_equal(*i_and_j()), 0, -math.inf), 0),
        (lambda s: s + mx.less(*i_and_j()) * -2.0, None),
        (hidden_unless(lambda i, j: i > j), None),
        (hidden_unless(lambda i, j: i <= j), None),
        (hidden_unless(lambda i, j: (i >= j) | (j == 4)), None),
        (hidden_unless(lambda i, j: i + i >= j), None),
        (hidden_unless(lambda i, j: i - j >= 0, mx.uint32), None),
        (hidden_unless(lambda i, j: (i >= j) & (mx.arange(4)[:, None, None] >= j)), None),
    ],
)
def test_causal_masks_are_recognised(change, window):
    (plan,) = check(changed(change), *arrays(Q, KV, KV), ops="attention")
    assert (plan.problem.window if plan.problem.causal else None) == window


def visible():
    """The second query of the first sequence sees no key."""
    return (arrays((2, 1, 3, 5), seed=7)[0] > -0.5) & (mx.arange(6) != 1).reshape(2, 1, 3, 1)


def lowest(x):
    return mx.finfo(x.dtype).min


def addend(s, mask, fill):
    return mx.where(mask, 0, mx.array(fill, s.dtype))


MASKS = {
    "where lowest": lambda s, m: mx.where(m, s, lowest(s)),
    "where -inf": lambda s, m: mx.where(m, s, -math.inf),
    "where -1e4": lambda s, m: mx.where(~m, -1e4, s),
    "where -1e9": lambda s, m: mx.where(m, s, -1e9),
    "where, then narrowed": lambda s, m: mx.where(m, s.astype(mx.float32), -1e9).astype(s.dtype),
    "plus lowest": lambda s, m: s + addend(s, m, lowest(s)),
    "plus -1e9": lambda s, m: s + addend(s, m, -1e9),
    "plus -inf": lambda s, m: s + addend(s, m, -math.inf),
    "plus lowest twice": lambda s, m: (
        s + addend(s, m, lowest(s)) + addend(s, m[:1, :, :1], lowest(s))
    ),
    "bias, then where": lambda s, m: mx.where(m, s + mx.arange(5).astype(s.dtype), lowest(s)),
    "where, then -inf": lambda s, m: mx.where(m, s, lowest(s)) + addend(s, m[1:, :, :1], -math.inf),
    "two fills": lambda s, m: mx.where(mx.arange(5) > 0, mx.where(m, s, lowest(s)), -math.inf),
}


def masked(name):
    return lambda q, k, v, mask: attend(q, k, v, lambda s: MASKS[name](s, mask))


@pytest.mark.parametrize("name", MASKS)
def test_a_row_that_is_all_masked_gives_what_a_softmax_does(name):
    for dtype in DTYPES:
        check(masked(name), *arrays(Q, KV, KV, dtype=dtype), visible(), ops="attention")
    if "-inf" not in name:
        check_gradients(masked(name), *arrays(Q, KV, KV), visible())


def masked_and_sunk(name):
    return lambda q, k, v, sinks, mask: sunk(q, k, v, sinks, lambda s: MASKS[name](s, mask))


def low_sinks(dtype):
    """Two of them tie with the scores that some of the masks leave."""
    return mx.array([0.5, -math.inf, -1e9, mx.finfo(dtype).min]).astype(dtype).reshape(4, 1, 1)


@pytest.mark.parametrize("name", MASKS)
def test_a_row_that_is_all_masked_shares_its_weight_with_its_sink(name):
    fn = masked_and_sunk(name)
    for dtype in DTYPES:
        check(fn, *arrays(Q, KV, KV, dtype=dtype), low_sinks(dtype), visible(), ops="attention")
    check_gradients(fn, *arrays(Q, KV, KV, (4, 1, 1)), visible())
    if "-inf" not in name:
        check_gradients(fn, *arrays(Q, KV, KV), low_sinks(mx.float32), visible())


def test_a_replaced_score_gets_no_gradient_in_a_row_that_is_all_masked():
    """Padding is added to every score, and a second mask then replaces the last one."""

    def fn(q, k, v, padding):
        return attend(q, k, v, lambda s: mx.where(mx.arange(5) < 4, s + padding, lowest(s)))

    given = *arrays(Q, KV, KV), mx.full((5,), mx.finfo(mx.float32).min)
    check(fn, *given, ops="attention")
    with sk.policy("stock"):
        (_, of_k, of_v, _), expected = gradients(sk.compile(fn), *given), gradients(fn, *given)
    assert not expected[1][:, :, 4].any() and not of_k[:, :, 4].any()
    assert_close(of_v, expected[2])


def test_a_second_product_gets_no_gradient_in_a_row_that_is_all_masked():
    """One mask replaces the first product. Another replaces the last key's sum of the two."""

    def fn(q, k, v, q2, k2, mask):
        first = mx.where(mask, q @ t(k), lowest(q))
        return mx.softmax(mx.where(mx.arange(5) < 4, first + q2 @ t(k2), lowest(q)), axis=-1) @ v

    given = *arrays(Q, KV, KV, Q, KV), mx.zeros(5, mx.bool_)
    check(fn, *given, ops="attention")
    with sk.policy("stock"):
        found, expected = list(gradients(sk.compile(fn), *given)), gradients(fn, *given)
    assert_close(found.pop(2), expected[2])
    assert not any(x.any() for x in found)


@pytest.mark.parametrize("dtype", [mx.float16, pytest.param(mx.bfloat16, marks=pytest.mark.sweep)])
def test_masked_rows_on_kernels(dtype):
    for name in MASKS:
        given = arrays(Q, KV, KV, dtype=dtype)
        check_kernels(masked(name), *given, visible(), ops="attention")
        check_kernels(masked_and_sunk(name), *given, low_sinks(dtype), visible(), ops="attention")


@pytest.mark.parametrize("scale", [8, 256])
def test_a_scale_that_float16_queries_would_not_survive(scale):
    q, k, v = arrays(Q, KV, KV, dtype=mx.float16)
    fn = lambda q, k, v: mx.softmax(q @ t(k) * scale, axis=-1) @ v  # noqa: E731
    check(fn, q * (2**16 // scale), k * 2**-16, v, ops="matmul+ matmul")


def narrowed(scores):
    return scores.astype(mx.bfloat16)


FAR = -4000 + 0.5 * mx.arange(5)  # bfloat16 has only multiples of 16 there
CAUSAL = mx.arange(2, 5)[:, None] >= mx.arange(5)
# Each takes bfloat16 scores.
MIXED = {
    "a mask, then a wide bias": lambda s: mx.where(CAUSAL, s, -math.inf) + FAR,
    "a bias, then a wide one": lambda s: s + narrowed(mx.arange(5)) + FAR,
    "wide biases that cancel": lambda s: narrowed(s + FAR[2:, None] - FAR),
    "biases that cancel, then a mask": lambda s: mx.where(
        CAUSAL, narrowed(s + FAR[2:, None] - FAR), -math.inf
    ),
    "swamped, then a wider mask": lambda s: (
        s + narrowed(mx.where(CAUSAL, -1e4, 0)) + mx.where(CAUSAL, 0, -1e9)
    ),
}


@pytest.mark.parametrize("name", MIXED)
def test_masks_are_rounded_where_the_plain_graph_rounds_them(name):
    def fn(q, k, v):
        return narrowed(mx.softmax(MIXED[name](q @ t(k) / 4), axis=-1)) @ v

    given = arrays(Q, KV, KV, dtype=mx.bfloat16)
    check(fn, *given, ops="attention")
    if "swamped" not in name:
        check_gradients(fn, *given)


def test_a_wider_mask_widens_the_result():
    q, k, v = arrays(Q, KV, KV, dtype=mx.float16)
    fn = lambda q, k, v, m: attend(q, k, v, lambda s: s + m)  # noqa: E731
    check(fn, q, k, v, mx.where(visible(), 0, -1e9), ops="attention", precision=mx.float16)


def test_a_product_that_cannot_be_a_second_term_is_a_bias():
    def fn(q, k, v, q2, k2):
        return sdpa(q, k, v, scale=0.25, mask=q2 @ t(k2))

    check(fn, *arrays(Q, GROUPED, GROUPED, Q, KV), ops="attention matmul")


def latent_arrays(dtype=mx.float32):
    return *arrays(Q, KV, KV, (2, 4, 3, 8), (2, 1, 5, 8), dtype=dtype), visible()


def test_latent_attention():
    for dtype in DTYPES:
        (plan,) = check(latent, *latent_arrays(dtype), ops="attention")
        assert plan.problem.extra_dim == 8
    check_gradients(latent, *latent_arrays())


def over_a_quantized_cache(q, k, v):
    from mlx_lm.models.base import quantized_scaled_dot_product_attention

    return quantized_scaled_dot_product_attention(q * 1, k, v, 0.125, "causal")


def quantized_arrays():
    q, k, v = arrays((2, 4, 3, 64), (2, 2, 5, 64), (2, 2, 5, 64))
    return q, mx.quantize(k, bits=8), mx.quantize(v, bits=8)


def test_quantized_caches():
    (plan,) = check(over_a_quantized_cache, *quantized_arrays(), ops="attention")
    assert plan.problem.is_quantized and plan.problem.causal and plan.problem.group == 2


@pytest.mark.sweep
def test_latent_and_quantized_attention_on_kernels():
    check_kernels(latent, *latent_arrays(), ops="attention")
    check_kernels(over_a_quantized_cache, *quantized_arrays(), ops="attention")


def test_multi_head_attention_with_its_causal_mask():
    layer = nn.MultiHeadAttention(32, 2)

    def fn(layer, x):
        return layer(x, x, x, layer.create_additive_causal_mask(x.shape[1]))

    plans = check(fn, layer, *arrays((2, 6, 32)), ops=None)
    assert [plan.problem.causal for plan in plans if "attention" in plan.op] == [True]


@pytest.mark.parametrize("mask", [None, "causal", "bool", "additive", "latent"])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_the_gpus_primitive(mask, has_sinks):
    """A CPU never makes one, so the graph is built by hand."""
    q, k, v, sinks, bias, q2, k2 = arrays(Q, GROUPED, GROUPED, (4,), SCORES, Q, (2, 1, 16, 5))
    masks = {"bool": [bias > -1], "additive": [bias], "latent": [q2, k2]}.get(mask, [])
    given = [q, k, v, *masks, *[sinks] * has_sinks]
    inputs = [Value(x.shape, x.dtype) for x in given]
    read = list(inputs)
    if mask == "latent":
        keys = make("Broadcast", inputs[4:5], (2, 4, 16, 5), q.dtype)
        read[3:5] = [make("Matmul", [inputs[3], keys], SCORES, q.dtype)]
    window = 2 if mask in ("causal", "additive") else -1
    arguments = 0.25, mask == "causal", has_sinks, window, False, False
    result = make("ScaledDotProductAttention", read, Q, q.dtype, *arguments)
    stand_in = Value(Q, q.dtype)
    graph = Graph(inputs, Node("Results", [stand_in], []))
    stand_in.readers.append(graph.results)
    replace(stand_in, result)

    attention.from_primitive(result.maker)
    (plan,) = plans_of(evaluate, graph, graph.nodes(), given)
    assert plan.problem.extra_dim == 16 * (mask == "latent")
    plain = q2 @ k2 if mask == "latent" else masks[0] if masks else mask
    options = {"mask": plain, "window_size": window, "sinks": sinks if has_sinks else None}
    assert_close(evaluate(graph, graph.nodes(), given), [sdpa(q, k, v, scale=0.25, **options)])
