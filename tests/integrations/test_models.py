"""mlx-lm's models give the same logits and gradients when they are patched."""

import copy
import json
import socket
import subprocess
import sys
import time
import urllib.request
import weakref
from collections import Counter
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import base
from mlx_lm.models import cache as caches
from mlx_lm.tuner.lora import LoRALinear
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_steelkit as sk
from mlx_steelkit.cli import main
from mlx_steelkit.core.quirks.lifetimes import uncollected
from mlx_steelkit.integrations import masks, models
from mlx_steelkit.runtime.calls import watching
from mlx_steelkit.tracer.size import drawn
from tests.support.harness import GPU, normal, on
from tests.support.language_models import (
    MODELS,
    WINDOW,
    build,
    distance,
    in_steps,
    needs_known_release,
    tokens,
)
from tests.support.machines import a_hopper

every_model = pytest.mark.parametrize("name", MODELS)
ATTENTION = "scaled_dot_product_attention"
# A long prompt, a second chunk of it, and then decoding.
STEPS = (35, 5, 1, 1)
EXACT = 1e-4  # of the norm, in float32


def pair(target, name):
    """A model in float32, a copy to patch, and how far apart they may be."""
    if target is not GPU:
        return build(name), build(name), EXACT
    # Rounding would change the choice among experts, so all are chosen.
    stock, model = (build(name, num_experts_per_tok=4) for _ in range(2))
    model.set_dtype(mx.bfloat16)
    return stock, model, 0.05


@pytest.mark.sweep(keep=["llama", "qwen3_moe"])
@on("m3-max")
@every_model
@needs_known_release
def test_logits_through_prefill_and_decoding(target, name):
    (stock, model, tolerance), text = pair(target, name), tokens(1, sum(STEPS))
    report = sk.patch(model)
    assert (
        not report.skipped
        and "fused block" in report.patched["model.h.1" if name == "gpt2" else "model.layers.1"]
    )
    with target.kit() as plans:
        found = in_steps(model, text, STEPS, caches.make_prompt_cache(model))
    with mx.stream(mx.cpu):
        assert distance(found, stock(text)) < tolerance

    attended = [plan.problem for plan in plans if plan.op == ATTENTION]
    assert len(attended) == 2 * len(STEPS) and not any(each.mask for each in attended)
    has_window = "sliding_window" in MODELS[name]
    assert [each.window for each in attended[:4]] == [WINDOW * has_window, 0] * 2
    assert all(plan.layer != "stock" for plan in plans)
    ops = Counter(plan.op for plan in plans)
    assert ops["gated_linear"] == (2 + (name == "deepseek_v3")) * len(STEPS) * (name != "gpt2")
    assert ops["rope"] == 2 * 3 * (name != "gpt2")  # for the steps of a few tokens


@pytest.mark.sweep(keep=["llama", "gpt_oss"])
@every_model
def test_with_no_gpu_or_under_stock_nothing_changes(name):
    model, text = build(name), tokens(1, sum(STEPS))
    with mx.stream(mx.cpu):
        expected = in_steps(model, text, STEPS, caches.make_prompt_cache(model))
        classes, held = [type(x) for x in model.modules()], [set(vars(x)) for x in model.modules()]
        assert sk.patch(model) == sk.patch(model)
        found = in_steps(model, text, STEPS, caches.make_prompt_cache(model))
        assert distance(found, expected) < EXACT
        with sk.policy("stock"):
            found = in_steps(model, text, STEPS, caches.make_prompt_cache(model))
        assert mx.array_equal(found, expected)
    assert not sk.explain(build(name), text)
    sk.unpatch(model)
    assert [type(x) for x in model.modules()] == classes
    assert [set(vars(x)) for x in model.modules()] == held


def adapt(model):
    model.freeze()
    linear_to_lora_layers(model, 2, {"rank": 8, "scale": 2.0, "dropout": 0.0})
    for seed, (_, module) in enumerate(sorted(model.named_modules(), key=lambda pair: pair[0])):
        for role in {"lora_a", "lora_b"} & module.keys():
            module[role] = 0.05 * normal(module[role].shape, mx.float32, seed)


def lora_gradients(model, text):
    def loss():
        logits = model(text[:, :-1]).astype(mx.float32)
        return nn.losses.cross_entropy(logits, text[:, 1:]).mean()

    found = dict(tree_flatten(nn.value_and_grad(model, loss)()[1]))
    return mx.concatenate([found[path].reshape(-1) for path in sorted(found)])


@pytest.mark.sweep(keep=["llama"])
@on("m3-max")
@every_model
@needs_known_release
def test_lora_gradients(target, name):
    # In training mode the layers run one by one, so the models take turns at the two modes.
    # A fused graph keeps an adapter inside its layer for at most 32 rows.
    is_training = list(MODELS).index(name) % 2
    (stock, model, tolerance), text = pair(target, name), tokens(1, 33 + 3 * is_training)
    sk.patch(model)
    for each in (stock, model):
        adapt(each)
    if is_training:
        sk.patch(model.train())
    with target.kit() as plans:
        found = lora_gradients(model, text)
    with mx.stream(mx.cpu):
        assert distance(found, lora_gradients(stock, text)) < 2 * tolerance
    assert {"attention_dq", "attention_dkv"} <= {plan.kernel for plan in plans}
    assert any(any(getattr(plan.problem, "low_ranks", ())) for plan in plans)


@pytest.mark.sweep(keep=["llama"])
@pytest.mark.parametrize("length", [33, 40])
@every_model
@needs_known_release
def test_on_hopper_float32_adapters_stay_with_mlx(name, length):
    model, plans = build(name), []
    model.set_dtype(mx.bfloat16)
    sk.patch(model)
    adapt(model)
    with a_hopper(), sk.policy("kit"), watching(lambda plan, _: plans.append(plan)):
        lora_gradients(model, tokens(1, length))
    found = {(plan.problem.dtype, plan.layer) for plan in plans}
    assert found == {("bfloat16", "hopper"), ("float32", "stock")}


@needs_known_release
def test_a_decoding_step_reshapes_only_to_join_its_heads():
    model = build("qwen3")
    model.set_dtype(mx.bfloat16)
    sk.patch(model)
    cache = caches.KVCache()
    with a_hopper(), sk.policy("kit"):
        for _ in range(3):
            mx.eval(cache.keys, cache.values)
            y = model.layers[0](mx.zeros((1, 1, 64), mx.bfloat16), None, cache)
    assert drawn([y]).count('"Reshape"') == 1


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@needs_known_release
def test_no_cycle_keeps_a_calls_arrays(name):
    model, cache = build(name), [caches.KVCache(), caches.KVCache()]
    model.set_dtype(mx.bfloat16)
    sk.patch(model)
    text, watches = tokens(1, 211), list(map(weakref.ref, cache))
    mx.eval(text, model.parameters())
    with a_hopper(), sk.policy("kit"), uncollected():
        before = mx.get_active_memory()
        mx.eval(model(text, cache=cache))
        del cache
        mx.synchronize()
        assert mx.get_active_memory() - before < 211 * 64 * 2
        assert not any(watch() for watch in watches)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
@needs_known_release
def test_a_padded_batch_agrees_with_each_sequence_alone(name):
    stock, model, text, padding = build(name), build(name), tokens(2, sum(STEPS)), [0, 6]
    sk.patch(model)
    cache = [
        caches.BatchRotatingKVCache(WINDOW, padding)
        if isinstance(each, caches.RotatingKVCache)
        else caches.BatchKVCache(padding)
        for each in caches.make_prompt_cache(model)
    ]
    with sk.simulate() as run:
        found = in_steps(model, text, STEPS, cache)
    problems = [x.plan.problem for x in run.launches if x.plan.op == ATTENTION]
    assert all(x.ranged != (x.mask == "bool") for x in problems)
    assert name == "deepseek_v3" or any(x.ranged for x in problems)
    for i, first in enumerate(padding):
        assert distance(found[i, first:], stock(text[i : i + 1, first:])[0]) < EXACT


class Rounded(caches.KVCache):
    """Holds what a quantized cache stands for."""

    def update_and_fetch(self, *arrays):
        rounded = (mx.dequantize(*mx.quantize(x, 64, 8), 64, 8) for x in arrays)
        return super().update_and_fetch(*rounded)


@pytest.mark.sweep(keep=["llama"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
@needs_known_release
def test_a_quantized_cache(name):
    """Stock refuses one in all of these but the first."""
    stock, model, text = build(name), build(name), tokens(1, sum(STEPS))
    sk.patch(model)
    with sk.simulate() as run:
        found = in_steps(model, text, STEPS, [caches.QuantizedKVCache(64, 8) for _ in range(2)])
    assert [x.plan.problem for x in run.launches if x.plan.op == ATTENTION][-1].is_quantized
    # A code may round the other way.
    assert distance(found, in_steps(stock, text, STEPS, [Rounded(), Rounded()])) < 10 * EXACT


@pytest.mark.parametrize("window", [None, 3, 8, 20])
@pytest.mark.parametrize("size", [None, 8, 12])
def test_a_mask_is_called_a_window_only_if_it_is_one(size, window):
    cache = caches.RotatingKVCache(size) if size else caches.KVCache()
    for length in (5, 1, 9, *[1] * 15, 4, 1):
        x = mx.zeros((1, length, 1))
        mask = masks.create_attention_mask(
            base.create_attention_mask, x, cache, window, return_array=True
        )
        keys = cache.update_and_fetch(x[None], x[None])[0].shape[2]
        found = masks.keywords(mask, 1, length, keys)
        assert ("window_size" in found) == (length > 1 or bool(window and not size))
        if "window_size" in found:
            reach = found["window_size"] if found["window_size"] > 0 else None
            assert mx.array_equal(mask, base.create_causal_mask(length, keys - length, reach))
            mask &= mx.array(False)
            assert masks.keywords(mask, 1, length, keys) == {"mask": mask}


@pytest.mark.parametrize("window", [None, 3])
@needs_known_release
def test_left_padding_becomes_key_ranges(window):
    cache = caches.BatchKVCache([0, 4, 9])
    for length in (6, 1, 5, 1):
        x = mx.zeros((3, length, 1))
        mask = masks.create_attention_mask(base.create_attention_mask, x, cache, window)
        keys = cache.update_and_fetch(x[:, None], x[:, None])[0].shape[2]
        cache.left_padding += 1  # too late for this mask
        found = masks.keywords(mask, 3, length, keys)
        begins, ends = found.pop("key_ranges").T
        assert found == {"mask": "causal", "window_size": window or -1} and (ends == keys).all()
        meant = base.create_causal_mask(length, keys - length, window, left_padding=begins)
        assert mx.array_equal(mask, meant)
        assert masks.keywords(mask, 6, length, keys) == {"mask": mask}
        mask &= mx.array(False)
        assert masks.keywords(mask, 3, length, keys) == {"mask": mask}


@pytest.mark.sweep(keep=["phi3"])
@pytest.mark.parametrize("name", ["qwen3_moe", "phi3"])
def test_quantizing_saving_and_loading_after_patching(name, tmp_path):
    stock, model, text = build(name), build(name), tokens(1, 35)
    sk.patch(model)
    for each in (stock, model):
        nn.quantize(each)
    stock.save_weights(path := str(tmp_path / "weights.safetensors"))
    model.load_weights(path)
    for _ in range(2):
        with sk.simulate() as run:
            assert distance(model(text), stock(text)) < EXACT
        assert sum(x.plan.op == "gated_linear" and x.plan.problem.format.bits for x in run.launches)
        sk.patch(model)


@pytest.mark.sweep
def test_prompt_caches_and_batched_generation(tmp_path):
    from mlx_lm.generate import BatchGenerator, generate_step

    stock, model = build("llama"), build("llama")
    prompts = [tokens(length, seed=length).tolist() for length in (12, 5)]
    expected = [
        [x for x, _ in generate_step(mx.array(each), stock, max_tokens=3)] for each in prompts
    ]
    sk.patch(model)
    with sk.simulate() as run:
        cache = caches.make_prompt_cache(model)
        model(mx.array([prompts[0][:-1]]), cache=cache)
        caches.save_prompt_cache(path := str(tmp_path / "cache.safetensors"), cache)
        options = {"max_tokens": 3, "prompt_cache": caches.load_prompt_cache(path)}
        assert [
            x for x, _ in generate_step(mx.array(prompts[0][-1:]), model, **options)
        ] == expected[0]

        generator = BatchGenerator(model, max_tokens=3)
        found = {uid: [] for uid in generator.insert(prompts)}
        while responses := generator.next_generated():
            for response in responses:
                found[response.uid].append(response.token)
    assert list(found.values()) == expected and run.launches


@pytest.mark.sweep
@pytest.mark.parametrize("bits", [None, 4])
def test_the_real_smollm2(bits):
    try:
        stock, tokenizer = models.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    except models.OfflineError:
        pytest.skip("needs the model")
    if bits:
        nn.quantize(stock, 64, bits)
    model, text = copy.deepcopy(stock), mx.array([tokenizer.encode("The capital of France is")])
    stock.set_dtype(mx.float32)
    assert not sk.patch(model).skipped
    with sk.simulate(checked=False) as run:
        found = in_steps(model, text, (text.size - 1, 1), caches.make_prompt_cache(model))
    assert len(run.launches) >= 2 * (6 * 30 + 1)
    expected = stock(text)
    assert distance(found, expected) < 0.05
    assert mx.array_equal(found.argmax(-1)[:, -1], expected.argmax(-1)[:, -1])


@pytest.mark.sweep
@needs_known_release
def test_two_ranks():
    launch = [Path(sys.executable).with_name("mlx.launch"), "-n", "2", "--backend", "ring"]
    done = subprocess.run(
        [*launch, "--", sys.executable, "-m", "tests.support.sharded_model"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
        stdin=subprocess.DEVNULL,
    )
    assert sorted(done.stdout.split()) == ["agrees0", "agrees1"], done.stderr


def test_steelkit_lm_generates_and_chats(model_folder, capsys, monkeypatch):
    from mlx_lm import generate, load

    expected = generate(*load(str(model_folder)), "w5 w6", max_tokens=2)
    flags = ["--model", str(model_folder), "--max-tokens", "2"]
    with sk.simulate() as run:
        assert main(["lm", "generate", *flags, "--prompt", "w5 w6", "--verbose", "False"]) == 0
    printed = capsys.readouterr()
    assert printed.out.strip() == expected.strip() and "modules on the kit" in printed.err
    assert {"gated_linear", ATTENTION} <= {launch.plan.op for launch in run.launches}

    lines = iter(["q"])
    monkeypatch.setattr("builtins.input", lambda *_: next(lines))
    assert main(["lm", "chat", *flags]) == 0
    assert "mlx_steelkit: " in capsys.readouterr().err


@pytest.mark.sweep
def test_steelkit_lm_trains(model_folder, tmp_path, capsys):
    for part in ("train", "valid"):
        (tmp_path / f"{part}.jsonl").write_text(json.dumps({"text": "w5 w6 w7 w8"}) + "\n")
    line = ["lm", "lora", "--train", "--iters=2", "--batch-size=1", "--num-layers=1"]
    paths = ["--model", model_folder, "--data", tmp_path, "--adapter-path", tmp_path / "adapters"]
    with mock.patch("mlx_steelkit.cli.lm._obstacle", return_value=None):
        assert main([*line, *map(str, paths)]) == 0
    assert f"7 x {LoRALinear.__name__}.__call__" in capsys.readouterr().err
    trained = mx.load(str(tmp_path / "adapters/adapters.safetensors"))
    assert len(trained) == 14 and all(x.any() for x in trained.values())


def test_steelkit_lm_serves(model_folder, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    line = [sys.executable, "-m", "mlx_steelkit", "lm", "server", "--model", model_folder]
    body = json.dumps({"prompt": "w5 w6", "max_tokens": 2}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with open(tmp_path / "log", "w") as log:
        server = subprocess.Popen([*line, "--host", "127.0.0.1", "--port", str(port)], stderr=log)
    deadline = time.monotonic() + 120
    try:
        while "Starting httpd" not in (logged := (tmp_path / "log").read_text()):
            assert server.poll() is None and time.monotonic() < deadline, logged
            time.sleep(0.1)
        with opener.open(f"http://127.0.0.1:{port}/v1/completions", body, 120) as response:
            assert json.load(response)["usage"]["prompt_tokens"] == 2
    finally:
        server.kill()
        server.wait()
    assert "mlx_steelkit: " in (tmp_path / "log").read_text()
