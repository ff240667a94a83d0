import gc
import json
import os
import re

import mlx.core as mx
import pytest
from hypothesis import HealthCheck, settings

from mlx_steelkit.runtime import routing, tuning, verdicts
from mlx_steelkit.runtime.warm import forget_plans

# Seeded and quick by default. HYPOTHESIS_PROFILE=long explores.
_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=12, derandomize=True, **_common)
settings.register_profile("long", max_examples=300, print_blob=True, **_common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption("--pretend-mac", metavar="CHIP", help="the simulator stands in for its GPU")


def pytest_configure(config):
    """Before any test module is imported, since those ask for this machine's chip."""
    if chip := config.getoption("--pretend-mac"):
        from tests.support import pretended_mac

        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        pretended_mac.install(patch, chip)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """`sweep(keep=patterns)` spares the first case whose id matches each pattern.

    It spares the GPU's cases too, since the time goes to compiling for the simulator.
    """
    items = yield
    if isinstance(items, list) and items and (mark := items[0].get_closest_marker("sweep")):
        simulated = [item for item in items if not item.get_closest_marker("gpu")]
        kept = {_first_match(each, simulated) for each in mark.kwargs.get("keep", ())}
        for item in items:
            if item in kept or item not in simulated:
                item.own_markers.remove(mark)
    return items


def _first_match(pattern, items):
    for item in items:
        if re.search(pattern, item.callspec.id):
            return item
    pytest.fail(f"no case of {items[0].originalname} matches {pattern!r}", pytrace=False)


def pytest_collection_finish():
    """Compiling makes many small objects, and each collection would walk every imported module."""
    gc.freeze()


@pytest.fixture(autouse=True)
def nothing_stored(tmp_path, monkeypatch):
    """The developer's own tuning results and verdicts must not steer the tests."""
    monkeypatch.setattr(tuning, "folder", lambda: tmp_path / "tuning")
    monkeypatch.setattr(verdicts, "folder", lambda: tmp_path / "verdicts")
    monkeypatch.setattr(routing, "_warned", set())
    verdicts.forget_all()
    forget_plans()


@pytest.fixture(autouse=True)
def seeded_arrays():
    """A test's random arrays must not depend on which tests ran before it."""
    mx.random.seed(0)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A small Llama with random weights, saved as the hub would hold it."""
    from mlx_lm.models import llama
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("a model :smile: ")
    config = {
        "model_type": "llama",
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "rms_norm_eps": 1e-5,
        "vocab_size": 40,
    }
    (folder / "config.json").write_text(json.dumps(config))
    mx.random.seed(0)
    model = llama.Model(llama.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    model.save_weights(str(folder / "model.safetensors"))
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(40)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(folder)
    return folder
