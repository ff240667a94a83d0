"""The loss that `steelkit lm lora` trains on is the model's own, or else mlx-lm's is used."""

import importlib
import json
import operator
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_steelkit as sk
from mlx_steelkit.cli import main
from mlx_steelkit.integrations.training import loss_for
from tests.support.machines import no_gpu

BATCH = mx.arange(18).reshape(2, 9) * 7 % 50, mx.array([[0, 9], [2, 6]])
CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "vocab_size": 50,
    "max_position_embeddings": 4096,
    "rope_theta": 1e4,
}
GRANITE = {"logits_scaling": 8.0, "attention_multiplier": 0.1, "embedding_multiplier": 2.0}
GRANITE |= {"residual_multiplier": 0.5, "attention_bias": False, "mlp_bias": False}


@pytest.fixture(autouse=True)
def in_float32():
    with mx.stream(mx.cpu):  # a GPU's float32 products may be TF32
        yield


def adapted(name, bits=None, keys=None, dropout=0.0, **config):
    module = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict({"model_type": name} | CONFIG | config))
    if bits:
        nn.quantize(model, 64, bits)
    settings = {"rank": 4, "scale": 2.0, "dropout": dropout} | ({"keys": keys} if keys else {})
    linear_to_lora_layers(model.freeze(), 1, settings)
    return model.train()


def step(model, loss):
    (value, count), gradients = nn.value_and_grad(model, loss)(model, *BATCH)
    return [value, count, *dict(tree_flatten(gradients)).values()]


def assert_same(ours, theirs):
    assert any(each.any() for each in theirs[2:])
    for a, b in zip(ours, theirs, strict=True):
        assert mx.abs(a - b).max() <= 1e-4 * mx.abs(b).max()


@pytest.mark.parametrize(
    ("name", "options", "says"),
    [
        ("llama", {"tie_word_embeddings": False}, "lm_head, and"),
        ("llama", {"bits": 4}, "model.embed_tokens, and"),
        ("gemma2", {"final_logit_softcapping": 2.0}, "then divide, tanh, multiply"),
        ("cohere", {"logit_scale": 0.25}, "then multiply"),
        ("granite", GRANITE, "then divide"),
    ],
)
def test_it_follows_mlx_lms(name, options, says):
    model = adapted(name, **options)
    wanted = step(model, default_loss)
    sk.patch(model)
    loss, text = loss_for(model, default_loss)
    assert says in text
    assert_same(step(model, loss), wanted)
    assert "linear_cross_entropy" in {plan.op for plan in sk.explain(step, model, loss)}


def test_dropout_gets_the_same_random_numbers():
    wanted = step(adapted("llama", dropout=0.5), default_loss)
    model = adapted("llama", dropout=0.5)
    loss, text = loss_for(model, default_loss)
    assert "stores no logits" in text
    assert_same(step(model, loss), wanted)


class Toy(nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)
        self.scale, self.tail = mx.array(2.0), tail

    def __call__(self, tokens):
        x = self.embedding(tokens)
        return self.tail(self, x, self.head(x))


@pytest.mark.parametrize(
    "tail",
    [
        lambda m, x, y: y,
        lambda m, x, y: mx.compile(lambda y: 3 * mx.tanh(y))(y),
        lambda m, x, y: operator.imul(y, 3),
        lambda m, x, y: (operator.imul(x, 3), y)[1],
    ],
)
def test_a_trained_head_gets_its_gradients(tail):
    model = Toy(tail)
    loss, text = loss_for(model, default_loss)
    assert "stores no logits" in text
    assert_same(step(model, loss), step(model, default_loss))


def test_another_thread_gets_the_models_own_logits_meanwhile():
    found, is_armed = [], threading.Event()

    def logits():
        with mx.stream(mx.cpu):
            return model(BATCH[0][:, :-1]).tolist()

    def tail(m, x, y):
        if is_armed.is_set():
            is_armed.clear()
            with ThreadPoolExecutor(1) as other:
                found.append(other.submit(logits).result())
        return y

    mx.eval((model := Toy(tail)).state, BATCH)
    loss, _ = loss_for(model, default_loss)
    is_armed.set()
    loss(model, *BATCH)
    assert found == [logits()]


class TiedAtEachCall(Toy):
    def __call__(self, tokens):
        self.head.weight = self.embedding.weight
        return super().__call__(tokens)


def test_a_head_that_the_call_sets_gets_its_gradients():
    model = TiedAtEachCall(lambda m, x, y: y)
    loss, text = loss_for(model, default_loss)
    assert "stores no logits" in text
    assert_same(step(model, loss), step(model, default_loss))


def test_a_gpu_without_kernels_keeps_mlx_lms_loss(monkeypatch):
    monkeypatch.setattr(mx, "gpu", mx.cpu)
    with no_gpu():
        loss, text = loss_for(Toy(lambda m, x, y: y), default_loss)
    assert loss is default_loss and "no kernels for this GPU" in text


@pytest.mark.parametrize(
    ("tail", "why"),
    [
        (lambda m, x, y: y * m.scale, "reads other arrays"),
        (lambda m, x, y: y * x[..., :1], "reads other arrays"),
        (lambda m, x, y: y - y.mean(-1, keepdims=True), "element-wise"),
        (lambda m, x, y: y + mx.stop_gradient(y), "derivative of its own"),
        (lambda m, x, y: y / y.shape[1], "changes with the length"),
        (lambda m, x, y: 2 * y if m.training else y, "in training"),
        (lambda m, x, y: y + m.head(x), "does not call it once"),
        (lambda m, x, y: (m.head.update({"bias": -m.head.bias}), y)[1], "changes its parameters"),
        (lambda m, x, y: y[..., :40], "no linear layer"),
    ],
)
def test_any_other_tail_keeps_mlx_lms_loss(tail, why):
    loss, text = loss_for(Toy(tail), default_loss)
    assert loss is default_loss and why in text


def test_an_adapted_head_and_another_loss_are_left_alone():
    model = adapted("llama", keys=["lm_head"], tie_word_embeddings=False)
    assert loss_for(model, default_loss)[0] is default_loss

    def shifted(model, batch, lengths):
        return default_loss(model, batch, lengths - 1)

    assert loss_for(adapted("llama"), shifted)[0] is shifted


def test_a_model_that_changes_afterwards_gets_its_own_loss(capsys):
    model = Toy(lambda m, x, y: y)
    loss, _ = loss_for(model, default_loss)
    model.tail = lambda m, x, y: 2 * y
    assert_same(step(model, loss), step(model, default_loss))
    assert "no longer" in capsys.readouterr().err


@pytest.mark.sweep
def test_the_command_says_so(model_folder, tmp_path, capsys, request):
    mx.disable_compile()  # on a CPU, each fused kernel of the step would take a C++ compiler's run
    request.addfinalizer(mx.enable_compile)
    for name in ("train", "valid", "test"):
        (tmp_path / f"{name}.jsonl").write_text(f"{json.dumps({'text': 'w2 w3 w4 w5'})}\n" * 2)
    line = "lm lora --train --test --iters 2 --batch-size 2 --num-layers 1 --model"
    paths = [model_folder, "--data", tmp_path, "--adapter-path", tmp_path / "adapters"]
    assert main([*line.split(), *map(str, paths)]) == 0
    printed = capsys.readouterr()
    assert printed.err.count("the loss is linear_cross_entropy on model.embed_tokens") == 2
    assert "mlx-lm's own" not in printed.err and re.search(r"Test loss \d", printed.out)
