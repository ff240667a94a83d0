"""The rules for rotary embeddings, routers and the experts' sum, and what they leave alone."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_steelkit as sk
from mlx_steelkit.families.rowwise.rope import Rope
from mlx_steelkit.families.rowwise.top_k import TopK
from mlx_steelkit.runtime.context import Route, Session, routed
from mlx_steelkit.tracer.size import drawn
from tests.support.fusing import arrays, assert_close, check, gradients, uncompiled
from tests.support.harness import FLOATS, GPU, needs_gpu, on, seeded


def rope(x, offset=3, dims=8, **changes):
    options = {"traditional": False, "base": 1e4, "scale": 1.0} | changes
    return mx.fast.rope(x, dims, offset=offset, **options)


def norm(x, weight, eps=1e-6):
    return mx.fast.rms_norm(x, weight, eps)


def heads(x):
    return x.transpose(0, 2, 1, 3)


def attention_inputs(q, k, q_weight, k_weight, offset, freqs=None):
    options = {"dims": 36} | ({} if freqs is None else {"freqs": freqs, "base": None})
    return [rope(heads(norm(x, w)), offset, **options) for x, w in ((q, q_weight), (k, k_weight))]


def yarn_inputs(q, k, offset):
    return [rope(1.25 * heads(x), offset, 80) for x in (q, k)]


def qk(batch=2, length=3, width=8, dtype=mx.float32):
    shapes = (batch, length, 4, width), (batch, length, 2, width), (width,), (width,)
    return arrays(*shapes, dtype=dtype)


@seeded("rope")
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 3)),
    st.sampled_from([2, 6, 8]),
    st.booleans(),
    st.sampled_from([None, 100.0, 5e5, 1e6]),
    st.sampled_from([1.0, 0.25]),
    st.sampled_from(["number", "scalar", "each"]),
    st.sampled_from([None, "before", "after"]),
    st.sampled_from([1.0, 1.25]),
    st.sampled_from(FLOATS),
)
def test_every_kind_of_rope_is_found(
    sizes, dims, traditional, base, scale, kind, normed, mscale, dtype
):
    def fn(q, k, q_weight, k_weight, offset, freqs):
        def one(x, weight):
            x = heads(norm(x, weight) if normed == "before" else x)
            x = norm(x, weight) if normed == "after" else x
            x = x if mscale == 1 else x.at[..., :dims].multiply(mscale)
            options = {"base": base, "freqs": None if base else freqs, "scale": scale}
            return rope(x, offset, dims, traditional=traditional, **options)

        return one(q, q_weight), one(k, k_weight)

    offset = {"number": 7, "scalar": mx.array(7), "each": 7 * mx.arange(sizes[0])}[kind]
    (plan,) = check(fn, *qk(*sizes, dtype=dtype), offset, 3.0 ** mx.arange(dims // 2), ops="rope")
    eps = pytest.approx(1e-6) if normed else None
    assert plan.problem.form == Rope(8, dims, traditional, base, scale, eps, mscale)


def test_a_new_offset_needs_no_new_trace():
    traces = []

    def fn(q, k, offset):
        traces.append(None)
        return rope(heads(q), offset), rope(heads(k), offset)

    fast, (q, k, *_) = sk.compile(fn), qk()
    with sk.simulate(), sk.policy("stock"):
        fast(q, k, mx.array(0))
        before, found = len(traces), fast(q, k, mx.array(9))
    assert len(traces) == before
    assert_close(found, fn(q, k, 9))


ROPES_LEFT_ALONE = {
    "alone": lambda q, k: rope(q),
    "offsets": lambda q, k: (rope(q), rope(k, 4)),
    "bases": lambda q, k: (rope(q), rope(k, base=10.0)),
    "dims": lambda q, k: (rope(q), rope(k, dims=4)),
    "lengths": lambda q, k: (rope(q), rope(k[:, :, 1:])),
    "dtypes": lambda q, k: (rope(q), rope(k.astype(mx.float16))),
    "one after the other": lambda q, k: rope(k + rope(q)[:, :2]),
    "a prompt": lambda q, k: [rope(mx.tile(x, (1, 1, 6, 1))) for x in (q, k)],
    "three axes": lambda q, k: (rope(q[0]), rope(k[0])),
}


@pytest.mark.parametrize("name", ROPES_LEFT_ALONE)
def test_ropes_that_are_no_pair(name):
    check(ROPES_LEFT_ALONE[name], *map(heads, qk()[:2]), ops="")


def test_a_rotation_by_hand_that_differs_in_one_step():
    def turned(x, offset, sign):
        times = (mx.arange(3, dtype=mx.float32) + offset) * 1.0
        angles = times[:, None] * mx.exp(mx.arange(0, -4, -1, dtype=mx.float32) * 0.5)
        a, b, cos, sin = x[..., :4], x[..., 4:], mx.cos(angles), mx.sin(angles)
        return mx.concatenate([a * cos - b * sin, sign(a * sin, b * cos)], -1)

    given = *map(heads, qk()[:2]), mx.array(5)
    for sign, ops in ((mx.add, "rope"), (mx.subtract, "")):
        check(lambda q, k, at, s=sign: (turned(q, at, s), turned(k, at, s)), *given, ops=ops)


NORMS_LEFT_ALONE = {
    "also a result": lambda q, k, w: (n := norm(q, w), rope(heads(n)), rope(heads(norm(k, w)))),
    "only one": lambda q, k, w: (rope(heads(norm(q, w))), rope(heads(k))),
    "two eps": lambda q, k, w: (rope(heads(norm(q, w))), rope(heads(norm(k, w, 0.5)))),
    "over all heads": lambda q, k, w: [
        rope(heads(norm(x.flatten(2), mx.tile(w, x.shape[2])).reshape(x.shape))) for x in (q, k)
    ],
}


@pytest.mark.parametrize("name", NORMS_LEFT_ALONE)
def test_norms_that_the_rope_cannot_take(name):
    (plan,) = check(NORMS_LEFT_ALONE[name], *qk()[:3], ops="rope")
    assert plan.problem.form.eps is None


SCALES_LEFT_ALONE = {
    "also a result": lambda q, k: [q.at[..., :4].multiply(2), k.at[..., :4].multiply(2)] * 2,
    "two factors": lambda q, k: (q.at[..., :4].multiply(2), k.at[..., :4].multiply(3)),
    "only one": lambda q, k: (q.at[..., :4].multiply(2), k),
    "whole heads": lambda q, k: (2 * q, 2 * k),
    "other elements": lambda q, k: [x.at[..., 4:].multiply(2) for x in (q, k)],
    "every other element": lambda q, k: [x.at[..., :4:2].multiply(2) for x in (q, k)],
    "one head": lambda q, k: [x.at[:, :1, :, :4].multiply(2) for x in (q, k)],
    "a sum": lambda q, k: [x.at[..., :4].add(2) for x in (q, k)],
    "an array": lambda q, k: [x.at[..., :4].multiply(mx.arange(1, 5)) for x in (q, k)],
}


@pytest.mark.parametrize("name", SCALES_LEFT_ALONE)
def test_scales_that_the_rope_cannot_take(name):
    def fn(*given):
        q, k, *others = SCALES_LEFT_ALONE[name](*given)
        return rope(q, dims=4), rope(k, dims=4), *others

    (plan,) = check(fn, *map(heads, qk()[:2]), ops="rope")
    assert plan.problem.form.mscale == 1


def top(x, k=2):
    indices = mx.argpartition(x, -k)[..., -k:]
    return indices, mx.take_along_axis(x, mx.stop_gradient(indices), -1)


def front(x, k=2, of=None):
    indices = mx.argpartition(-x, k - 1)[..., :k]
    return indices, mx.take_along_axis(x if of is None else of, indices, -1)


def normalized(indices, weights, axis=-1):
    return indices, weights / weights.sum(axis, keepdims=True)


def softmax(x):
    return mx.softmax(x, -1, precise=True)


_two = partial(TopK, 32, 2)
ROUTERS = {
    "qwen3": (lambda x: normalized(*top(softmax(x))), _two(True, False, "Normalized")),
    "qwen2": (lambda x: front(softmax(x)), _two(True, True, "AsTheyAre")),
    "mixtral": (lambda x: ((y := front(x))[0], softmax(y[1])), _two(False, True, "Softmax")),
    "probabilities kept": (lambda x: (p := softmax(x), top(p)), _two(False, False, "AsTheyAre")),
    "16-bit sums": (lambda x: top(mx.softmax(x, -1)), _two(False, False, "AsTheyAre")),
    "scores kept": (lambda x: (y := top(x), normalized(*y)), _two(False, False, "AsTheyAre")),
    "another axis": (lambda x: normalized(*top(x), 0), _two(False, False, "AsTheyAre")),
    "deepseek": (
        lambda x: normalized(*front(x + mx.arange(8), of=mx.abs(x))),
        _two(False, True, "Normalized", True),
    ),
    "values of another dtype": (lambda x: front(x, of=x.astype(mx.float32)), None),
    "values from the choice": (
        lambda x: mx.take_along_axis(x + (i := front(x)[0])[..., :1], i, -1),
        None,
    ),
    "the lowest": (lambda x: mx.take_along_axis(x, mx.argpartition(x, 1)[..., :2], -1), None),
    "past kth": (lambda x: mx.take_along_axis(x, mx.argpartition(x, -1)[..., -2:], -1), None),
    "one row": (lambda x: mx.take_along_axis(x, mx.argpartition(x, -2)[:1, :, -2:], -1), None),
    "columns": (lambda x: mx.take_along_axis(x, mx.argpartition(x, -2, 1)[:, -2:], 1), None),
    "integers": (lambda x: top((9 * x).astype(mx.int32)), None),
    "a prompt": (lambda x: top(mx.tile(x, (6, 1, 1))), None),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_routers(name):
    fn, form = ROUTERS[name]
    plans = check(fn, *arrays((2, 3, 8), dtype=mx.bfloat16), ops=None)
    assert [plan.problem.form for plan in plans] == [form] * (form is not None)


def weighed(y, weights):
    return y * weights[..., None]


SUMS = {
    "qwen3": (lambda y, w, h: h + weighed(y, w).sum(-2), "y weights residual"),
    "turned round": (lambda y, w, h: (w[..., None] * y).sum(-2) + h, "y weights residual"),
    "float32 weights": (
        lambda y, w, h: h + weighed(y, w.astype(mx.float32)).sum(-2).astype(y.dtype),
        "y weights residual",
    ),
    "a float32 result": (lambda y, w, h: weighed(y, w.astype(mx.float32)).sum(-2), "y weights"),
    "shared weights": (lambda y, w, h: weighed(y, w[0, 0]).sum(-2) + h[0], "y weights residual"),
    "the sum kept": (lambda y, w, h: (s := weighed(y, w).sum(-2), h + s), "y weights"),
    "doubled": (lambda y, w, h: (s := weighed(y, w).sum(-2)) + s, "y weights"),
    "subtracted": (lambda y, w, h: h - weighed(y, w).sum(-2), "y weights"),
    "terms kept": (lambda y, w, h: (t := weighed(y, w), t.sum(-2)), ""),
    "another axis": (lambda y, w, h: weighed(y, w).sum(1), ""),
    "the largest": (lambda y, w, h: weighed(y, w).max(-2), ""),
    "a weight for each column": (lambda y, w, h: (y * h[:, :, None]).sum(-2), ""),
}


@pytest.mark.parametrize("name", SUMS)
def test_weighted_sums(name):
    fn, roles = SUMS[name]
    given = arrays((2, 3, 4, 8), (2, 3, 4), (2, 3, 8), dtype=mx.bfloat16)
    plans = check(fn, *given, ops=None, precision=mx.bfloat16)
    assert [role for plan in plans for role in plan.problem.operands()] == roles.split()


def test_a_shared_expert_does_the_adding():
    def fn(y, weights, h, shared):
        return h + (weighed(y, weights).sum(-2) + h @ shared.T)

    check(fn, *arrays((2, 3, 4, 8), (2, 3, 4), (2, 3, 8), (8, 8)), ops="weighted_sum linear+")


def sorted_experts(between, x, indices, w, bias):
    """As mlx-lm's SwitchGLU goes, with `between` in the place of its activation."""
    order = mx.argsort(indices.flatten())
    experts, y = indices.flatten()[order], x[:, None][order // indices.shape[1]]

    def layer(y):
        return mx.gather_mm(y, w.swapaxes(1, 2), rhs_indices=experts, sorted_indices=True)

    y = layer(between(layer(y) + bias[experts][:, None], order))
    return y[mx.argsort(order)].reshape(*indices.shape, -1)


BETWEEN = {
    "an activation": (lambda y, _: nn.silu(y) * mx.arange(8), 16, False),
    "few experts": (lambda y, _: y, 4, True),
    "rows that meet": (lambda y, _: mx.cumsum(y, 0), 16, True),
    "a value for each place": (lambda y, _: y * mx.arange(12)[:, None, None], 16, True),
    "the order itself": (lambda y, order: y * order[:, None, None], 16, True),
    "rows in reverse": (lambda y, _: y[mx.arange(11, -1, -1)], 16, True),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_a_few_independent_rows_are_not_sorted(name):
    between, experts, stays_sorted = BETWEEN[name]
    x, w, bias = arrays((4, 8), (experts, 8, 8), (experts, 8))
    indices = mx.random.randint(0, experts, (4, 3)).astype(mx.uint32)
    check(fn := partial(sorted_experts, between), x, indices, w, bias, ops=None)
    with uncompiled():
        assert ("ArgSort" in drawn([sk.compile(fn)(x, indices, w, bias)])) == stays_sorted


def experts_sum(scores, y, h, has_values=False, fixed=lambda x: x):
    """It does not depend on the order of the chosen experts, which argpartition leaves open."""
    indices = fixed(mx.argpartition(p := softmax(scores), -2)[..., -2:])
    values = mx.sigmoid(2 * scores) if has_values else p
    _, weights = normalized(indices, mx.take_along_axis(values, indices, -1))
    return h + weighed(y * indices[..., None], weights).sum(-2)


def through_kernels():
    freqs, routed = 1.5 ** mx.arange(18), arrays((3, 9), (8,), (3, 8))
    return {
        "base": (attention_inputs, (*qk(width=80), mx.array([5, 9])), ["rope"]),
        "freqs": (attention_inputs, (*qk(width=80), mx.array(5), freqs), ["rope"]),
        "yarn": (yarn_inputs, (*qk(width=80)[:2], mx.array(5)), ["rope"]),
        "experts": (experts_sum, routed, ["top_k", "weighted_sum"]),
        "values": (partial(experts_sum, has_values=True), routed, ["top_k", "weighted_sum"]),
    }


@pytest.mark.sweep(keep=["experts"])
@on("m3-max")
@pytest.mark.parametrize("name", ["base", "freqs", "yarn", "experts", "values"])
def test_results_and_derivatives_through_the_kernels(target, name):
    fn, given, ops = through_kernels()[name]
    fast, (first, *rest) = sk.compile(fn), given
    # MLX wants a stop_gradient there, and with one sk.compile would not rewrite the function.
    plain = partial(fn, fixed=mx.stop_gradient) if "top_k" in ops else fn

    def agree(transform):
        assert_close(transform(fast), transform(plain))
        assert fast.reason is None and {plan.kernel for plan in plans} == set(ops)
        plans.clear()

    with target.kit() as plans:
        agree(lambda f: f(*given))
        agree(lambda f: gradients(lambda *moved: f(*moved, *given[5:]), *given[:5]))
        agree(lambda f: mx.jvp(lambda x: f(x, *rest), [first], [first[::-1]])[1])
    # The simulator cannot run under vmap, so stock stands in behind the same rules.
    with routed(Route("kit", Session(target.chip, dry=target.name != "gpu", plans=plans))):
        agree(lambda f: mx.vmap(lambda x: f(x, *rest))(mx.stack([first, -first])))


@pytest.mark.parametrize("traditional", [False, True])
def test_the_reference_has_the_derivatives_of_mlxs_rope(traditional):
    form = Rope(8, 6, traditional, None, 0.5)
    given = *map(heads, qk()[:2]), mx.array([5, 9]), 1.5 ** mx.arange(3)
    with mx.stream(mx.cpu):  # where MLX has one in `freqs`
        assert_close(gradients(form.reference, *given), gradients(form.stock, *given))


@pytest.mark.parametrize("target", [pytest.param(GPU, marks=needs_gpu)])
@pytest.mark.parametrize("name", ["qwen3", "mixtral"])
def test_a_gpus_own_router_chooses_the_same_experts_in_the_same_order(target, name):
    x = mx.round(2 * arrays((30, 29), dtype=mx.bfloat16)[0]) / 2  # most of them tie
    with target.kit() as plans:
        found = sk.compile(fn := ROUTERS[name][0])(x)
    assert [plan.kernel for plan in plans] == ["top_k"]
    assert_close(found, fn(x))
