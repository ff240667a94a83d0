"""The checks that are meant for a GPU run at small sizes, and fail what they are there to fail."""

import functools
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_steelkit as sk
from bench import attention_memory, encoders, real_layers, training
from bench.support import race
from tests.support.machines import a_hopper, a_mac, no_gpu


@pytest.fixture
def command(monkeypatch):
    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
        return module.main()

    return run


@pytest.mark.parametrize("module", [attention_memory, training])
def test_a_machine_with_no_gpu_is_told_so(module, command, capsys):
    with no_gpu(), pytest.raises(SystemExit):
        command(module)
    assert "needs an Apple or Hopper GPU" in capsys.readouterr().err


def test_every_row_of_attentions_memory_has_hopper_kernels():
    with a_hopper():
        for setup in attention_memory.CASES.values():
            assert attention_memory.measure(setup, 32) < 2**24


@pytest.mark.parametrize("is_linear", [True, False])
def test_stored_scores_are_not_linear(is_linear, command, monkeypatch):
    def setup(q, *_):
        line = q[0, 0, :, 0].astype(mx.float32)
        return lambda: [(line[:, None] + (line[:8] if is_linear else line)).sum()]

    monkeypatch.setattr(attention_memory, "CASES", {"a row": setup})
    for name, value in {"SHORT": 256, "LONG": 2560, "DIM": 1}.items():
        monkeypatch.setattr(attention_memory, name, value)
    with a_mac():
        assert command(attention_memory) == (not is_linear)


@pytest.mark.sweep
@pytest.mark.parametrize("attention", ["flex", "plain"])
def test_training_runs_in_the_simulator(attention, command, capsys):
    assert command(training, "--simulate", "--attention", attention) == 0
    assert "100 x steel attention_dkv" in capsys.readouterr().out


@pytest.fixture
def layer():
    return {"0.q.x": race.random(20, 64), "0.q.w": race.random(32, 64)}


@pytest.mark.sweep
def test_real_layers_load_under_the_name_that_saved_them(layer, command, monkeypatch, tmp_path):
    monkeypatch.setattr(real_layers, "capture", lambda: layer)
    assert command(real_layers, "--save", tmp_path / "layers") == 0
    assert command(real_layers, "--load", tmp_path / "layers") == 0
    monkeypatch.setattr(sk, "linear", functools.partial(sk.linear, epilogue=lambda y: 1.02 * y))
    assert command(real_layers, "--load", tmp_path / "layers") == 1


def test_a_file_with_no_layers_does_not_pass(command, tmp_path, capsys):
    mx.save_safetensors(path := tmp_path / "model.safetensors", {"q.weight": mx.zeros(1)})
    with pytest.raises(SystemExit):
        command(real_layers, "--load", path)
    assert "was not written by --save" in capsys.readouterr().err


@pytest.mark.sweep
def test_an_encoder_that_stays_on_stock_fails(monkeypatch):
    def build():
        model = nn.TransformerEncoder(1, 64, 1, 64)
        return encoders.Work(model, lambda model, x: model(x, None), (race.random(1, 40, 64),))

    monkeypatch.setattr(encoders, "ROUNDS", 1)
    with no_gpu(), mx.stream(mx.cpu):
        result = encoders.measure(encoders.Case("an encoder", build, 0))
    assert result.misses() == ["no kit kernel", "unfused attention"]
    assert encoders.line(result).count("|") == encoders.HEADER.partition("\n")[0].count("|")
