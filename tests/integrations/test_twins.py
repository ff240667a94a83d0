"""Whatever changes between calls, a patched model agrees with an unpatched twin that saw the same.

Each seed is one history. A failure prints that history.
"""

import contextlib
import functools
import importlib
import random
import types

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import activations, base, switch_layers
from mlx_lm.models import cache as caches
from mlx_lm.tuner.dora import DoRALinear
from mlx_lm.tuner.lora import LoRALinear

import mlx_steelkit as sk
from mlx_steelkit.integrations import cost_rule, stages
from mlx_steelkit.runtime.warm import forget_plans
from tests.support.harness import normal
from tests.support.language_models import (
    WINDOW,
    Hooked,
    Logged,
    build,
    described,
    distance,
    in_steps,
    needs_known_release,
    tokens,
)

NAMES = ("llama", "gemma2", "qwen3_moe", "deepseek_v3", "gpt2", "gpt_oss", "phi3")
ATTENTION = "scaled_dot_product_attention"
GAIN, LOG = 1.0, []


class Configured(nn.Module):
    """An MLP that reads a global, a config, its dtype and a hook."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(64, 64) for _ in range(3))
        self.config = types.SimpleNamespace(limits={"up": 2.0}, hook=None)
        self.activation = nn.SiLU()

    def __call__(self, x):
        limit = min(self.config.limits["up"], mx.finfo(x.dtype).max)
        h = self.activation(self.gate(x)) * mx.clip(self.up(x), -limit, limit)
        if self.config.hook:
            self.config.hook(described(h))
        return self.down(h * GAIN)


def one_of(model, draw, test):
    """A parent and the name of a child that passes, or a spare pair if none does."""
    found = [
        (parent, name)
        for _, parent in sorted(model.named_modules(), key=lambda pair: pair[0])
        for name, child in sorted(parent.items())
        if test(child) and not isinstance(parent, DoRALinear | LoRALinear)
    ]
    return draw.choice(found or [({"spare": nn.Linear(64, 64)}, "spare")])


def is_linear(x):
    return isinstance(x, nn.Linear | nn.QuantizedLinear)


def configured(model):
    return next((x for x in model.modules() if isinstance(x, Configured)), Configured())


def new_setting(model, draw):
    configured(model).config.limits["up"] = draw.uniform(0.1, 2.0)
    attention = one_of(model, draw, lambda x: isinstance(getattr(x, "scale", None), float))
    attention[0][attention[1]].scale = draw.uniform(0.05, 0.3)


def new_activation(model, draw):
    choices = nn.GELU(), nn.LeakyReLU(draw.random()), nn.Softmax(), nn.PReLU(init=0.5), mx.tanh
    configured(model).activation = draw.choice(choices)
    for module in model.modules():
        if isinstance(module, switch_layers.SwitchGLU):
            module.activation = activations.SwigluOAI(limit=draw.uniform(0.2, 2.0))


def new_hook(model, draw):
    configured(model).config.hook = draw.choice([None, LOG.append])
    parent, name = one_of(model, draw, is_linear)
    parent[name] = Hooked(parent[name], LOG.append)


def new_dtype(model, draw):
    # On a CPU, MLX's dense experts take only float32.
    nn.quantize(
        model, 32, 8, class_predicate=lambda _, x: isinstance(x, switch_layers.SwitchLinear)
    )
    dtype = draw.choice([mx.float32, mx.float32, mx.float16, mx.bfloat16])
    parent, name = one_of(model, draw, is_linear)
    draw.choice([model, parent[name]]).set_dtype(dtype)


def new_parameter(model, draw):
    parent, name = one_of(model, draw, is_linear)
    layer = parent[name]
    noise = normal(layer.weight.shape[:1], mx.float32, draw.randrange(99))
    layer[draw.choice(["bias", "global_scale"])] = noise


def new_format(model, draw):
    parent, name = one_of(model, draw, lambda x: isinstance(x, nn.Linear))
    for each in draw.choice([[name], sorted(parent)]):
        if hasattr(parent[each], "to_quantized") and not hasattr(parent[each], "bits"):
            parent[each] = parent[each].to_quantized(32, 8)


def new_adapter(model, draw):
    parent, name = one_of(model, draw, is_linear)
    kind = draw.choice([LoRALinear, LoRALinear, DoRALinear])
    parent[name] = layer = kind.from_base(parent[name], dropout=draw.choice([0, 0.3]), scale=1.0)
    layer.lora_b = 0.3 * normal(layer.lora_b.shape, mx.float32)


def new_mode(model, draw):
    model.train(draw.random() < 0.5)


CHANGES = (
    *(new_setting, new_activation, new_hook, new_dtype),
    *(new_parameter, new_format, new_adapter, new_mode),
)


def replace_something(name, draw, monkeypatch):
    """What another library might do. It reaches both models at once."""
    module = importlib.import_module(f"mlx_lm.models.{name}")
    places = [(nn.Linear, "__call__"), (nn.QuantizedLinear, "__call__"), (mx.fast, ATTENTION)]
    places += [(switch_layers.SwitchLinear, "__call__"), (LoRALinear, "__call__"), (mx, "addmm")]
    places += [(module, each) for each in (ATTENTION, "swiglu") if hasattr(module, each)]
    owner, attribute = draw.choice([*places, (base, f"quantized_{ATTENTION}")])
    usual = getattr(owner, attribute)

    @functools.wraps(usual)
    def replacement(*args, **kwargs):
        # The kit's own stock route calls MLX's ops too, so those only pass the call on.
        if owner in (mx, mx.fast):
            return usual(*args, **kwargs)
        LOG.append(attribute)
        return 0.8 * usual(*args, **kwargs)

    monkeypatch.setattr(owner, attribute, replacement)
    return f"replace {owner.__name__}.{attribute}"


def cache_makers(name):
    makers = [lambda: None, caches.KVCache, lambda: Logged(LOG), lambda: caches.BatchKVCache([0])]
    if name in ("llama", "qwen3_moe", "phi3"):
        makers.append(lambda: caches.QuantizedKVCache(64, 8))
    if name != "gpt2":
        makers.append(lambda: caches.RotatingKVCache(WINDOW))
    return makers


def outcome(model, make_cache, lengths):
    """The logits, the side effects, and where the random numbers have got to."""
    LOG.clear()
    mx.random.seed(0)
    logits = in_steps(model, tokens(1, sum(lengths)), lengths, [make_cache(), make_cache()])
    return logits, list(LOG), mx.random.uniform().item()


def follow(seed, steps, routes, monkeypatch):
    """Gives the plans that the patched model made."""
    draw, name = random.Random(seed), NAMES[seed % len(NAMES)]
    # Rounding would change the choice among experts, so all are chosen.
    twin, model = pair = [build(name, num_experts_per_tok=4) for _ in range(2)]
    for each in pair:
        mx.random.seed(seed)
        each.layers[0].mlp = Configured().eval()
    sk.patch(model)
    history, plans, is_rounded = [name], [], False
    for _ in range(steps):
        if (luck := draw.random()) < 0.15:
            history.append(replace_something(name, draw, monkeypatch))
        elif luck < 0.3:
            history.append("undo the replacements, change the global, and patch again")
            monkeypatch.undo()
            monkeypatch.setitem(globals(), "GAIN", draw.uniform(0.5, 2.0))
            sk.patch(model if draw.random() < 0.5 else model.layers[1])
        else:
            change, same = draw.choice(CHANGES), draw.random()
            history.append(change.__name__)
            is_rounded |= change is new_dtype
            for each in pair:
                mx.random.seed(seed)
                change(each, random.Random(same))

        make_cache, route = draw.choice(cache_makers(name)), draw.choice(routes)
        call = functools.partial(outcome, make_cache=make_cache, lengths=(35, 1, 1))
        history.append(f"  run: {route.__name__}, {type(make_cache()).__name__}")
        (found, *effects), (expected, *wanted) = route(call, model, plans), call(twin)
        assert effects == wanted and found.dtype == expected.dtype, history
        # In a quantized cache, a code may round the other way.
        tolerance = 0.05 if is_rounded else 2e-3 if hasattr(make_cache(), "bits") else 1e-4
        assert distance(found, expected) < tolerance, history
    return plans


def simulated(call, model, plans):
    with sk.simulate(checked=False) as simulation:
        found = call(model)
    plans += [launch.plan for launch in simulation.launches]
    return found


def explained(call, model, plans):
    """The kit's ops are called, and give their stock compositions. It needs no compiler."""
    found = []
    plans += sk.explain(lambda: found.append(call(model)), chip="m3-max")
    return found[0]


def automatic(call, model, _):
    with sk.policy("auto"), cost_rule.eagerly():
        return call(model)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu), contextlib.ExitStack() as stack:
        stack.callback(forget_plans)
        yield


@pytest.mark.sweep(keep=["0"])
@pytest.mark.parametrize("seed", range(14))
@needs_known_release
def test_a_history_of_changes(seed, monkeypatch):
    with pytest.MonkeyPatch.context() as lasting:
        # Under "auto", modules repeat their last decision. Half of the seeds decide for the kit.
        lasting.setattr(cost_rule, "_gain_us", lambda _: 1 - 2 * (seed % 2))
        lasting.setattr(cost_rule, "has_kernels", lambda: True)
        lasting.setattr(stages, "replayed", lambda function, _: function)  # a CPU compiles slowly
        plans = follow(seed, 14, [explained, automatic], monkeypatch)
    assert {"linear", ATTENTION} <= {plan.op for plan in plans}


@pytest.mark.sweep
def test_a_history_of_changes_on_the_kits_kernels(monkeypatch):
    plans = follow(0, 5, [simulated], monkeypatch)
    assert {"gated_linear", "linear", ATTENTION} <= {plan.op for plan in plans}
    assert all(plan.layer != "stock" for plan in plans)
