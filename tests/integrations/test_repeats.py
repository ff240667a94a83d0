"""A patched module repeats its last call without deciding again, and must notice any change."""

import copy
import gc
import weakref
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.tuner.lora import LoRALinear

import mlx_steelkit as sk
from mlx_steelkit.integrations import blocks, guards
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.warm import forget_plans
from tests.support.harness import normal
from tests.support.language_models import build, distance
from tests.support.machines import a_hopper, a_mac


def block(name):
    return build(name).layers[0].mlp


def first_layer(module):
    """Its parent, and its name."""
    parent = getattr(module, "switch_mlp", module)
    return parent, next(name for name in ("gate_proj", "c_fc") if name in parent)


def doubled(module):
    parent, name = first_layer(module)
    parent[name].weight = 2 * parent[name].weight


def biased(module):
    parent, name = first_layer(module)
    parent[name].bias = mx.ones(parent[name].weight.shape[:-1])


def adapted(module):
    parent, name = first_layer(module)
    mx.random.seed(0)
    parent[name] = LoRALinear.from_base(parent[name]).eval()
    parent[name].lora_b = normal(parent[name].lora_b.shape, mx.float32)


def quantized(module):
    nn.quantize(module, 32, 8, class_predicate=lambda path, x: path.endswith(("_proj", "c_fc")))
    module.eval()


@pytest.fixture
def kit_pays(monkeypatch):
    monkeypatch.setattr(routing, "_race", lambda *_: {"kit_us": 10, "stock_us": 1e6})
    with a_mac(checked=False) as run, sk.policy("auto"):
        yield run


@pytest.mark.sweep(keep=["llama"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe"])
def test_a_repeated_call_follows_every_change(name, kit_pays):
    stock = block(name)
    sk.patch(module := copy.deepcopy(stock))
    parent, first = first_layer(stock)
    shape = (1, 1, parent[first].weight.shape[-1])
    module(normal(shape, mx.float32))
    with mock.patch.object(guards.Guarded, "find", side_effect=AssertionError):
        x, before = normal(shape, mx.float32, 1), len(kit_pays.launches)
        assert distance(module(x), stock(x)) < 1e-5 and len(kit_pays.launches) >= before + 2
    for change in (doubled, biased, quantized if name != "llama" else adapted):
        change(stock), change(module)
        for _ in range(2):
            assert distance(module(x), stock(x)) < 1e-5


@pytest.mark.usefixtures("kit_pays")
def test_a_repeated_call_still_has_gradients_and_holds_no_weight():
    stock = block("llama")
    sk.patch(module := copy.deepcopy(stock))
    x = normal((1, 1, stock.gate_proj.weight.shape[-1]), mx.float32)
    module(x), module(x)
    assert distance(*(mx.grad(lambda x, f=f: f(x).sum())(x) for f in (module, stock))) < 1e-5
    weight = weakref.ref(module.gate_proj.weight)
    module.gate_proj = nn.Linear(1, 1)
    gc.collect()
    assert weight() is None


def test_a_dropped_trace_takes_its_graphs_with_it(monkeypatch):
    monkeypatch.setattr(guards, "_MAX_KEYS", 2)
    sk.patch(module := block("llama"))
    module.set_dtype(mx.bfloat16)
    programs = weakref.WeakSet()
    with a_hopper(), sk.policy("kit"):
        for rows in range(41, 46):
            module(x := mx.zeros((1, rows, 64), mx.bfloat16)), module(x)
            programs.add(blocks.case_for(module, x).result)
        gc.collect()
        assert len(programs) == 2


def test_a_fused_module_plans_again_once_plans_are_forgotten():
    sk.patch(module := block("llama"))
    module.set_dtype(mx.bfloat16)
    x = mx.zeros((1, 40, 64), mx.bfloat16)
    with a_hopper(), sk.policy("kit"):
        module(x), module(x)
        with mock.patch.object(routing, "choose", wraps=routing.choose) as choose:
            module(x)
            assert not choose.called
            forget_plans()
            module(x)
            assert choose.called
