"""Small instances of other packages' models reach the kit's kernels, with no code that names them.

`make check-packages` installs the packages and runs this.
"""

from collections import Counter
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_steelkit as sk
from bench.support.packages import BERT, FLUX, QWEN3_VL, WHISPER, imported
from bench.support.small_models import randomized
from tests.support.fusing import arrays, assert_close, name_of
from tests.support.harness import Target
from tests.support.language_models import tokens

WIDTH, HIDDEN = 64, 160  # only an MLP or an expert has the second


class Case(NamedTuple):
    model: nn.Module
    run: Callable  # of the model and the inputs
    inputs: tuple
    attention: int
    mlps: int  # with their activation in the first product
    experts: int = 0


def call(model, *inputs):
    return model(*inputs)


def transformer_encoder():
    model = nn.TransformerEncoder(2, WIDTH, 2, HIDDEN)
    return Case(model, call, arrays((2, 12, WIDTH), (12, 12)), attention=2, mlps=2)


def whisper():
    """The decoder takes a prompt, and then one token through its cache."""
    module = imported(WHISPER)
    sizes = module.ModelDimensions(16, 12, HIDDEN // 4, 1, 1, 64, 16, HIDDEN // 4, 1, 1)

    def run(model, mel, text):
        audio = model.encoder(mel)
        first, cache, _ = model.decoder(text[:, :-1], audio)
        return first, model.decoder(text[:, -1:], audio, cache)

    inputs = *arrays((1, 24, 16)), tokens(1, 13)
    return Case(module.Whisper(sizes, mx.float32), run, inputs, attention=5, mlps=3)


def bert():
    module = imported(BERT)
    model = module.Model(module.ModelArgs("bert", 2, 2, WIDTH, HIDDEN, 16, vocab_size=64))

    def run(model, text, mask):
        found = model(text, attention_mask=mask)
        return found.last_hidden_state, found.text_embeds, found.pooler_output

    mask = (mx.arange(12) < mx.array([[12], [7]])).astype(mx.int32)
    return Case(model, run, (tokens(2, 12), mask), attention=2, mlps=2)


def qwen3_vl():
    """On a Mac its rotary embedding is a custom kernel by default, which no graph can replay."""
    module = imported(QWEN3_VL)
    text = module.TextConfig(
        *("qwen3_vl_moe", 2, WIDTH, HIDDEN, 2),
        **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": HIDDEN},
        **{"decoder_sparse_step": 1, "mlp_only_layers": [0], "rms_norm_eps": 1e-6},
        **{"vocab_size": 67, "num_key_value_heads": 1, "head_dim": 32, "rope_theta": 1e4},
        max_position_embeddings=128,
        rope_scaling={"type": "default", "mrope_section": [8, 4, 4]},
    )
    vision = module.VisionConfig(
        **{"depth": 1, "hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_heads": 2},
        **{"out_hidden_size": WIDTH, "patch_size": 2, "num_position_embeddings": 16},
    )
    special = {"vision_start_token_id": 64, "image_token_id": 65, "video_token_id": 66}
    model = module.Model(module.ModelConfig(text, vision, "qwen3_vl_moe", **special))
    for layer in model.layers:
        layer.self_attn.rotary_emb.fused_apply = False
    return model


def qwen3_vl_text(length):
    inputs = tokens(1, length), tokens(3, 1, length, seed=1)
    run = lambda model, text, places: model(text, position_ids=places)  # noqa: E731
    return Case(qwen3_vl().language_model.model, run, inputs, attention=2, mlps=1, experts=1)


def qwen3_vl_vision():
    """Two images. It reads the values of their sizes, so those cannot be an argument."""
    sizes = mx.array([[1, 4, 4], [1, 2, 6]])
    run = lambda model, pixels: model(pixels, sizes)[0]  # noqa: E731
    return Case(qwen3_vl().vision_tower, run, arrays((28, 24)), attention=2, mlps=1)


def qwen3_vl_generation():
    """A prompt with an image, and then two tokens through mlx-vlm's own cache."""

    def run(model, text, pixels):
        cache = imported("mlx_vlm.models.cache").make_prompt_cache(model.language_model)
        prompt = mx.concatenate([mx.array([[64, 65, 65, 65, 65]]), text[:, 2:]], 1)
        first = model(prompt, pixels, cache=cache, image_grid_thw=mx.array([[1, 4, 4]]))
        steps = [model.language_model(text[:, i : i + 1], cache=cache) for i in range(2)]
        return [each.logits for each in (first, *steps)]

    inputs = tokens(1, 37), *arrays((16, 24))
    return Case(qwen3_vl(), run, inputs, attention=1 + 3 * 2, mlps=1 + 3, experts=3)


def flux():
    """A block of each kind. Their code fixes the stream's width, so the other sizes shrink."""
    joint = imported(f"{FLUX}.joint_transformer_block").JointTransformerBlock(0)
    single = imported(f"{FLUX}.single_transformer_block").SingleTransformerBlock(0)
    joint.attn.num_heads = single.attn.num_heads = 1
    model = nn.Sequential(joint, single)
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            rows, columns = (HIDDEN if size == 4 * 3072 else size for size in layer.weight.shape)
            if "norm" in path:
                columns = WIDTH
            elif "attn" in path:
                rows, columns = (rows, 128) if "out" in path else (128, columns)
            elif path.endswith("proj_out"):
                columns = 128 + HIDDEN
            layer.weight, layer.bias = mx.zeros((rows, columns)), mx.zeros(rows)

    def run(model, image, text, time, rotations):
        joint, single = model.layers
        return single(mx.concatenate(joint(image, text, time, rotations), 1), time, rotations)

    rotations = imported(f"{FLUX}.embed_nd").EmbedND()(tokens(1, 22, 3))
    inputs = *arrays((1, 12, 3072), (1, 10, 3072), (1, WIDTH)), rotations
    return Case(model, run, inputs, attention=2, mlps=3)


CASES = {
    "nn.TransformerEncoder": transformer_encoder,
    "Whisper": whisper,
    "BERT": bert,
    "Qwen3-VL-MoE, a token": lambda: qwen3_vl_text(1),
    "Qwen3-VL-MoE, a prompt": lambda: qwen3_vl_text(40),
    "Qwen3-VL-MoE, vision": qwen3_vl_vision,
    "FLUX": flux,
}
WITH_STATE = {"Qwen3-VL-MoE, generation": qwen3_vl_generation}


def kind_of(plan):
    if (name := name_of(plan)) == "attention":
        return name
    if name in ("gated_linear", "linear+") and plan.problem.n == HIDDEN:
        return "experts" if plan.problem.wiring else "mlps"
    return None


@pytest.mark.parametrize(
    ("name", "way"), [*product(CASES, ["compile", "patch"]), *product(WITH_STATE, ["patch"])]
)
def test_it_reaches_the_kit(name, way):
    case = (CASES | WITH_STATE)[name]()
    model = randomized(case.model)
    mx.eval(expected := case.run(model, *case.inputs))
    run = sk.compile(case.run) if way == "compile" else case.run
    if way == "patch":
        sk.patch(model)
    with Target("m3-max").kit(checked=False) as plans:
        assert_close(run(model, *case.inputs), expected)
    found = Counter(map(kind_of, plans))
    assert (found["attention"], found["mlps"], found["experts"]) == case[3:]
