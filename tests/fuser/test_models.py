"""Whole models give their own results, with their fusions found and no code that names them."""

from collections import Counter

import mlx.nn as nn
import pytest

from tests.support.fusing import arrays, check, name_of
from tests.support.language_models import MODELS, build, needs_known_release, tokens


def test_a_transformer_encoder():
    model = nn.TransformerEncoder(2, 32, 2, 64).eval()
    layer = "linears attention linear+ linear+ linear+ "
    check(model, *arrays((2, 5, 32), (5, 5)), ops=2 * layer)


@needs_known_release
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name != "llama")) for name in MODELS]
)
def test_language_models(name):
    model = build(name)
    found = Counter(map(name_of, check(model, tokens(2, 20), ops=None)))
    assert found["attention"] == 2
    assert found["gated_linear"] >= 2 * (name != "gpt2")


@needs_known_release
def test_a_quantized_mixture_of_experts_on_a_long_prompt():
    model = build("qwen3_moe")
    nn.quantize(model)
    plans = check(model, tokens(1, 33), ops=None)
    routed = [plan for plan in plans if getattr(plan.problem, "wiring", None)]
    assert list(map(name_of, routed)) == ["gated_linear", "linear+"]
    assert all(plan.problem.wiring.sorted and plan.problem.format for plan in routed)


@needs_known_release
def test_one_token_takes_six_calls_a_layer():
    model = build("llama", num_attention_heads=4, num_key_value_heads=2)
    nn.quantize(model)
    layer = "linears rope attention linear+ gated_linear linear+ "
    check(model, tokens(2, 1), ops=2 * layer + "linear")
