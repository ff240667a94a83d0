"""sk.patch moves a model's linear layers onto the kit, and sk.unpatch moves them back."""

import copy
import pickle
import re

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

import mlx_steelkit as sk
from tests.support.harness import assert_product, normal, on
from tests.support.language_models import distance


class Named(nn.Linear):
    label = "kept"


class Doubling(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, 32)
        self.layers = [nn.Linear(32, 24), Named(24, 32, bias=False), Doubling(32, 32)]
        self.quantized = nn.QuantizedLinear(32, 32, group_size=32)
        self.unused = nn.QQLinear(32, 32)

    def __call__(self, x):
        for layer in (*self.layers, self.quantized):
            x = layer(x)
        return self.embedding.as_linear(x)


X = 4 * normal((2, 9, 32), mx.float32)


class Gated(nn.Module):
    def __init__(self, activation, limit=99.0):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(32, 64), nn.Linear(64, 32), nn.Linear(32, 64)
        self.activation, self.limit = activation, limit

    def __call__(self, x):
        return self.w2(mx.minimum(self.w3(x), self.limit) * self.activation(self.w1(x)))


def test_the_report_says_what_changed_and_what_did_not():
    report = sk.patch(model := Model())
    assert list(report.patched) == ["", "embedding", "layers.0", "layers.1", "quantized"]
    assert not report.skipped  # the model's graph takes in the doubling layer
    assert any(plan.problem.program for plan in sk.explain(model, X, chip="m3-max"))

    report = sk.patch(nn.Sequential(*model.layers, model.quantized, model.unused))
    assert list(report.patched) == ["layers.0", "layers.1", "layers.3"]
    assert report.skipped["layers.2"] == "Doubling has its own __call__"
    assert "quantized activations" in report.skipped["layers.4"]
    assert str(report).startswith("3 modules on the kit, 3 left alone\n")
    assert str(sk.patch(nn.Linear(8, 8))) == (
        "1 module on the kit, 0 left alone\n  1 x Linear.__call__"
    )


@on("m3-max")
def test_a_patched_layer_runs_a_kit_kernel(target):
    layer, x = nn.Linear(32, 24), normal((2, 9, 32), mx.bfloat16)
    layer.set_dtype(mx.bfloat16)
    sk.patch(layer)
    with target.kit() as plans:
        assert_product(layer(x), x, layer.weight.T, layer.bias)
    assert [plan.op for plan in plans] == ["linear"]


@pytest.mark.sweep(keep=["affine"])
@on("m3-max")
@pytest.mark.parametrize(("mode", "name"), [("affine", "affine4g64"), ("mxfp4", "mxfp4")])
def test_patched_quantized_layers_run_kit_kernels(target, mode, name):
    model, x = nn.Sequential(nn.Linear(64, 24), nn.Embedding(24, 64)), normal((40, 64), mx.bfloat16)
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, mode=mode)
    layer, embedding = model.layers
    # For this many rows, a kernel decodes each weight in float32 and rounds it once.
    wide = copy.deepcopy(model)
    wide.set_dtype(mx.float32)
    weight, table = (
        mx.dequantize(m.weight, m.scales, m.get("biases"), mode=mode) for m in wide.layers
    )

    sk.patch(model)
    with target.kit() as plans:
        assert_product(layer(x), x, weight.T, layer.bias)
        assert_product(embedding.as_linear(x), x, table.T)
        embedding(mx.arange(24))
    assert [str(plan.problem.format) for plan in plans] == [name] * 2
    sk.unpatch(model)
    assert (type(layer), type(embedding)) == (nn.QuantizedLinear, nn.QuantizedEmbedding)


def test_outputs_and_gradients_are_stocks():
    model, x = Model(), normal((9, 32), mx.float32)
    model.quantized.freeze()
    model.unused.freeze()
    step = nn.value_and_grad(model, lambda: model(x).square().mean())
    expected = tree_flatten(step())
    sk.patch(model)
    with sk.simulate() as run:
        found = tree_flatten(step())
    assert len(run.launches) > 3
    assert [name for name, _ in found] == [name for name, _ in expected]
    for (_, ours), (_, stock) in zip(found, expected, strict=True):
        assert mx.allclose(ours, stock, rtol=1e-4, atol=1e-6)


def test_patching_is_local_repeatable_and_reversible():
    model, other, x = Model(), Model(), mx.ones((9, 32))
    classes = [type(module) for module in model.modules()]
    parameters = tree_flatten(model.parameters())

    assert sk.patch(model) == sk.patch(model)
    assert len(sk.explain(model, x)) == len(sk.explain(copy.deepcopy(model), x)) == 5
    assert not sk.explain(other, x)
    assert isinstance(model.layers[1], Named) and model.layers[1].label == "kept"
    for (name, array), (old_name, old) in zip(
        tree_flatten(model.parameters()), parameters, strict=True
    ):
        assert name == old_name and array is old

    sk.unpatch(model)
    assert [type(module) for module in model.modules()] == classes
    assert not sk.explain(model, x)


def test_a_patched_model_can_be_pickled():
    model = Gated(nn.SiLU())
    sk.patch(model)
    again = pickle.loads(pickle.dumps(copy.deepcopy(model.eval())))
    assert [plan.op for plan in sk.explain(again, X)] == ["gated_linear", "linear"]


def test_a_patched_model_can_be_quantized():
    model = nn.Sequential(nn.Linear(64, 64))
    sk.patch(model)
    nn.quantize(model)
    assert type(model.layers[0]) is nn.QuantizedLinear


def test_only_modules_can_be_patched():
    with pytest.raises(TypeError, match="not tuple"):
        sk.patch((Model(), "a tokenizer"))


def assert_as_unpatched(model, ops):
    other = copy.deepcopy(model)
    sk.unpatch(other)
    with sk.simulate() as run:
        found = model(X)
    assert [launch.plan.op for launch in run.launches] == ops
    assert mx.allclose(found, other(X), rtol=1e-4, atol=1e-5)


FUSED, UNFUSED = ["gated_linear", "linear"], ["linear"] * 3


def test_a_fused_mlp_follows_its_settings_and_its_children():
    from mlx_lm.tuner.dora import DoRALinear
    from mlx_lm.tuner.lora import LoRALinear

    model = Gated(nn.SiLU()).eval()
    assert sk.patch(model).patched[""] == "MLP, as gated_linear"
    assert_as_unpatched(model, FUSED)
    model.limit = 0.5
    assert_as_unpatched(model, FUSED)
    model.activation = nn.LeakyReLU(0.2)
    assert_as_unpatched(model, FUSED)
    model.activation._negative_slope = 0.7
    assert_as_unpatched(model, FUSED)
    model.activation = nn.Softmax()
    assert_as_unpatched(model, UNFUSED)
    model.activation = nn.SiLU()

    plain, model.w1 = model.w1, LoRALinear.from_base(model.w1)
    model.w1.lora_b = 0.01 * normal(model.w1.lora_b.shape, mx.float32)
    assert_as_unpatched(model, ["matmul", *FUSED])
    model.w1 = DoRALinear.from_base(plain)
    assert_as_unpatched(model, UNFUSED[1:])
    model.w1 = plain.to_quantized(32, 8)
    assert_as_unpatched(model, UNFUSED)
    model.w3 = model.w3.to_quantized(32, 8)
    assert_as_unpatched(model, FUSED)


def test_a_float16_adapters_scale_does_not_overflow():
    from mlx_lm.tuner.lora import LoRALinear

    layer = LoRALinear(64, 64, r=8, scale=20.0).eval()
    layer.lora_a, layer.lora_b = mx.ones((64, 8)), mx.full((8, 64), 2.0**-10)
    layer.set_dtype(mx.float16)
    expected = layer(x := mx.full((1, 64), 100, mx.float16))
    sk.patch(layer)
    with sk.simulate(checked=False) as run:
        assert distance(layer(x), expected) < 2e-3
    assert any(run.launches[-1].plan.problem.low_ranks)


def variation(call):
    return type("Odd", (Gated,), {"__call__": call})(nn.SiLU()).eval()


def counting(self, x):
    self.limit += 1
    return Gated.__call__(self, x)


def doubling_in_place(self, x):
    y = self.w2(self.w1(x) * self.w3(x))
    y *= 2
    return y


@pytest.mark.sweep(keep=["model0", "model1"])
@pytest.mark.parametrize(
    "model",
    [
        variation(lambda m, x: x + m.w2(m.w1(x) * m.w3(x))),
        variation(doubling_in_place),
        variation(lambda m, x: m.w2(m.w1(2 * x) * m.w3(x))),
        variation(lambda m, x: m.w2(m.w1(x) * m.w3(x) * x[..., :1])),
        variation(lambda m, x: m.w2(m.w1(x) * m.w3(x) * x.sum())),
        variation(lambda m, x: m.w2(m.w1(x) * m.w1(x))),
        Gated(nn.Softmax()),
        Gated(nn.Dropout(0.5)),
        Gated(nn.SiLU(), mx.array(1.0)),
    ],
)
def test_an_unusual_mlp_is_fused_as_far_as_its_graph_allows(model):
    mx.random.seed(0)
    expected = model(X), mx.random.uniform()
    assert "" in sk.patch(model).patched
    mx.random.seed(0)
    with sk.simulate(checked=False) as run:
        assert distance(model(X), expected[0]) < 1e-5 and mx.random.uniform() == expected[1]
    assert any(launch.plan.problem.program for launch in run.launches)


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (variation(counting), "changes its state"),
        (variation(lambda m, x: m.w2(m.w1(x) * m.w3(x).max().item())), "array's value"),
        (variation(lambda m, x: m.w2(m.w1(x) * mx.linalg.norm(m.w3(x)))), "calls norm"),
        (variation(lambda m, x: m.w2(mx.tanh(m.w1(x.astype(mx.complex64)).real))), "real"),
    ],
)
def test_an_unfamiliar_mlp_is_left_alone_and_listed(model, why):
    report = sk.patch(model)
    assert re.search(why, report.skipped[""]) and list(report.patched) == ["w1", "w2", "w3"]


@pytest.mark.sweep(keep=["True", "False"])
@pytest.mark.parametrize(
    ("activation", "is_fused"),
    [
        (lambda y: (parts := mx.split(y, 2, -1))[0] * nn.gelu_approx(parts[1]), True),
        (lambda y: nn.silu(y[..., 64:]) * mx.clip(y[:, :, :64], -3, 3), True),
        (lambda y: nn.silu(y[..., ::2]) * y[..., 1::2], True),
        (lambda y: nn.silu(y[..., :64]) * y[..., 64:].sum(-1, keepdims=True), False),
    ],
)
def test_joined_gate_and_up(activation, is_fused):
    class Joined(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_up_proj, self.down_proj = nn.Linear(32, 128), nn.Linear(64, 32)

        def __call__(self, x):
            return self.down_proj(activation(self.gate_up_proj(x)))

    model = Joined().eval()
    assert ("" in sk.patch(model).patched) == is_fused
    assert_as_unpatched(model, FUSED if is_fused else UNFUSED[1:])


def test_a_patched_module_keeps_its_signature():
    named = variation(lambda m, hidden: m.w2(m.w1(hidden) * m.w3(hidden)))
    optional = variation(lambda m, x, *, gain=1: m.w2(gain * m.w1(x) * m.w3(x)))
    expected = named(hidden=X), optional(X, gain=3)
    assert "" in sk.patch(named).patched and "" in sk.patch(optional).patched
    assert [plan.op for plan in sk.explain(named, hidden=X)] == ["gated_linear", "linear"]
    for found, wanted in zip((named(hidden=X), optional(X, gain=3)), expected, strict=True):
        assert mx.allclose(found, wanted, atol=1e-5)


def test_mlx_nns_own_attention():
    layer = nn.MultiHeadAttention(32, 1)
    expected = layer(X, X, X, mask="causal")
    assert sk.patch(layer).patched[""] == "attention"
    with sk.simulate() as run:
        assert mx.allclose(layer(X, X, X, mask="causal"), expected, rtol=1e-4, atol=1e-5)
    assert "attention" in [launch.plan.kernel for launch in run.launches]
