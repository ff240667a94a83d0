"""`steelkit explain --model`."""

import ctypes
import json
from collections import Counter
from unittest import mock

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

import mlx_steelkit as sk
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.integrations.forecast import forecast
from mlx_steelkit.runtime.context import diverted
from tests.support.language_models import LLAMA, MODELS, build, needs_known_release, tokens


@pytest.fixture
def explain(steelkit, tmp_path):
    def run(flags="--json", status=0, **changes):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | changes))
        return steelkit(f"explain --chip m3-max {flags} --model", tmp_path, status=status)

    return run


def by_module(uses):
    """Those of a block by their ops. The last of each is kept, so `linear` is the MLP's."""
    return {use["op"] if "*" in use["module"] else use["module"]: use for use in uses}


@pytest.mark.parametrize(("model_type", "each_layer"), [("llama", 17), ("qwen3", 19)])
@pytest.mark.parametrize("context", [254, 255, 512])  # the cache grows after 256
def test_stocks_launches(explain, model_type, each_layer, context):
    """A layer has two norms, seven products, two rotations, two cache updates, attention, an
    activation and two sums, and qwen3's has two more norms. A lookup, a norm and the head remain.
    """
    report = explain(f"--json --context {context}", model_type=model_type)
    assert report["launches_per_token"]["before"] == 2 * each_layer + 3


def test_the_chain_of_dependent_launches(explain):
    """Before, a layer has two norms, four products, a rotation, a cache update, attention, an
    activation and two sums in a row. After, the norms, the activation and the sums are gone.
    """
    chain = explain("--json --context 20")["chain_per_token"]
    assert chain == {"before": 2 * 12 + 3, "after": 2 * 7 + 3}


@pytest.mark.sweep
def test_the_profilers_estimate_is_near_the_time_to_read_the_weights(explain):
    report = explain("--json --bits 4 --profile", vocab_size=1024, intermediate_size=4096)
    seconds, reading = report["seconds_per_token"], report["weight_bytes"] / 400e9
    assert all(0.9 < seconds[side] / reading < 2 for side in ("before", "after"))
    assert seconds["before"] != seconds["after"] and seconds["without_rival"] == ["rope"]


@needs_known_release
@pytest.mark.sweep(keep=["gpt_oss"])
@pytest.mark.parametrize("name", MODELS)
def test_the_kits_launches_are_those_of_a_real_step(name):
    model, chip, launched = build(name), parse_chip("m3-max"), []
    found = forecast(model, chip, 5).decoding
    model(tokens(1, 6), cache=(cache := make_prompt_cache(model)))
    sk.patch(model)

    def note(dispatch):
        launched.append(dispatch)
        for view in dispatch.outputs:  # stock may index by them
            ctypes.memset(view.address, 0, view.array.nbytes)

    with diverted(chip, "26.2", note):
        model(tokens(1, 1), cache=cache)
    foreseen = Counter()
    for use, calls in found.uses.items():
        foreseen[use.plan.kernel, use.plan.choice] += calls * len(use.plan.kernels)
    assert foreseen == Counter((each.plan.kernel, each.plan.choice) for each in launched)
    assert found.kit_launches == len(launched) > 0
    assert not {"Rsqrt", "Cos"} & found.stock_launches.keys()  # of a CPU's norms and rotations


def test_each_kind_of_layer_is_shown_and_nothing_large_is_evaluated(explain, steelkit):
    mx.reset_peak_memory()
    before, rms_norm = mx.get_active_memory(), mx.fast.rms_norm
    report = explain("--json --bits 4")
    assert mx.get_peak_memory() - before < 2**22 and mx.fast.rms_norm is rms_norm

    prefill, decoding = by_module(report["prefill"]), by_module(report["decoding"])
    attention = "scaled_dot_product_attention"
    assert list(decoding) == ["linears", "rope", attention, "linear", "gated_linear", "lm_head"]
    assert {use["module"] for use in report["prefill"]} == {"model.layers.*"}
    # Prefill only fills the cache, so it stops after the last layer's keys and values.
    assert (prefill["gated_linear"]["calls"], report["prefill"][0]["calls"]) == (1, 4)
    for use, rows in ((prefill["gated_linear"], 512), (decoding["gated_linear"], 1)):
        alone = steelkit(f"explain gated_linear {rows}x14336x4096 --bits 4 --chip m3-max --json")
        assert alone.pop("ok") and all(alone[key] == use[key] for key in ("problem", "kernel"))
        # For one row, the kernel takes in the norm too.
        assert alone.items() <= use.items() if rows > 1 else "norm" in use["extras"]
    launches = report["launches_per_token"]
    assert launches["after"] == launches["kit"] + sum(launches["stock"].values())
    assert launches["stock"]["RMSNorm"] == 1 and "QuantizedMatmul" not in launches["stock"]

    text = explain("--bits 4").out
    assert "{before} before and {after} after".format(**launches) in text
    assert "first use may still choose stock" in text and "gated_gemv" in text


def test_a_config_gives_the_dtype_and_each_layers_format(explain):
    quantization = {"bits": 4, "group_size": 32, "lm_head": {"bits": 8, "group_size": 64}}
    uses = by_module(explain(torch_dtype="float16", quantization=quantization)["decoding"])
    assert uses["gated_linear"]["problem"].endswith(" float16 affine4g32")
    assert uses["lm_head"]["problem"].endswith(" float16 affine8g64")


def test_a_folders_weights_outrank_its_config(steelkit, quantized_folder):
    report = steelkit("explain --chip m1 --json --model", quantized_folder)
    uses = by_module(report["decoding"])
    assert uses["gated_linear"]["problem"].endswith("mxfp4")
    assert uses["linear"]["problem"].endswith("bfloat16")
    assert not any("config" in text for text in report["assumptions"])


@pytest.mark.parametrize("name", ["a/b", " a/b ", "https://huggingface.co/a/b/"])
def test_only_the_config_is_downloaded(steelkit, tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "model-00001-of-00009.safetensors").touch()  # from an interrupted download
    with mock.patch("huggingface_hub.snapshot_download", return_value=tmp_path) as download:
        steelkit("explain --chip m1 --json --model", name)
    download.assert_called_once_with("a/b", allow_patterns=["config.json"])


def test_what_stays_on_stock_has_its_reason(explain):
    report = explain("--json --chip h100 --dtype fp32")
    assert {each["reason"] for each in report["on_stock"]} == {
        "the hopper layer takes float16 and bfloat16, not float32"
    }
    with sk.policy("stock"):
        launches = explain()["launches_per_token"]
    assert launches["before"] == launches["after"] and not launches["kit"]
    assert [use["op"] for use in report["decoding"] if use["launches"]] == ["rope"]


def test_attention_on_stock_is_one_launch_beside_the_kits_products(explain):
    report = explain(head_dim=4096, num_attention_heads=2, num_key_value_heads=2)
    (left,) = {each["module"] for each in report["on_stock"]}
    launches = report["launches_per_token"]
    assert left == "model.layers.*" and launches["kit"]
    assert launches["stock"]["ScaledDotProductAttention"] == 2
    assert "Softmax" not in launches["stock"]


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    [
        ("--context 8190", {}, "--context can be at most 8189"),
        ("--profile --chip h100", {}, "--profile needs an Apple chip"),
        ("--causal", {}, "--causal describes one problem"),
        ("linear 1x8x8", {}, "linear describes one problem"),
        ("--bits 4", {"quantization": {"bits": 4, "group_size": 64}}, "quantized already"),
        ("", {"quantization_config": {"quant_method": "awq"}}, "as in --bits 4"),
        ("", {"model_type": "nonesuch"}, "nonesuch not supported"),
        ("", {"model_type": None}, "names no model_type"),
        ("", {"hidden_size": "wide"}, "cannot build a model from this config"),
        ("", {"model_file": "model.py"}, "brings its own code"),
    ],
)
def test_a_failure_names_its_cause(explain, flags, changes, message):
    assert message in explain(f"--json {flags}", 1, **changes)["error"]


def test_a_model_that_asks_for_values_is_not_run(explain):
    with mock.patch("mlx_lm.models.llama.MLP.__call__", lambda _, x: x * x.sum().item()):
        assert "depends on the values" in explain(status=1)["error"]


def test_flags_may_stand_between_an_op_and_its_shape(steelkit):
    assert steelkit("explain linear --chip m1 1x8x8 --json")["problem"] == "1x8x8 bfloat16"


def test_it_needs_a_problem_or_a_model(steelkit):
    assert "give an op and a shape, or --model" in steelkit("explain linear", status=2).err
    assert "goes with --model" in steelkit("explain linear 1x8x8 --context 9", status=1).err
