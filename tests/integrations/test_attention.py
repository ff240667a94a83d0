"""Patched attention sees today's globals and helpers, and treats its cache as the original does."""

import functools
import importlib

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models import base, llama
from mlx_lm.models import cache as caches

import mlx_steelkit as sk
from mlx_steelkit.integrations import attention, masks
from tests.support.harness import normal
from tests.support.language_models import (
    Logged,
    build,
    distance,
    in_steps,
    log_children,
    needs_known_release,
    tokens,
)

ATTENTION = "scaled_dot_product_attention"
X, TEMPERATURE, CALLS = normal((1, 1, 40, 32), mx.float32), 1.0, 0
STEPS = (35, 1)


def attended(simulation):
    return [x.plan.problem for x in simulation.launches if x.plan.op == ATTENTION]


class Tempered(nn.Module):
    def __call__(self, x):
        return mx.fast.scaled_dot_product_attention(x, x, x, scale=0.1 / TEMPERATURE)


def test_attention_reads_its_globals_as_they_are_now(monkeypatch):
    sk.patch(model := Tempered())
    monkeypatch.setitem(globals(), "TEMPERATURE", 10.0)
    sk.patch(later := Tempered())
    with sk.simulate(checked=False) as simulation:
        assert all(distance(each(X), Tempered()(X)) < 1e-5 for each in (model, later))
    assert len(attended(simulation)) == 2


def test_a_replaced_method_runs_and_can_be_patched_again(monkeypatch):
    def sharper(self, x):
        return mx.fast.scaled_dot_product_attention(x, x, x, scale=0.02)

    sk.patch(model := Tempered())
    monkeypatch.setattr(Tempered, "__call__", sharper)
    assert mx.array_equal(model(X), sharper(None, X))
    assert sk.patch(model).patched == {"": "attention"}
    with sk.simulate(checked=False) as simulation:
        assert distance(model(X), sharper(None, X)) < 1e-5 and attended(simulation)


def test_attention_that_assigns_a_global_is_left_alone():
    class Counting(nn.Module):
        def __call__(self, x):
            global CALLS
            CALLS += 1
            return mx.fast.scaled_dot_product_attention(x, x, x, scale=0.1)

    model = Counting()
    assert "assigns a global" in sk.patch(model).skipped[""]
    before = CALLS
    model(X)
    assert before + 1 == CALLS


class Negated(caches.KVCache):
    """Only a helper that knows this cache can read it."""

    bits = 4

    def update_and_fetch(self, k, v):
        return super().update_and_fetch(-k, v)


@pytest.mark.sweep(keep=["llama-False"])
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_a_servers_helper_is_honoured(name, is_first, monkeypatch):
    seen, usual = [], base.scaled_dot_product_attention

    @functools.wraps(usual)
    def helper(queries, keys, values, cache, scale, mask, paged=False):
        seen.append(cache)
        return usual(-queries, keys, values, None, scale, mask)

    stock, model, text = build(name), build(name), tokens(1, sum(STEPS))
    if not is_first:
        sk.patch(model)
    for module in (base, importlib.import_module(f"mlx_lm.models.{name}")):
        monkeypatch.setattr(module, ATTENTION, helper)
    if is_first:
        assert "has been replaced" in sk.patch(model).skipped["model.layers.0.self_attn"]
    with sk.simulate(checked=False) as simulation:
        found = in_steps(model, text, STEPS, cache := [Negated(), Negated()])
    assert seen == 2 * cache and simulation.launches and not attended(simulation)
    assert distance(found, in_steps(stock, text, STEPS, [Negated(), Negated()])) < 1e-4


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (mx.fast, ATTENTION, lambda y: 2 * y),
        (base, f"quantized_{ATTENTION}", lambda y: 2 * y),
        (llama, "create_attention_mask", lambda mask: None),
        (caches, "create_causal_mask", mx.ones_like),
        (caches.QuantizedKVCache, "make_mask", lambda x: x if isinstance(x, str) else x | True),
    ],
)
def test_so_is_a_replacement_of_anything_that_the_helpers_call(owner, name, change, monkeypatch):
    def logits(model):
        return model(tokens(1, 35), [caches.QuantizedKVCache(64, 8), caches.KVCache()])

    stock, model, usual = build("llama"), build("llama"), getattr(owner, name)
    sk.patch(model)
    with sk.simulate(checked=False):
        before = logits(model)
        monkeypatch.setattr(owner, name, lambda *args, **named: change(usual(*args, **named)))
        found = logits(model)
    assert distance(found, logits(stock)) < 1e-3 and distance(found, before) > 0.01


def test_the_quantized_helper_still_scales_its_callers_queries():
    model = build("llama")
    sk.patch(model)
    layer, kept = model.layers[1].self_attn, []
    layer.rope = lambda x, offset: kept.append((x, mx.array(x))) or x
    with sk.simulate(checked=False) as simulation:
        layer(normal((1, 35, 64), mx.float32), "causal", caches.QuantizedKVCache(64, 8))
    assert attended(simulation) and mx.array_equal(kept[0][0], kept[0][1] * layer.scale)


@pytest.mark.sweep(keep=["gemma2-True-False", "gemma2-True-True"])
@needs_known_release
@pytest.mark.parametrize("is_hooked", [True, False])
@pytest.mark.parametrize("has_cache", [True, False])
@pytest.mark.parametrize("name", ["gemma2", "deepseek_v3", "glm4_moe_lite", "kimi_linear"])
def test_children_and_the_cache_are_used_in_the_originals_order(name, has_cache, is_hooked):
    logs, results = [], []
    for is_patched in (False, True):
        layer, log = build(name).layers[1].self_attn, []
        if is_patched:
            sk.patch(layer)
        if is_hooked:
            log_children(layer, log)
        cache = Logged(log) if has_cache else None
        with sk.simulate(checked=False) as simulation:
            found = [layer(normal((1, n, 64), mx.float32), None, cache) for n in STEPS]
        # With hooks its own code runs, and the kit sees only what that gives the helper.
        is_seen = is_patched and not (is_hooked and name == "gemma2")
        assert len(attended(simulation)) == 2 * is_seen
        logs.append(log), results.append(mx.concatenate(found, 1))
    assert logs[0] == logs[1] and distance(*results) < 1e-4


@pytest.mark.sweep(keep=["gemma2"])
@pytest.mark.parametrize("name", ["gemma2", "deepseek_v3"])
def test_an_additive_mask_means_what_it_does_to_the_original(name):
    stock, layer = (build(name).layers[1].self_attn for _ in range(2))
    sk.patch(layer)
    x, mask = normal((1, 35, 64), mx.float32), normal((35, 35), mx.float32)
    with sk.simulate(checked=False):
        assert distance(layer(x, mask), stock(x, mask)) < 1e-4


class Rounded(caches.KVCache):
    """Holds what a 4-bit cache stands for, from where `generate_step` would quantize it."""

    def to_quantized(self, group_size, bits):
        self.keys, self.values = (
            mx.dequantize(*mx.quantize(x, group_size, bits), group_size, bits)
            if not hasattr(self, "is_rounding")
            else x
            for x in (self.keys, self.values)
        )
        self.is_rounding = True
        return self

    def update_and_fetch(self, *arrays):
        if hasattr(self, "is_rounding"):
            arrays = (mx.dequantize(*mx.quantize(x, 64, 4), 64, 4) for x in arrays)
        return super().update_and_fetch(*arrays)


@pytest.mark.sweep
@needs_known_release
@pytest.mark.parametrize("name", ["gpt_oss", "glm4_moe_lite", "kimi_linear"])
def test_generating_with_a_4_bit_cache(name):
    def last_scores(model, kind):
        # mlx-lm cannot quantize the rotating cache that gpt_oss would make for itself.
        first = model.make_cache()[0] if name == "kimi_linear" else kind()
        options = {"kv_bits": 4, "quantized_kv_start": 0, "prompt_cache": [first, kind()]}
        return list(generate_step(tokens(12), model, max_tokens=2, **options))[-1][1]

    sk.patch(model := build(name))
    with sk.simulate(checked=False) as simulation:
        found = last_scores(model, caches.KVCache)
    assert attended(simulation)[-1].is_quantized
    assert distance(found, last_scores(build(name), Rounded)) < 1e-3


@pytest.mark.sweep(keep=["deepseek_v3"])
@needs_known_release
@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe_lite", "kimi_linear"])
def test_a_second_prompt_meets_a_quantized_model_and_its_quantized_latents(name):
    stock, model = (build(name).layers[1].self_attn for _ in range(2))
    for each in (stock, model):
        nn.quantize(each, 32, 4)
    sk.patch(model)
    ours, theirs = caches.QuantizedKVCache(64, 4), Rounded()
    theirs.is_rounding = True
    for length in (6, 1, 5):
        x = normal((1, length, 64), mx.float32, length)
        mask = base.create_causal_mask(length, ours.offset) if length > 1 else None
        with sk.simulate(checked=False) as simulation:
            found = model(x, mask, ours)
        assert attended(simulation) and distance(found, stock(x, mask, theirs)) < 1e-3


@needs_known_release
@pytest.mark.parametrize(("keys", "uses_kit"), [(2**16, True), (64, False)])
def test_a_long_padded_batch_does_not_ask_whether_the_kit_pays(keys, uses_kit, monkeypatch):
    cache, q = caches.BatchKVCache([0, 9]), mx.zeros((2, 2, 1, 64))
    cache.update_and_fetch(*mx.zeros((2, 2, 1, keys - 1, 64)))
    mask = masks.create_attention_mask(base.create_attention_mask, q[:, 0], cache)
    k, v = cache.update_and_fetch(q[:, :1], q[:, :1])
    called = []
    monkeypatch.setattr(attention, "has_kernels", lambda: True)
    monkeypatch.setattr(attention, "pays", lambda *_: False)
    monkeypatch.setattr(attention, ATTENTION, lambda *_, **options: called.append(set(options)))
    attention.attend(base.scaled_dot_product_attention, q, k, v, cache, 1.0, mask)
    assert ["key_ranges" in each for each in called] == [True] * uses_kit
