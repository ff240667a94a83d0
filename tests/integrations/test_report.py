"""The report lists what launches the kit's kernels, and what a user would miss."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_steelkit as sk
from bench.support import small_models
from tests.support.language_models import build, needs_known_release, tokens


def assert_all_listed_take_part(model, report):
    """A module takes part if it makes a plan itself, or one around it does so for it."""
    modules, total = dict(model.named_modules()), len(sk.explain(model, tokens(1, 9)))
    fused = [path for path, text in report.patched.items() if not text.endswith(("__", "masks"))]
    for path, text in report.patched.items():
        parent = report.patched.get(path.rpartition(".")[0], "")
        is_inside = any(
            path.startswith(f"{each}.") and report.patched[each] != "attention" for each in fused
        )
        if text == "attention masks" or parent.startswith("LoRA") or is_inside:
            continue
        module, cls = modules[path], type(modules[path])
        module.__class__ = cls.__bases__[-1]
        without = [(plan.op, plan.problem) for plan in sk.explain(model, tokens(1, 9))]
        module.__class__ = cls
        assert without != [(x.op, x.problem) for x in sk.explain(model, tokens(1, 9))], path
    assert total


@pytest.mark.sweep(keep=["qwen3"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "gpt2"])
def test_what_is_listed_reaches_the_kit(name):
    model = build(name)
    assert_all_listed_take_part(model, report := sk.patch(model))
    heads = [path for path, text in report.patched.items() if "as_linear" in text]
    assert len(heads) == (name != "qwen3") and not report.skipped


def test_doras_layers_are_not_listed():
    model, config = build("qwen3"), {"rank": 8, "scale": 2.0, "dropout": 0.0}
    linear_to_lora_layers(model, 2, config, use_dora=True)
    assert_all_listed_take_part(model, report := sk.patch(model))
    assert "never calls it" in report.skipped["model.layers.0.mlp.up_proj.linear"]
    assert {"model.layers.0.mlp", "model.layers.0.mlp.up_proj"} <= report.skipped.keys()


def test_experts_with_adapters_are_listed_as_what_they_run():
    model, config = build("qwen3_moe"), {"rank": 8, "scale": 2.0, "dropout": 0.0}
    linear_to_lora_layers(model, 2, config)
    assert_all_listed_take_part(model, report := sk.patch(model))
    experts = model.layers[1].mlp.switch_mlp
    ops = [
        x.op for x in sk.explain(experts, mx.zeros((1, 40, 64)), mx.zeros((1, 40, 1), mx.uint32))
    ]
    is_gated = "gated_linear" in report.patched["model.layers.1.mlp.switch_mlp"]
    assert ops and is_gated == ("gated_linear" in ops)


class ByHand(nn.Module):
    def __call__(self, x):
        self.weights = mx.softmax(x @ x.swapaxes(-1, -2), axis=-1)
        return self.weights @ x


def attend(x):
    return mx.fast.scaled_dot_product_attention(x, x, x, scale=1.0)


class Indirect(nn.Module):
    def __call__(self, x):
        self.result = attend(x[None])
        return self.result


class Scan(nn.Module):
    def __call__(self, x):
        states = [x[0]]
        for row in x[1:]:
            states.append(0.5 * states[-1] + row)
        return mx.stack(states)


@needs_known_release
def test_untouched_attention_and_recurrences_are_listed():
    model = nn.Sequential(ByHand(), Indirect(), Scan(), nn.LSTM(8, 8), nn.RMSNorm(8))
    reasons = list(sk.patch(model).skipped.values())
    assert reasons[:2] == ["a call changes its state"] * 2
    assert ["recurrence" in why for why in reasons[2:]] == [True, True]

    report = sk.patch(build("kimi_linear"))
    assert "recurrence" in report.skipped["model.layers.0.self_attn"]
    assert report.patched["model.layers.1.self_attn"] == "latent attention"
    assert not {"", "model", "model.layers.1"} & report.skipped.keys()


@needs_known_release
def test_a_block_that_a_cache_keeps_from_fusing_is_listed_so():
    hybrid, usual = (sk.patch(small_models.build(name)).patched for name in ("lfm2", "qwen3"))
    notes = {hybrid[f"model.layers.{i}"].endswith("not with a cache") for i in range(4)}
    assert "recurrence" in sk.patch(small_models.build("mamba")).skipped["backbone.layers.0.mixer"]
    assert notes == {True, False} and not any("cache" in text for text in usual.values())
