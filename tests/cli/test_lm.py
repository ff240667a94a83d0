"""`steelkit lm`."""

import ast
import importlib
import re
import sys
from unittest import mock

import mlx.core as mx
import mlx_lm
import pytest

import mlx_steelkit as sk
from mlx_steelkit.cli import lm
from mlx_steelkit.integrations.classes import Patched
from tests.support.language_models import needs_known_release
from tests.support.machines import a_mac, no_gpu


def is_patched(model):
    return any(isinstance(module, Patched) for module in model.modules())


@pytest.fixture
def loads(steelkit, model_folder):
    """Runs a command that only loads the model. Gives that model, and what was printed."""

    def run(verb, dtype=None):
        command, loaded = lm._module(verb), []

        def load():
            model, tokenizer = mlx_lm.load(str(model_folder))
            model.set_dtype(dtype or mx.bfloat16)
            return model, tokenizer

        assert hasattr(command, "load")
        with mock.patch.multiple(command, load=load, main=lambda: loaded.extend(command.load())):
            printed = steelkit(f"lm {verb}")
        return loaded[0], printed.err

    return run


@needs_known_release
def test_it_has_every_command_of_mlx_lm(capsys):
    with mock.patch.object(sys, "argv", ["mlx_lm", "--help"]):
        importlib.import_module("mlx_lm.cli").main()
    theirs = ast.literal_eval(re.search(r"\(.*\)", capsys.readouterr().out)[0])
    assert sorted(theirs) == sorted(lm.COMMANDS)


@needs_known_release
@pytest.mark.parametrize("verb", sorted({*lm.COMMANDS} - {"evaluate"}))
def test_help_is_mlx_lms(steelkit, verb):
    assert f"steelkit lm {verb}" in steelkit(f"lm {verb} --help").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lm genrate", "no command 'genrate'. Did you mean generate?"),
        ("lm zzz --model m", "no command 'zzz'.\n"),
        ("lm", "name one of mlx-lm's commands first"),
        ("lm --model m chat", "name one of mlx-lm's commands first"),
    ],
)
def test_an_unknown_command_is_named(steelkit, line, message):
    assert message in steelkit(line, status=2).err


@pytest.mark.parametrize("written", ["cache-prompt", "mlx_lm.cache_prompt"])
def test_a_command_is_taken_as_people_write_it(steelkit, written):
    assert "steelkit lm cache_prompt" in steelkit(f"lm {written} --help").out


def test_a_missing_dependency_is_named(steelkit):
    with mock.patch.dict(sys.modules, {"lm_eval": None}):
        sys.modules.pop("mlx_lm.evaluate", None)
        assert "mlx-lm needs lm_eval" in steelkit("lm evaluate", status=1).err


@pytest.mark.parametrize("verb", ["benchmark", "perplexity", "cache_prompt"])
def test_commands_that_run_a_model_patch_it(loads, verb):
    with a_mac():
        model, printed = loads(verb)
    assert is_patched(model) and "modules on the kit" in printed


@pytest.mark.parametrize("verb", ["convert", "fuse", "awq", "dwq", "dynamic_quant", "gptq"])
def test_commands_that_write_a_model_do_not(loads, verb):
    with a_mac():
        model, printed = loads(verb)
    assert not is_patched(model) and "runs unpatched" in printed


def test_convert_writes_what_mlx_lm_does(steelkit, model_folder, quantized_folder, tmp_path):
    line = "lm convert -q --q-mode mxfp4 --hf-path"
    steelkit(line, model_folder, "--mlx-path", ours := tmp_path / "model")
    written = [
        {x.name: x.read_bytes() for x in each.iterdir()} for each in (ours, quantized_folder)
    ]
    assert written[0] == written[1] and "model.safetensors" in written[0]


def test_benchmark_runs(steelkit, model_folder):
    with no_gpu():
        assert "Averages" in steelkit("lm benchmark -p 4 -g 2 -n 1 --model", model_folder).out


def test_it_says_when_nothing_will_run_on_the_kit(loads):
    with no_gpu():
        said = {"has no Apple or Hopper GPU": loads("generate")[1]}
    with a_mac(), sk.policy("stock"):
        said['the policy is "stock"'] = loads("generate")[1]
    with a_mac("h100"):
        said["not float32"] = loads("generate", mx.float32)[1]
        assert "modules on the kit" in loads("generate", mx.float16)[1]
    for why, printed in said.items():
        assert "nothing will run on the kit" in printed and why in printed
        assert "modules on the kit" not in printed
