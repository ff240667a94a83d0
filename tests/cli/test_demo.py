"""`steelkit demo`."""

import re
from unittest import mock

import pytest


def test_the_demo_runs_a_model_from_a_folder(steelkit, model_folder, wrong_sums):
    line = ("demo --chip m1 --max-tokens 3 --prompt", "w5 w6 w7 w8 w9 w10", "--model", model_folder)
    report = steelkit(line[0].replace("demo", "demo --json"), *line[1:])
    assert {plan["layer"] for plan in report["plans"]} == {"steel"}
    assert sum(plan["calls"] for plan in report["plans"]) == 7 * len(report["answer"].split())
    assert report["logit_error"]["relative"] < 0.02
    assert f"Model:  {model_folder}," in steelkit(*line).out

    with wrong_sums():
        assert "too large for rounding" in steelkit(*line, status=1).err


@pytest.mark.sweep
def test_the_demo_runs_quantized_models(steelkit, model_folder, quantized_folder):
    line = "demo --json --chip m1 --max-tokens 2 --prompt w5"
    saved = steelkit(f"{line} --model", quantized_folder)
    made = steelkit(f"{line} --mode mxfp4 --model", model_folder)
    assert made["plans"] == saved["plans"] and made["logit_error"] == saved["logit_error"]
    calls = sum(plan["calls"] for plan in made["plans"] if "mxfp4" in plan["problem"])
    # q, k and v; o; gate and up; the head. The down projection's 48 inputs are not whole groups.
    assert calls == 4 * len(made["answer"].split())
    assert (
        "whole groups of 64"
        in steelkit(f"{line} --bits 4 --model", model_folder, status=1)["error"]
    )


@pytest.mark.sweep(keep=["bfloat16"])
@pytest.mark.parametrize(("flags", "product"), [("", "bfloat16 "), ("--bits 4", "affine4g64")])
def test_the_demo_with_no_network(steelkit, flags, product):
    from huggingface_hub.errors import LocalEntryNotFoundError

    with mock.patch("huggingface_hub.snapshot_download", side_effect=LocalEntryNotFoundError("")):
        printed = steelkit(f"demo --chip m1 {flags}")
    assert "No network" in printed.err
    assert "Answer: The work of one threadgroup.\n" in printed.out
    (row,) = re.findall(r"^1x128x128 .*", printed.out, re.MULTILINE)
    assert product in row and row.endswith(" 58")
