"""The benchmarks' own checks, at sizes that the simulator can run."""

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from bench import all as every
from bench import attention_variants as variants
from bench import models
from harness import normal


def test_every_row_is_in_one_group():
    groups = every.grouped(every.OPS)
    assert len(groups) == len(every.GROUPS)
    assert sorted(name for group in groups for name in group) == sorted({x.name for x in every.OPS})
    assert every.grouped(models.CASES) == [[case.name] for case in models.CASES]


def test_the_gradient_check_passes_the_kit_and_fails_a_lost_key():
    shapes = variants.shapes(64, 24, 24)
    *qkv, cotangent = (normal(x, mx.bfloat16, i) for i, x in enumerate([*shapes, shapes[0]]))

    def count_wrong(window):
        def attend(*qkv):
            options = {"scale": 1 / 8, "mask": "causal", "window_size": window}
            return sk.scaled_dot_product_attention(*qkv, **options)

        with sk.simulate():
            (result,), found = mx.vjp(attend, qkv, [cotangent])
        return variants.count_wrong_gradients(variants.causal, found, *qkv, cotangent, result)

    assert count_wrong(24) == 0 < count_wrong(23)


@pytest.mark.parametrize("case", [models.CASES[i] for i in (1, 4, 5)], ids=lambda case: case.name)
def test_a_model_row_fails_without_kit_kernels(case, monkeypatch):
    small = dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), 64)
    small |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 8192}
    monkeypatch.setitem(models.CONFIGS, case.model, models.CONFIGS[case.model] | small)
    for name in ("LAYERS", "ROUNDS", "TOKENS"):
        monkeypatch.setattr(models, name, 1)

    def short(model):
        return case.job.func(8, *case.job.args[1:], model)

    with sk.policy("stock"):
        result = models.measure(models.Case(case.model, case.bits, "", short, case.target))
    assert "no kit kernel" in result.misses() and "result" not in result.misses()
