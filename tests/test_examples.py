"""The scripts in examples/ run as a user would run them, on kernels of their own."""

import runpy
import sys
from pathlib import Path

import mlx.core as mx
import pytest

import mlx_steelkit as sk

EXAMPLES = Path(__file__).parents[1] / "examples"
# The kernel that each script launches, and the layers that it runs on.
STEPS = {
    "gemm": ("gemm", {"steel"}),
    "epilogue": ("gelu_residual", {"steel"}),
    "nax": ("gelu_residual", {"nax"}),
    "norm": ("norm_qmm", {"steel"}),
    "convolution": ("conv2d", {"steel", "nax"}),
    "logsumexp": ("logsumexp", {"steel", "nax"}),
}


@pytest.fixture(autouse=True)
def beside_the_scripts(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    mx.random.seed(0)


def load(script, name=None):
    return runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name=name)


@pytest.mark.sweep(keep=["gemm-m5", "convolution-m5", "norm-m5"])
@pytest.mark.parametrize("layout", ["m5", "m1-m4"])
@pytest.mark.parametrize("script", STEPS)
def test_each_step_matches_mlx(script, layout, monkeypatch, capsys):
    with sk.simulate("m5-max", fragment_layout=layout) as run:
        monkeypatch.setattr(sk, "simulate", lambda chip: run)
        load(script, "__main__")
    kernel, layers = STEPS[script]
    assert capsys.readouterr().out.count("matches MLX") == len(run.launches) >= 3
    assert {launch.kernel for launch in run.launches} == {kernel}
    assert all(launch.counters.mma_flops for launch in run.launches)
    # Only the steel loops stage their operands.
    assert {"steel" if each.counters.threadgroup_read else "nax" for each in run.launches} == layers


def test_every_script_is_run_by_a_test():
    others = {"common", "attention_variants", "serving"}
    assert {path.stem for path in EXAMPLES.glob("*.py")} - others == set(STEPS)


@pytest.mark.sweep
def test_prompts_are_served_from_one_pool(model_folder, monkeypatch, capsys):
    """The script itself asserts that the pool stays put, and that separate runs agree."""
    prefix = " ".join(f"w{i}" for i in range(2, 37))
    questions = [f"{prefix} w5 w6", f"{prefix} w7", "w9 w8 w7"]
    monkeypatch.setattr(sys, "argv", ["serving", "--model", str(model_folder), *questions])
    with sk.simulate() as run:
        monkeypatch.setattr(sk, "simulate", lambda **_: run)
        load("serving", "__main__")
    printed = capsys.readouterr().out
    assert "Prompt 1 shares 32 of its" in printed and "never moved" in printed
    assert {x.plan.kernel for x in run.launches} == {"paged_attention", "paged_attention_decode"}


@pytest.mark.parametrize("wrong", [1.01, float("nan")])
def test_the_check_notices_one_wrong_element(wrong):
    result = mx.ones((40, 40), mx.float16)
    result[39, 39] = wrong
    with pytest.raises(AssertionError, match="off by"):
        load("common")["check"]("ones", result, mx.ones((40, 40)))


def test_the_convolution_reads_no_gap_between_spans():
    x, w = mx.ones((1, 3, 34, 16), mx.float16), mx.ones((32, 3, 3, 16), mx.float16)
    with sk.simulate() as run:
        out = load("convolution")["Convolution"]("steel.h")(x, w)
    assert out.shape == (1, 1, 32, 32) and (out == 3 * 3 * 16).all()
    patches = 32 * 3 * 3 * 16 * x.itemsize
    assert run.launches[0].counters.buffers["x"] == (patches, 0)
