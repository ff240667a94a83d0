"""Two published models give their own results in the simulator, with their real weights."""

import json
import re
from pathlib import Path

import mlx.core as mx
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import mlx_steelkit as sk
from bench.support.packages import BERT, WHISPER, imported
from tests.support.fusing import name_of
from tests.support.harness import Target
from tests.support.language_models import distance

TOLERANCE = 1e-4  # of the norm, in float32
# From the hub's names to mlx-whisper's.
RENAMED = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    r"self_attn_layer_norm": "attn_ln",
    r"encoder_attn_layer_norm": "cross_attn_ln",
    r"final_layer_norm": "mlp_ln",
    r"encoder\.layer_norm": "encoder.ln_post",
    r"decoder\.layer_norm": "decoder.ln",
    r"self_attn": "attn",
    r"encoder_attn": "cross_attn",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"out_proj": "out",
    r"fc(\d)": r"mlp\1",
    r"embed_tokens": "token_embedding",
    r"embed_positions\.weight": "positional_embedding",
}


def downloaded(name):
    config, weights = (hf_hub_download(name, each) for each in ("config.json", "model.safetensors"))
    return json.loads(Path(config).read_text()), mx.load(weights)


def both_results(way, run, model, *inputs):
    """With the kit's kernels and without, and the number of attentions that were launched."""
    mx.eval(model.eval().state, expected := run(model, *inputs))
    if way == "patch":
        sk.patch(model)
    with Target("m3-max").kit(checked=False) as plans:
        mx.eval(found := (sk.compile(run) if way == "compile" else run)(model, *inputs))
    print(f"distance {distance(found, expected):.1e}, in {len(plans)} calls")
    return found, expected, list(map(name_of, plans)).count("attention")


@pytest.mark.parametrize("way", ["compile", "patch"])
def test_whisper(way):
    module, (_, stored) = imported(WHISPER), downloaded("openai/whisper-tiny")
    sizes = module.ModelDimensions(80, 1500, 384, 6, 4, 51865, 448, 384, 6, 4)
    model = module.Whisper(sizes, mx.float32)
    weights = {"alignment_heads": model.alignment_heads}
    for name, x in stored.items():
        for old, new in RENAMED.items():
            name = re.sub(old, new, name)
        weights[name] = x.swapaxes(1, 2) if x.ndim == 3 else x
    del weights["encoder.positional_embedding"]  # it computes its own
    model.load_weights(list(weights.items()))

    beeps = mx.sin(0.3 * (time := mx.arange(30 * 16000))) * (time % 16000 < 4000)
    mel = imported("mlx_whisper.audio").log_mel_spectrogram(beeps)[None]
    words = imported("mlx_whisper.tokenizer").get_tokenizer(True)
    text = mx.array(
        [[*words.sot_sequence_including_notimestamps, *words.encode(" One, two, three,")]]
    )
    mx.eval(mel)

    found, expected, attentions = both_results(way, lambda m, *x: m(*x), model, mel, text)
    assert words.decode([expected[0, -1].argmax().item()]) == " four"  # so the weights are right
    assert distance(found, expected) < TOLERANCE
    assert mx.array_equal(found.argmax(-1), expected.argmax(-1))
    assert attentions == 4 + 2 * 4


@pytest.mark.parametrize("way", ["compile", "patch"])
def test_bert(way):
    module, name = imported(BERT), "google-bert/bert-base-uncased"
    config, stored = downloaded(name)
    model = module.Model(module.ModelArgs.from_dict(config))
    model.load_weights(
        [
            (path[5:].replace("gamma", "weight").replace("beta", "bias"), x)
            for path, x in stored.items()
            if path.startswith("bert.")
        ]
    )
    words = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    words.enable_padding()
    batch = words.encode_batch(["A kernel multiplies two matrices, one tile at a time.", "Hello."])
    text, mask = mx.array([x.ids for x in batch]), mx.array([x.attention_mask for x in batch])

    def run(model, text, mask):
        return model(text, attention_mask=mask).last_hidden_state

    found, expected, attentions = both_results(way, run, model, text, mask)
    assert distance(found, expected) < TOLERANCE
    assert attentions == 12
