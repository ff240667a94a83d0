"""`steelkit bench --model`, on a pretended Mac whose clock the tests keep."""

import contextlib
import json
import random
import re
import shutil
from unittest import mock

import mlx.core as mx
import pytest
from mlx_lm.models import llama
from mlx_lm.models.cache import make_prompt_cache

import mlx_steelkit as sk
from mlx_steelkit.cli import bench_model, speedups
from mlx_steelkit.cli.logits import logit_error
from mlx_steelkit.integrations import generation, models
from mlx_steelkit.integrations.classes import Patched
from mlx_steelkit.runtime.budget import timing_class
from tests.support.harness import needs_gpu
from tests.support.language_models import LLAMA
from tests.support.machines import a_mac, clock, no_gpu

SMALL = "--context 3 --max-tokens 2"


@contextlib.contextmanager
def timekeeping(kit_seconds=0.5):
    """A token takes stock a second, and a race takes an hour. Yields the models, as they run."""
    now, called, forward = [0.0], [], llama.Model.__call__

    def counted(model, tokens, *args, **kwargs):
        called.append(model)
        is_patched = isinstance(model.layers[0].mlp, Patched)
        now[0] += tokens.size * (kit_seconds if is_patched else 1)
        return forward(model, tokens, *args, **kwargs)

    def race(name):
        now[0] += 3600
        return 1e-2 if name.startswith("stock") else 1e-3

    with (
        mock.patch.object(llama.Model, "__call__", counted),
        mock.patch.object(generation, "perf_counter", lambda: now[0]),
        clock(race),
    ):
        yield called


@pytest.fixture
def on_stock():
    """No kernel is compiled, and so a run is quick."""
    with a_mac(), sk.policy("stock"), timekeeping() as called:
        yield called


@pytest.fixture
def limited_folder(model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "limited")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 12}))
    return folder


@pytest.mark.sweep
def test_a_faster_model(steelkit, model_folder):
    with a_mac(checked=False) as run, timekeeping():
        report = steelkit(f"bench --json {SMALL} --model", model_folder)
        text = steelkit(f"bench {SMALL} --model", model_folder).out
    (context,) = report["contexts"]
    # mlx-lm has called the model on one more token by the time that it yields the first.
    assert context["prefill"]["rounds"] == {"stock": [3 / 4] * 6, "kit": [3 / 2] * 6}
    assert context["decoding"]["rounds"] == {"stock": [1] * 6, "kit": [2] * 6}
    assert 0 <= context["logit_error"]["relative"] < 0.02 and all(context["peak_bytes"].values())
    assert report["verdict"]["answer"] == "yes" and report["machine"]["chip"] == "m3-max"

    prefill, decoding = (
        {plan["problem"].split()[0]: plan for plan in context[phase]["kernels"]}
        for phase in speedups.PHASES
    )
    assert decoding["1x48x32"]["kernel"] == "gated_gemv" and "1x40x32" in decoding
    assert "2x32x32" in prefill and "2x40x32" not in prefill  # nothing reads the head's result
    assert any("gemv" in launch.kernel for launch in run.launches)

    assert re.search(r"decoding at 3 +1\.0 +2\.0 +2\.00 +2\.00 to 2\.00 +faster", text)
    assert re.search(r"stock +█{20} +1\.00\n *prefill at 3 +█{40} +2\.00", text)
    assert "mlx_lm " in text and "steel gated_gemv" in text
    assert text.splitlines()[-1].startswith("Will this model get faster here? Yes.")


def test_a_clock_alone_earns_no_gain(steelkit, model_folder, on_stock):
    report = steelkit(f"bench --json {SMALL} --model", model_folder)
    assert report["contexts"][0]["decoding"]["speedup"] == 2
    assert report["contexts"][0]["decoding"]["finding"] == "no clear change"
    assert 'No kit kernel ran, because the policy is "stock"' in report["verdict"]["text"]


def test_the_sides_take_turns_and_share_their_weights(steelkit, model_folder, on_stock):
    with mock.patch.object(generation, "timed", wraps=generation.timed) as timed:
        report = steelkit(f"bench --json {SMALL} --mode mxfp4 --dtype fp16 --model", model_folder)
    kit, *turns = (call.args[0] for call in timed.call_args_list)
    assert [each is kit for each in turns] == [True, False, False, True] * 3
    assert kit.layers[0].mlp.up_proj.weight is turns[1].layers[0].mlp.up_proj.weight
    assert report["weights"] == "float16 mxfp4"


@pytest.mark.parametrize("fault", [lambda x: -x, lambda x: x * mx.nan])
def test_wrong_logits_fail(steelkit, model_folder, on_stock, fault):
    def breaking(model):
        norm = model.model.norm
        model.model.norm = lambda x: fault(norm(x))
        return sk.patch(model)

    with mock.patch.object(bench_model, "patch", breaking):
        report = steelkit(f"bench --json {SMALL} --model", model_folder, status=1)
    assert report["verdict"]["answer"] == "wrong"
    json.dumps(report, allow_nan=False)


def test_it_keeps_to_the_models_context(steelkit, limited_folder, on_stock):
    report = steelkit("bench --json --model", limited_folder)
    assert (report["contexts"][-1]["tokens"], report["max_tokens"]) == (9, 3)
    assert "takes 12 tokens" in report["notes"][0]
    line = "bench --json --context 4,10 --model"
    assert "takes 12 tokens" in steelkit(line, limited_folder, status=1)["error"]


def test_it_keeps_to_the_machines_memory(steelkit, model_folder, on_stock):
    def timed(model, prompt, count):
        return generation.Timing(1, 1, models.weight_bytes(model) + len(prompt) * 2**20)

    def run(room, status=0):
        device = {"max_recommended_working_set_size": room}
        with mock.patch.object(mx, "device_info", return_value=device):
            return steelkit("bench --json --max-tokens 2 --model", model_folder, status=status)

    with mock.patch.object(generation, "timed", timed):
        report = run(2**30)
    assert [each["tokens"] for each in report["contexts"]] == [128, 256]
    assert "memory" in report["notes"][0] and "--bits 4" in run(1000, 1)["error"]


@pytest.mark.sweep
@pytest.mark.parametrize("chip", ["m3-max", "m5-max"])
def test_a_chat_meets_no_size_that_was_not_rehearsed(chip):
    stock, model = (models.from_config(LLAMA | {"num_hidden_layers": 1}) for _ in range(2))
    sk.patch(model)

    def first_uses(run):
        plans = sk.explain(run, chip=chip)
        return {(timing_class(x.problem, x.chip), x.kernel, x.kernels) for x in plans}

    def chat():
        for seed in range(10):
            cache, choose = make_prompt_cache(model), random.Random(seed)
            for _ in range(10):
                rows = round(2 ** choose.uniform(2, 11))
                if cache[0].offset + rows < 4096:
                    for each in (rows, 1):
                        model(mx.zeros((1, each), mx.int32), cache=cache)

    sizes = generation.chat_sizes(4096)
    rehearsed = first_uses(lambda: generation.rehearse(model, stock, sizes))
    assert not [(name, kernel) for name, kernel, _ in first_uses(chat) - rehearsed]


@pytest.mark.parametrize(
    ("ratios", "finding"),
    [
        ([1.2, 1.1, 1.3, 1.2, 1.05, 1.2], "faster"),
        ([1.2, 1.1, 1.3, 1.2, 0.95, 1.2], "no clear change"),
        ([1.2, 1.1, 1.3, 1.2, 0.95, 1.2] + [1.2] * 3, "faster"),
        ([1.01] * 6, "no clear change"),
        ([0.9] * 6, "slower"),
    ],
)
def test_findings(ratios, finding):
    assert speedups.compared(ratios, [1] * len(ratios), True)["finding"] == finding


@pytest.mark.parametrize("rounds", [6, 12, 30])
def test_noise_is_seldom_a_gain(rounds):
    noise = random.Random(0)
    speeds = ([noise.lognormvariate(0, 0.3) for _ in range(rounds)] for _ in range(4000))
    found = [speedups.compared(each, next(speeds), True)["finding"] for each in speeds]
    assert found.count("faster") / len(found) < 0.03


@pytest.mark.parametrize(
    ("prefill", "decoding", "answer", "words"),
    [
        ([1.5] * 6, [1.0] * 6, "yes", "faster in prefill at 9 tokens (1.50x)"),
        ([1.5] * 6, [0.9] * 6, "partly", "slower in decoding at 9 tokens (0.90x)"),
        ([1.0] * 6, [0.9] * 6, "no", "Leave this model unpatched"),
        ([1.0] * 6, [1.0] * 6, "no", "Nothing gets clearly faster"),
        ([0.8, 1.4] * 3, [1.0] * 6, "unclear", "more --rounds, such as 12"),
    ],
)
def test_verdicts(prefill, decoding, answer, words):
    context = {"tokens": 9, "logit_error": {"relative": 0.01}}
    for phase, ratios in zip(speedups.PHASES, (prefill, decoding), strict=True):
        context[phase] = speedups.compared(ratios, [1] * 6, True) | {"kernels": [{}]}
    found = speedups.verdict([context], None)
    assert found["answer"] == answer and words in found["text"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model a/b", "steelkit explain --model"),
        ("--model a/b --rounds 5", "--rounds"),
        ("--model a/b --max-tokens 1", "at least 2"),
        ("--model a/b --rows 1 --context 9", "--context goes with --model, and no"),
        ("8x8x8 --rounds 9", "--rounds goes with --model"),
    ],
)
def test_a_failure_names_its_cause(steelkit, line, message):
    with no_gpu():
        assert message in steelkit(f"bench --json {line}", status=1)["error"]


@needs_gpu[0]
@needs_gpu[1]
def test_on_the_gpu(steelkit, model_folder):
    with sk.policy("kit"):
        (context,) = steelkit(f"bench --json {SMALL} --model", model_folder)["contexts"]
    assert context["prefill"]["kernels"] and context["decoding"]["kernels"]


def test_the_kit_is_not_blamed_for_a_model_that_overflows():
    ruled_out, overflowed = mx.array([[1.0, -mx.inf]]), mx.array([[1.0, mx.nan]])
    assert logit_error(ruled_out, ruled_out)["relative"] == 0
    with pytest.raises(ValueError, match="the unpatched model's logits hold NaN"):
        logit_error(overflowed, overflowed)
