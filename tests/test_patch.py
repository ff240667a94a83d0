"""sk.patch moves a model's linear layers onto the kit, and sk.unpatch moves them back."""

import copy

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

import mlx_steelkit as sk
from harness import assert_product, normal, on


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


def test_the_report_says_what_changed_and_what_did_not():
    report = sk.patch(Model())
    assert list(report.patched) == ["embedding", "layers.0", "layers.1", "quantized"]
    assert report.skipped["layers.2"] == "Doubling has its own __call__"
    assert "quantized activations" in report.skipped["unused"]
    assert str(report).startswith("4 modules on the kit, 2 left alone\n")
    assert str(sk.patch(nn.Linear(8, 8))) == "1 module on the kit, 0 left alone"


@on("m3-max")
def test_a_patched_layer_runs_a_kit_kernel(target):
    layer, x = nn.Linear(32, 24), normal((2, 9, 32), mx.bfloat16)
    layer.set_dtype(mx.bfloat16)
    sk.patch(layer)
    with target.kit() as plans:
        assert_product(layer(x), x, layer.weight.T, layer.bias)
    assert [plan.op for plan in plans] == ["linear"]


@on("m3-max")
@pytest.mark.parametrize(("mode", "name"), [("affine", "affine4g64"), ("mxfp4", "mxfp4")])
def test_patched_quantized_layers_run_kit_kernels(target, mode, name):
    model, x = nn.Sequential(nn.Linear(64, 24), nn.Embedding(24, 64)), normal((9, 64), mx.bfloat16)
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, mode=mode)
    layer, embedding = model.layers
    # A kernel decodes in float32, and rounds once.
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
    assert len(sk.explain(model, x)) == len(sk.explain(copy.deepcopy(model), x)) == 4
    assert not sk.explain(other, x)
    assert isinstance(model.layers[1], Named) and model.layers[1].label == "kept"
    for (name, array), (old_name, old) in zip(
        tree_flatten(model.parameters()), parameters, strict=True
    ):
        assert name == old_name and array is old

    sk.unpatch(model)
    assert [type(module) for module in model.modules()] == classes
    assert not sk.explain(model, x)


def test_a_patched_model_can_be_quantized():
    model = nn.Sequential(nn.Linear(64, 64))
    sk.patch(model)
    nn.quantize(model)
    assert type(model.layers[0]) is nn.QuantizedLinear


def test_only_modules_can_be_patched():
    with pytest.raises(TypeError, match="not tuple"):
        sk.patch((Model(), "a tokenizer"))
