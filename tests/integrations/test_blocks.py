"""A block runs as fused graphs that are cut at its cache, so that decoding traces nothing."""

import contextlib
import copy
import gc
import itertools
import weakref
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import base
from mlx_lm.models import cache as caches
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_steelkit as sk
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.fuser.rewrite import Rewritten
from mlx_steelkit.integrations import blocks, cost_rule, effects
from mlx_steelkit.integrations.forecast import forecast
from mlx_steelkit.integrations.stages import Program
from mlx_steelkit.runtime.warm import forget_plans
from tests.support.harness import normal
from tests.support.language_models import (
    WINDOW,
    Logged,
    build,
    distance,
    in_steps,
    needs_known_release,
    tokens,
)

pytestmark = needs_known_release
ATTENTION = "scaled_dot_product_attention"


@pytest.fixture
def traces():
    """Of real calls, on the CPU."""
    blocks._cases.cache_clear()
    with (
        mock.patch.object(effects, "record", wraps=effects.record) as record,
        mock.patch.dict("mlx_steelkit.integrations.classes._made", clear=True),
        mx.stream(mx.cpu),
    ):
        yield record


def explained(function, *args):
    """The result of the kit's ops as their stock compositions, and their names."""
    found = []
    plans = sk.explain(lambda: found.append(function(*args)), chip="m3-max")
    return found[0], [plan.op for plan in plans]


@pytest.mark.parametrize("chip", ["m3-max", "m5-max", "h100"])
@pytest.mark.parametrize(
    ("name", "before", "after"), [("llama", 17, 8), ("qwen3", 19, 8), ("qwen3_moe", 30, 12)]
)
def test_the_launches_of_a_layers_step(name, before, after, chip):
    def launches(layers):
        usual = {"layer_types": None, "sliding_window": None, "mlp_only_layers": []}
        model = build(name, num_hidden_layers=layers, num_experts=64, **usual)
        model.set_dtype(mx.bfloat16)
        nn.quantize(model)
        found = forecast(model, parse_chip(chip), 5)
        return found.unpatched.launches, found.decoding.launches

    assert [two - one for one, two in zip(launches(1), launches(2), strict=True)] == [before, after]


CACHES = {
    "plain": (1, caches.KVCache),
    "rotating": (1, lambda: caches.RotatingKVCache(WINDOW)),
    "quantized": (2, lambda: caches.QuantizedKVCache(64, 8)),
    "batch": (2, lambda: caches.BatchKVCache([0, 0])),
    "rotating batch": (2, lambda: caches.BatchRotatingKVCache(WINDOW, [0, 0])),
    "unknown": (1, lambda: Logged([])),
}


@pytest.mark.sweep(keep=[*(f"llama-{kind}" for kind in CACHES), "gemma2-plain", "gemma2-batch"])
@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gemma2", "deepseek_v3"])
def test_no_step_of_decoding_is_traced_again(name, kind, traces):
    # With one head for each head of keys, gemma2 takes a batch's mask when it is unpatched too.
    stock, model = (build(name, num_key_value_heads=2, sliding_window=99) for _ in range(2))
    (batch, make), first, later = CACHES[kind], (9, 1, 4, 8), (1, 4, 1, 8, 1)
    text, cache = tokens(batch, sum(first + later)), [make(), make()]
    sk.patch(model)
    found, _ = explained(in_steps, model, text, first, cache)
    traces.reset_mock()
    rest, ops = explained(in_steps, model, text[:, sum(first) :], later, cache)
    assert not traces.called and ops.count(ATTENTION) == ops.count("linears") == 2 * len(later)

    is_refused = kind == "quantized" and name in ("gemma2", "deepseek_v3")
    make = caches.KVCache if is_refused else make
    expected = in_steps(stock, text, first + later, [make(), make()])
    tolerance = 0.05 if is_refused else 2e-3 if kind == "quantized" else 1e-4
    assert distance(mx.concatenate([found, rest], 1), expected) < tolerance


@pytest.mark.parametrize("padding", [None, [0, 0]])
def test_layers_that_share_keys_are_fused_for_every_length(padding, traces):
    def new_cache():
        if not padding:
            return stock.make_cache()
        return [caches.BatchRotatingKVCache(WINDOW, padding), caches.BatchKVCache(padding)]

    stock, model = build("gemma4_text"), build("gemma4_text")
    first, later, text, cache = (9, 1, 4), (1, 4, 1, 1), tokens(2, 21), new_cache()
    sk.patch(model)
    found, _ = explained(in_steps, model, text, first, cache)
    traces.reset_mock()
    with mock.patch.object(Program, "__call__", autospec=True, side_effect=Program.__call__) as run:
        rest, ops = explained(in_steps, model, text[:, sum(first) :], later, cache)
    fused = [id(call.args[1][0][0]) for call in run.call_args_list]
    assert fused == [*map(id, model.layers)] * len(later) and not traces.called
    assert ops.count(ATTENTION) == len(fused)
    expected = in_steps(stock, text, first + later, new_cache())
    assert distance(mx.concatenate([found, rest], 1), expected) < 1e-4


def test_one_trace_serves_all_layers_of_a_kind(traces):
    sk.patch(model := build("qwen3_moe", num_hidden_layers=5))
    traces.reset_mock()
    explained(model, tokens(1, 7))
    assert traces.call_count == 2  # a dense layer, and one with experts


@pytest.fixture
def automatic(traces, monkeypatch):
    """As on a GPU where stock wins every timing."""
    monkeypatch.setattr(cost_rule, "has_kernels", lambda: True)
    with sk.policy("auto"), contextlib.ExitStack() as stack:
        stack.callback(forget_plans)
        yield traces


@pytest.mark.usefixtures("automatic")
def test_a_warm_step_runs_no_rewritten_graph_in_python_and_sees_new_weights():
    pair = [build("qwen3").layers[0] for _ in range(2)]
    sk.patch(pair[0])
    x, held = normal((1, 1, 64), mx.float32), [caches.KVCache() for _ in pair]

    def step():
        return distance(*(block(x, None, cache) for block, cache in zip(pair, held, strict=True)))

    with mock.patch.object(
        Rewritten, "__call__", autospec=True, side_effect=Rewritten.__call__
    ) as calls:
        assert max(step() for _ in range(3)) < 1e-5 and calls.called
        calls.reset_mock()
        for block in pair:
            block.mlp.up_proj.weight = -block.mlp.up_proj.weight
        assert step() < 1e-5 and not calls.called


@pytest.fixture
def uncompiled(automatic, monkeypatch):
    """Time stands still, and no graph goes to a CPU's slow compiler."""
    monkeypatch.setattr("mlx_steelkit.integrations.stages.replayed", lambda function, _: function)
    monkeypatch.setattr(cost_rule, "_SECONDS_A_TRACE", 1e9)
    return automatic


class Gained(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)

    def __call__(self, x, gain=1.0, past=None):
        return self.last(self.first(x) * gain)


@pytest.mark.parametrize("what", ["gain", "past"])
def test_what_changes_at_every_step_is_not_traced_at_every_step(what, uncompiled):
    sk.patch(model := copy.deepcopy(stock := Gained().eval()))
    uncompiled.reset_mock()
    for step in range(1, 30):
        named = {what: float(step) if what == "gain" else mx.zeros(step)}
        assert distance(*(each(mx.ones((1, 8)), **named) for each in (model, stock))) < 1e-5
    assert 0 < uncompiled.call_count <= cost_rule._BURST + 1


def test_a_few_rows_are_traced_only_once_they_recur(automatic, monkeypatch):
    monkeypatch.setattr(cost_rule, "_RECURRING_CALLS", 9)
    sk.patch(model := Gained().eval())
    automatic.reset_mock()
    counts = [(model(mx.ones((4, 8))), automatic.call_count)[1] for _ in range(9)]
    assert counts[:2] == [0, 0] and counts[-1] == 1


class Widening(Logged):
    def update_and_fetch(self, *arrays):
        return [x.astype(mx.float32) for x in super().update_and_fetch(*arrays)]


class Spread(Logged):
    @property
    def offset(self):
        return mx.full(2, super().offset)


@pytest.mark.parametrize("kind", [Widening, Spread])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.usefixtures("traces")
def test_a_cache_that_answers_unusually_is_still_asked_only_once(name, kind):
    logs, results = [], []
    for is_patched in (False, True):
        block, log = build(name).layers[1], []
        block.set_dtype(mx.float16)
        if is_patched:
            sk.patch(block)
        cache, x = kind(log), normal((2, 1, 64), mx.float16)
        results.append([explained(block, x * gain, None, cache)[0] for gain in (1, 2, 3)][-1])
        logs.append(log)
    assert logs[0] == logs[1] and results[0].dtype == results[1].dtype
    assert distance(*results) < 5e-3


class Attending(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.q, self.k, self.attend = nn.Linear(32, 32), nn.Linear(32, 32), attend

    def __call__(self, x, cache):
        q, k = self.q(x)[None], self.k(x)[None]
        return self.attend(q, *cache.update_and_fetch(k, 2 * k), cache)


def by_hand(q, k, v, *_):
    return mx.softmax(q @ k.swapaxes(-1, -2), axis=-1) @ v


def by_kind_of_offset(q, k, v, cache):
    match cache.offset:
        case int():
            q = 2 * q
    return by_hand(q, k, v)


@pytest.mark.parametrize(
    ("attend", "is_fused"),
    [
        (by_kind_of_offset, False),
        (by_hand, True),
        (lambda q, k, v, _: mx.fast.scaled_dot_product_attention(q, k, v, scale=0.3), True),
        (lambda q, k, v, c: base.scaled_dot_product_attention(q, k, v, c, 0.3, None), True),
        (lambda q, k, v, _: by_hand(q, k[:, :, :2000], v[:, :, :2000]), False),
        (lambda q, k, v, _: by_hand(q, k[:, :, -2:], v[:, :, -2:]), False),
        (lambda q, k, v, _: by_hand(q / k.shape[2], k, v), False),
        (lambda q, k, v, _: by_hand(q, k, v) + v.mean(2), False),
        (lambda q, k, v, c: by_hand(q * (2 if c.offset > 2 else 1), k, v), False),
        (lambda q, k, v, c: by_hand(q * (0.5 * c.offset), k, v), False),
        (lambda q, k, v, c: by_hand(q * mx.array(c.offset + 1), k, v), True),
        (lambda q, k, v, c: by_hand(q, k, v) + c.keys[0, 0, 0], False),
    ],
)
@pytest.mark.usefixtures("traces")
def test_code_that_depends_on_the_length_is_never_frozen(attend, is_fused):
    sk.patch(model := copy.deepcopy(stock := Attending(attend).eval()))
    ours, theirs = caches.KVCache(), caches.KVCache()
    for seed in range(4):
        found, ops = explained(model, x := normal((1, 1, 32), mx.float32, seed), ours)
        assert distance(found, stock(x, theirs)) < 1e-5 and ("linears" in ops) == is_fused


class Sharing(Attending):
    def __call__(self, x, shared_kv):
        return self.attend(self.k(nn.relu(self.q(x)))[None], *shared_kv)


@pytest.mark.parametrize(
    "attend",
    [
        by_hand,
        lambda q, k, v: mx.fast.scaled_dot_product_attention(q, k, v, scale=0.3),
        lambda q, k, v: base.scaled_dot_product_attention(q, k, v, None, 0.3, None),
        lambda q, k, v: base.scaled_dot_product_attention(q, k, v, None, 1 / k.shape[2], None),
    ],
)
@pytest.mark.usefixtures("traces")
def test_shared_keys_may_change_in_any_way(attend):
    sk.patch(model := copy.deepcopy(stock := Sharing(attend).eval()))
    x = normal((1, 1, 32), mx.float32)
    for keys, width in ((3, 32), (4, 32), (4, 16), (5, 32)):
        kv = normal((1, 1, keys, 32), mx.float32, 1), normal((1, 1, keys, width), mx.float32, 2)
        assert distance(explained(model, x, kv)[0], stock(x, kv)) < 1e-5


class Doubling(Gained):
    def __call__(self, x, shared_kv):
        x *= 2
        k, v = shared_kv
        q = self.last(nn.relu(self.first(x)))
        return base.scaled_dot_product_attention(q, k, v, None, 0.1 if k is v else 0.5, None)


@pytest.mark.usefixtures("traces")
def test_shared_keys_keep_their_identity():
    sk.patch(model := copy.deepcopy(stock := Doubling().eval()))

    def run(module, places):
        given = [normal((1, 1, 3, 8), mx.float32, seed) for seed in range(3)]
        x, k, v = (given[i] for i in places)
        return explained(module, x, (k, v))[0]

    for places in ((0, 1, 2), (0, 1, 1), (0, 0, 2), (0, 1, 0), (0, 1, 2)):
        assert distance(run(model, places), run(stock, places)) < 1e-5


class Segmented(Gained):
    def __call__(self, x, ends):
        parts = mx.split(self.first(x), ends[:-1].tolist())
        return nn.relu(self.last(mx.concatenate([part - part.mean(0) for part in parts])))


@pytest.mark.usefixtures("traces")
def test_the_values_of_a_small_argument_are_guarded():
    sk.patch(model := copy.deepcopy(stock := Segmented().eval()))
    x = normal((9, 8), mx.float32)
    for ends in itertools.chain(*[map(mx.array, ([2, 9], [5, 9])) for _ in range(2)]):
        found, ops = explained(model, x, ends)
        assert distance(found, stock(x, ends)) < 1e-5 and ops == ["linear"] * 2
    assert blocks.case_for(model, x, ends).result


@pytest.mark.usefixtures("traces")
def test_training_fuses_attention_and_no_activation():
    stock, model, text = build("gemma2").train(), build("gemma2").train(), tokens(1, 35)
    sk.patch(model)

    def gradient(model):
        step = mx.grad(lambda x: model.layers[0](x, base.create_causal_mask(35)).square().sum())
        return step(stock.model.embed_tokens(text))

    found = []
    plans = sk.explain(lambda: found.append(gradient(model)), chip="m3-max")
    assert any(plan.op == ATTENTION and plan.problem.softcap for plan in plans)
    assert not any(plan.op == "gated_linear" for plan in plans)
    assert distance(found[0], gradient(stock)) < 1e-4


def test_checkpointing_the_first_layers_class_reaches_every_layer(traces):
    from mlx_lm.tuner.trainer import grad_checkpoint

    stock, model, text = build("qwen3_moe"), build("qwen3_moe"), tokens(1, 9)
    sk.patch(model)
    assert len({type(layer) for layer in model.layers}) == 1
    grad_checkpoint(model.layers[0])

    def gradient(model):
        found = nn.value_and_grad(model, lambda: model(text).square().mean())()[1]
        return found["model"]["embed_tokens"]["weight"]

    found, ops = explained(gradient, model)
    assert distance(found, gradient(stock)) < 1e-4 and "gated_linear" in ops


@pytest.mark.parametrize("policy", ["auto", "stock"])
@pytest.mark.parametrize("name", ["gemma2", "deepseek_v3"])
def test_attention_by_hand_takes_a_quantized_cache_whatever_a_trace_costs(name, policy, traces):
    stock, model, x = build(name), build(name), normal((1, 5, 64), mx.float32)
    sk.patch(model)
    with sk.policy(policy):
        found = model.layers[0](x, None, caches.QuantizedKVCache(64, 8))
    assert distance(found, stock.layers[0](x, None, caches.KVCache())) < 0.05


@pytest.mark.parametrize("policy", ["auto", "stock"])
@pytest.mark.parametrize("padding", [[0, 3], [2, 0, 3]])
def test_grouped_heads_get_their_own_padding_whatever_a_trace_costs(padding, policy, traces):
    stock, model = (build("gemma2", num_attention_heads=4, num_key_value_heads=2) for _ in range(2))
    text = tokens(len(padding), 6)
    sk.patch(model)
    with sk.policy(policy):
        found = in_steps(model, text, (5, 1), [caches.BatchKVCache(padding) for _ in range(2)])
    for i, first in enumerate(padding):
        assert distance(found[i, first:], stock(text[i : i + 1, first:])[0]) < 1e-4


@pytest.mark.parametrize(("name", "prompt"), [("llama", 5), ("deepseek_v3", 1)])
def test_a_step_that_cannot_be_fused_does_not_end_fusing(name, prompt, uncompiled):
    model, text = build(name), tokens(1, 9)
    linear_to_lora_layers(model, 2, {"rank": 4, "scale": 2.0, "dropout": 0.1})
    sk.patch(model)
    in_steps(model.train(), text, (1, 1), [caches.KVCache() for _ in range(2)])
    cache = [caches.QuantizedKVCache(64, 8) for _ in range(2)]
    in_steps(model.eval(), text, (prompt, 1), cache)
    with mock.patch.object(Program, "__call__", autospec=True, side_effect=Program.__call__) as run:
        model(text[:, :1], cache)
    assert sum(call.args[0]._recording.cache is not None for call in run.call_args_list) == 2


def test_other_attention_is_not_traced_for_a_quantized_cache(traces):
    sk.patch(model := build("llama"))
    traces.reset_mock()
    with sk.policy("stock"):
        model(tokens(1, 5), [caches.QuantizedKVCache(64, 8) for _ in range(2)])
    assert not traces.called


def test_a_growing_input_of_many_rows_is_not_traced_at_every_step(uncompiled):
    sk.patch(model := Gained().eval())
    uncompiled.reset_mock()
    for rows in range(41, 100):
        model(mx.ones((rows, 8)), 2.0)
    assert 0 < (count := uncompiled.call_count) <= 2 * cost_rule._BURST
    model(mx.ones((rows, 8)), 2.0)
    assert uncompiled.call_count == count + 1  # once it stops growing


def test_layers_that_all_differ_keep_their_traces_for_decoding(uncompiled):
    sk.patch(model := nn.Sequential(*[Gained() for _ in range(20)]).eval())

    def traces(rows):
        uncompiled.reset_mock()
        for gain, layer in enumerate(model.layers):
            layer(mx.ones((rows, 8)), gain + 2.0)
        return uncompiled.call_count

    assert traces(1) + traces(1) == 20
    assert traces(4096) <= cost_rule._FEW_KINDS and traces(1) == 0


def test_the_check_of_shapes_does_not_keep_every_shape_that_it_refused():
    matcher = effects._Matcher((((1,), mx.float32),))
    first = weakref.ref(matcher.matches)
    found = [matcher.matches(mx.zeros(size)) for size in (*range(1, 200), 1)]
    assert found == [True, *[False] * 198, True] and first() is None


class Counting(caches.ConcatenateKVCache):
    """It changes its offset in place, and gives another dtype than it gets."""

    def __init__(self):
        self.keys, self.offset = None, mx.array([3])

    def update_and_fetch(self, keys, values):
        self.offset += keys.shape[2]
        return keys.astype(mx.float32), values.astype(mx.float32)


class Rotating(Attending):
    def __call__(self, x, cache):
        offset = cache.offset if hasattr(cache, "offset") else 0
        q = mx.fast.rope(self.q(x)[None], 32, traditional=False, base=9.0, scale=1.0, offset=offset)
        k, v = cache.update_and_fetch(self.k(x)[None], x[None])
        return by_hand(q, k, v) + offset


@pytest.mark.usefixtures("traces")
def test_code_that_starts_again_sees_the_offsets_that_it_would_have():
    (stock := Rotating(None).eval()).set_dtype(mx.float16)
    sk.patch(model := copy.deepcopy(stock))
    x = 3 * normal((1, 4, 32), mx.float16)
    found, ops = explained(model, x, Counting())
    assert "linears" in ops and distance(found, stock(x, Counting())) < 2e-3


def shift(q, offset):
    return q * (0.5 * offset)


@pytest.mark.usefixtures("traces")
def test_a_compiled_function_gets_the_offset_as_a_number():
    shifted = mx.compile(lambda q, offset: shift(q, offset))
    stock = Attending(lambda q, k, v, c: shifted(by_hand(q, k, v), c.offset)).eval()
    stock.set_dtype(mx.float16)
    sk.patch(model := copy.deepcopy(stock))
    x = normal((1, 1, 32), mx.float16)
    assert explained(model, x, caches.KVCache())[0].dtype == stock(x, caches.KVCache()).dtype


class WithHook(Gained):
    def __call__(self, x):
        self.hook(x)
        return super().__call__(x, 2.0)


def test_a_trace_does_not_keep_the_list_that_a_hook_appends_to(traces):
    sk.patch(model := WithHook().eval())
    model.hook = [].append
    explained(model, x := mx.ones((9, 8)))
    seen = weakref.ref(x)
    del model, x
    traces.reset_mock()
    gc.collect()
    assert seen() is None


def test_a_trace_keeps_nothing_that_made_a_small_argument(traces):
    class Picking(Gained):
        def __call__(self, x, rows):
            return nn.relu(self.last(self.first(x)[rows]))

    sk.patch(model := Picking().eval())
    gc.collect()
    before = mx.get_active_memory()
    mx.eval(large := mx.ones(2**20, mx.int32))
    assert blocks.case_for(model, mx.ones((9, 8)), large[:4] + 1).result
    del large
    traces.reset_mock()
    gc.collect()
    assert mx.get_active_memory() < before + 2**20


@pytest.mark.usefixtures("uncompiled")
def test_compiling_a_patched_module_traces_each_shape_once():
    sk.patch(model := copy.deepcopy(stock := Gained().eval()))
    function = sk.compile(model)
    for rows in (40, 41) * 2:
        assert distance(function(x := mx.ones((rows, 8)), 2.0), stock(x, 2.0)) < 1e-5
    assert len(function._compiled._traces) == 2 and "changes" not in (function.reason or "")


class Scanning(Gained):
    def __call__(self, x):
        return nn.relu(self.last(sum(self.first(x))))


@pytest.mark.usefixtures("traces")
def test_a_long_loop_over_tokens_is_not_rewritten():
    sk.patch(model := Scanning().eval())
    short, long = (blocks.case_for(model, mx.ones((rows, 1, 8))) for rows in (9, 2000))
    assert short.result and "too long to trace" in long.reason
