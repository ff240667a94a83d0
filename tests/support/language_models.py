"""Small instances of mlx-lm's models, with random weights."""

import importlib

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import KVCache

from tests.support.harness import normal

needs_known_release = pytest.mark.skipif(
    not mlx_lm.__version__.startswith("0.32."), reason="needs mlx-lm 0.32"
)

WINDOW = 8
_SHARED = {
    **dict.fromkeys(("hidden_size", "n_embd", "head_dim", "moe_intermediate_size"), 64),
    **dict.fromkeys(("intermediate_size", "max_position_embeddings", "n_ctx", "n_positions"), 128),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_attention_heads"), 2),
    **dict.fromkeys(("num_experts", "num_local_experts"), 4),
    **dict.fromkeys(("rms_norm_eps", "layer_norm_epsilon"), 1e-5),
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "vocab_size": 64,
    "rope_theta": 1e4,
    "tie_word_embeddings": True,
}
MODELS = {
    "llama": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW},
    "qwen3": {"tie_word_embeddings": False},
    "qwen3_moe": {"decoder_sparse_step": 1, "mlp_only_layers": [0], "norm_topk_prob": True},
    "gemma2": {"attn_logit_softcapping": 2.0},
    "gemma3_text": {"sliding_window": WINDOW, "sliding_window_pattern": 2},
    "gpt_oss": {"sliding_window": WINDOW},
    "deepseek_v3": {
        **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim"), 64),
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), 64),
        **{"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1},
    },
    "gpt2": {"n_head": 1},
    "phi3": {"num_attention_heads": 1},
}

# These differ from one of the above mainly in their attention.
_LATENT = MODELS["deepseek_v3"]
OTHERS = {
    "gemma4_text": {
        **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 64},
        **{"sliding_window": WINDOW, "sliding_window_pattern": 2},
        **{"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 64},
    },
    "glm4_moe_lite": _LATENT,
    "kimi_linear": {
        **_LATENT,
        "linear_attn_config": {"kda_layers": [1], "num_heads": 2, "head_dim": 32},
        "model_max_length": 128,
    },
}

# Llama-3-8B's config, with fewer layers. It is for graphs that are never evaluated.
LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}


def build(name, **changes):
    """In float32. Its weights are bfloat16 values, and none is left at zero or one."""
    module = importlib.import_module(f"mlx_lm.models.{name}")
    config = _SHARED | {"model_type": name} | (MODELS | OTHERS)[name] | changes
    model = module.Model(module.ModelArgs.from_dict(config))
    weights = []
    for seed, (path, x) in enumerate(tree_flatten(model.parameters())):
        noise = normal(x.shape, mx.float32, seed)
        x = noise * x.shape[-1] ** -0.5 if x.ndim > 1 else x * ("norm" in path) + 0.3 * noise
        weights.append((path, x.astype(mx.bfloat16).astype(mx.float32)))
    model.update(tree_unflatten(weights))
    return model.eval()


def tokens(*shape, seed=0):
    return (1000 * normal(shape, mx.float32, seed)).astype(mx.int32) % 64


def in_steps(model, text, lengths, cache):
    """The logits of `text`, fed through the cache so many tokens at a time."""
    logits, first = [], 0
    for length in lengths:
        logits.append(model(text[:, first : first + length], cache=cache))
        first += length
    return mx.concatenate(logits, 1)


def distance(found, expected):
    """As a share of the norm."""
    found, expected = found.astype(mx.float32), expected.astype(mx.float32)
    return float(mx.linalg.norm(found - expected) / mx.linalg.norm(expected))


def described(x):
    if isinstance(x, tuple | list):
        return [described(each) for each in x]
    if isinstance(x, dict):
        return {name: described(each) for name, each in x.items()}
    return (x.shape, x.dtype) if isinstance(x, mx.array) else x


class Hooked(nn.Module):
    """Notes each call of a child, with its arguments' shapes."""

    def __init__(self, child, note):
        super().__init__()
        self.child, self.note = child, note

    def __call__(self, *args, **kwargs):
        self.note(described((args, kwargs)))
        return self.child(*args, **kwargs)


def log_children(module, log):
    for name, child in list(module.items()):
        if isinstance(child, nn.Module):
            module[name] = Hooked(child, lambda call, name=name: log.append((name, call)))


class Logged:
    """A cache that notes each use of its offset, and each update."""

    def __init__(self, log):
        self.log, self.inner = log, KVCache()

    @property
    def offset(self):
        self.log.append(("offset", self.inner.offset))
        return self.inner.offset

    def update_and_fetch(self, *arrays):
        self.log.append(("update", described(arrays)))
        return self.inner.update_and_fetch(*arrays)

    def make_mask(self, *args, **kwargs):
        return self.inner.make_mask(*args, **kwargs)
