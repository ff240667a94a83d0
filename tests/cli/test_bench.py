"""`steelkit bench`, for shapes and for a model's layers."""

import re

import pytest

from tests.support.machines import a_mac, kit_wins


def test_bench_verifies_and_times_attention(steelkit):
    with a_mac("m3-max"):
        (row,) = steelkit("bench --op attention 9x20x8 --heads 1 --causal --json")["rows"]
    assert row["kernel"] == "attention"
    assert row["kit_tflops"] * row["kit_us"] * 1e6 == pytest.approx(32 * sum(range(12, 21)))


def test_bench_prints_a_table_and_a_chart(steelkit):
    with a_mac() as run, kit_wins():
        printed = steelkit("bench 40x50x24 2x1x30x24 --op matmul").out
    assert run.launches
    assert re.search(r"matmul 40x50x24 bfloat16 +steel fused +1\.0 +2\.0 .* 2\.00", printed)
    assert re.search(r"stock +█{20} +1\.00(\n.* bfloat16 +█{40} +2\.00){2}", printed)


def test_bench_does_not_time_a_wrong_kernel(steelkit, wrong_sums):
    with a_mac(), kit_wins(), wrong_sums():
        wrong, right = steelkit("bench 40x50x24 1x30x24 --json", status=1)["rows"]
    assert "results were wrong" in wrong["error"] and right["speedup"] == 2


def test_bench_takes_a_models_shapes(steelkit, model_folder):
    with a_mac(), kit_wins():
        rows = steelkit("bench --json --rows 1 --model", model_folder)["rows"]
    sizes = {row["problem"].split()[0] for row in rows}
    assert sizes == {"1x32x32", "1x48x32", "1x32x48", "1x40x32"}


def test_a_models_layers_take_the_dtype(steelkit, model_folder):
    with a_mac(), kit_wins():
        rows = steelkit("bench --json --rows 1 --dtype fp16 --model", model_folder)["rows"]
    assert {row["problem"].split()[1] for row in rows} == {"float16"}


@pytest.mark.sweep
def test_bench_takes_a_quantized_models_layers(steelkit, model_folder, quantized_folder):
    with a_mac() as run, kit_wins():
        rows = steelkit("bench --json --rows 1 --model", quantized_folder)["rows"]
        assert steelkit("bench --json --rows 1 --mode mxfp4 --model", model_folder)["rows"] == rows
        assert "already" in steelkit("bench --bits 4 --model", quantized_folder, status=1).err
    assert {row["problem"] for row in rows} == {
        *(f"{sizes} bfloat16 mxfp4" for sizes in ("1x32x32", "1x48x32", "1x40x32")),
        "1x32x48 bfloat16",
    }
    assert any("mxfp4" in launch.kernel for launch in run.launches)
