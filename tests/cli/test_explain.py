"""`steelkit explain` and `steelkit emit`, for one problem."""

import re

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.quantized import FORMATS
from mlx_steelkit.families import FAMILIES
from mlx_steelkit.families.gemm import tables


@pytest.mark.parametrize("chip", ["m1", "m2-ultra", "m5-max", "h100"])
@pytest.mark.parametrize("rows", [1, 300])
def test_explain_and_emit_give_the_librarys_plan(steelkit, tmp_path, chip, rows):
    x, w = mx.ones((rows, 96), mx.float16), mx.ones((200, 96), mx.float16)
    (plan,) = sk.explain(sk.linear, x, w, w[:, 0], chip=chip)
    arguments = f"linear {rows}x200x96 --bias --dtype float16 --chip {chip}"

    report = steelkit(f"explain {arguments} --json")
    assert (report["layer"], report["tile"]) == (plan.layer, plan.tile._asdict())
    assert str(plan.tile) in steelkit(f"explain {arguments}").out
    source = steelkit(f"emit {arguments}").out
    assert source.endswith(plan.source)
    steelkit(f"emit {arguments} -o", tmp_path / "kernel")
    assert (tmp_path / "kernel").read_text() == source == steelkit(f"emit {arguments} -o -").out


@pytest.mark.parametrize("chip", ["m1", "m5-max", "h100"])
def test_explain_and_emit_take_quantized_weights(steelkit, chip):
    x, w = mx.ones((40, 128), mx.bfloat16), mx.ones((3, 128, 128), mx.bfloat16)
    weight = sk.Quantized(*mx.quantize(w[0], 32, 3), 32, 3)
    lora, indices = (x[:, :8], w[0, :8]), mx.zeros(40, mx.uint32)
    calls = {
        "linear 40x128x128 --bits 3 --group-size 32 --lora 8": (
            lambda: sk.linear(x, weight, lora=lora)
        ),
        "gated_linear 40x128x128 --bits 3 --group-size 32": (
            lambda: sk.gated_linear(x, weight, weight)
        ),
        "quantized_matmul 40x128x128 --mode nvfp4 --untransposed": lambda: sk.quantized_matmul(
            x, *mx.quantize(w[0], mode="nvfp4"), transpose=False, mode="nvfp4"
        ),
        "gather_qmm 3x40x128x128": lambda: sk.gather_qmm(
            x[:, None], *mx.quantize(w), rhs_indices=indices, sorted_indices=True
        ),
    }
    for line, call in calls.items():
        (plan,) = sk.explain(call, chip=chip)
        assert plan.problem.format and steelkit(f"emit {line} --chip {chip}").out.endswith(
            plan.source
        )
        assert steelkit(f"explain {line} --chip {chip} --json")["problem"] == str(plan.problem)


@pytest.mark.parametrize("chip", ["m3-max", "m5-max", "h100"])
def test_attention_is_explained_and_emitted_as_it_is_called(steelkit, chip):
    q, k = mx.zeros((1, 8, 300, 64), mx.bfloat16), mx.zeros((1, 2, 500, 64), mx.bfloat16)
    k = sk.Quantized(*mx.quantize(k, bits=8), 64, 8)
    options = {"scale": 0.125, "mask": "causal", "window_size": 99, "softcap": 30}
    (plan,) = sk.explain(sk.scaled_dot_product_attention, q, k, k, **options, chip=chip)
    line = (
        f"attention 300x500x64 --heads 8 --bits 8 --causal --window 99 --softcap 30 --chip {chip}"
    )
    assert steelkit(f"emit {line}").out.endswith(plan.source)
    assert steelkit(f"explain {line} --json")["extras"] == ["causal", "window", "softcap"]


@pytest.mark.sweep
def test_emit_writes_every_row(steelkit, tmp_path):
    chip = parse_chip("m5-max", "27")
    files = steelkit("emit --chip m5-max --macos 27 --json --all", tmp_path / "all")["files"]
    assert len(set(files)) == sum(len(family.catalogue(chip)) for family in FAMILIES)
    for format in FORMATS:
        assert any(file.endswith(f"-{format}.metal") for file in files)
    for layer in ("steel", "nax"):
        for row in tables.QUANTIZED_BY_LAYER[layer]:
            name = f"/{layer}-\\w+-{row.loop}-{str(row.tile).replace('/', '-')}-\\w+-\\w+-"
            assert any(re.search(name, file) for file in files), row
    assert sorted(files) == sorted(map(str, (tmp_path / "all").glob("*.metal")))
