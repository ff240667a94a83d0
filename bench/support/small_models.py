"""A small instance of each of mlx-lm's architectures, with random weights."""

import importlib
import pkgutil
import re
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.models
from mlx.utils import tree_flatten, tree_unflatten

VOCABULARY, LAYERS, WINDOW = 96, 4, 8
LEFT_OUT = {
    "bitnet": "its layers are a custom Metal kernel",
    "muse_spark": "its layers call custom Metal kernels",
    "olmo": "it needs another package",
    "prism_hadamard_qwen35": "it takes only a checkpoint's own packed layers",
}

# Each value, with the names that configs have for it. A model ignores those that it does not know.
_VALUES: list[tuple[Any, str]] = [
    (VOCABULARY, "vocab_size num_vocab vocab_size_per_layer_input"),
    (LAYERS, "num_hidden_layers num_layers n_layers n_layer num_transformer_layers"),
    (128, "hidden_size d_model n_embd model_dim block_dim dim_model_base"),
    (
        192,
        """intermediate_size intermediate_size_mlp dense_intermediate_size ff_intermediate_size
        ffn_hidden_size n_inner""",
    ),
    (
        64,
        """moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size moe_hidden_size share_expert_dim
        kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input""",
    ),
    (
        4,
        """num_attention_heads num_heads n_heads n_head swa_num_attention_heads mamba_num_heads
        mamba_n_heads linear_num_value_heads""",
    ),
    (
        2,
        """num_key_value_heads num_kv_heads n_kv_heads swa_num_key_value_heads num_attention_groups
        linear_num_key_heads index_n_heads n_shared_head o_groups""",
    ),
    (
        32,
        """head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim swa_head_dim swa_v_head_dim
        global_head_dim hidden_size_per_head kv_channels index_head_dim linear_key_head_dim
        linear_value_head_dim mamba_head_dim mamba_d_head query_pre_attn_scalar""",
    ),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k"),
    (
        1,
        """n_shared_experts num_shared_experts num_shared_expert n_group n_groups topk_group
        first_k_dense_replace num_dense_layers decoder_sparse_step moe_layer_freq
        group_norm_size""",
    ),
    (
        WINDOW,
        """sliding_window sliding_window_size window_size attention_window_size loop_window_size
        attention_chunk_size index_topk""",
    ),
    (
        2,
        "sliding_window_pattern full_attention_interval layer_group_size interleave_moe_layer_step",
    ),
    (256, "max_position_embeddings model_max_length n_ctx n_positions block_size"),
    (
        4,
        """conv_kernel conv1d_width conv_L_cache mamba_d_conv linear_conv_kernel_dim
        short_conv_kernel_size""",
    ),
    (
        16,
        """state_size ssm_state_size mamba_d_state time_step_rank rotary_dim laurel_rank
        a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim""",
    ),
    (1e4, "rope_theta swa_rope_theta rotary_emb_base rope_local_base_freq"),
    (
        1e-5,
        "rms_norm_eps norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon post_norm_eps",
    ),
    (
        1.5,
        """routed_scaling_factor logits_scaling embedding_multiplier output_multiplier scale_depth
        scale_emb""",
    ),
    (0.5, "attention_multiplier residual_multiplier rotary_pct"),
    (20.0, "final_logit_softcapping logits_soft_cap gegelu_limit"),
    (True, "norm_topk_prob use_qk_norm qk_norm use_conv_bias use_expert_bias use_qkv_bias"),
    (False, "tie_word_embeddings attention_bias mlp_bias use_bias conv_bias mamba_proj_bias"),
    ([], "mlp_only_layers"),
]
_SHARED = {name: value for value, names in _VALUES for name in names.split()}


def _layers(*kinds: Any) -> list[Any]:
    return list(kinds) * (LAYERS // len(kinds))


_SLIDING = {"layer_types": _layers("sliding_attention", "full_attention")}
_HALF_ROTARY = {"partial_rotary_factor": 0.5}
_UNSCALED = {"rope_scaling": None}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
_ROPE = {"rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}}
_ROPES = {"rope_parameters": dict.fromkeys(_SLIDING["layer_types"], _ROPE["rope_parameters"])}
_TEMPERED = {"rope_parameters": _ROPE["rope_parameters"] | _YARN | {"llama_4_scaling_beta": 0.1}}
_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_DELTA = {"kda_layers": [1, 3], "num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4}
_KIMI = {"linear_attn_config": _DELTA}
_LFM = {
    "layer_types": _layers("conv", "full_attention"),
    **{"block_multiple_of": 64, "block_ffn_dim_multiplier": 1, "block_auto_adjust_ff_dim": False},
}
_LONGCAT = {
    **{"attention_method": "MLA", "zero_expert_type": "identity", "zero_expert_num": 1},
    **{"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "ngram_vocab_size_ratio": 2},
}
_GEMMA4 = _SLIDING | {"num_kv_shared_layers": 2}
_OWN: dict[str, dict[str, Any]] = {
    "afm7": {"hidden_dim": 128, "num_kv_reuse_layers": 2},
    "afmoe": _SLIDING,
    "apertus": {"post_norm": False},
    "baichuan_m1": {"sliding_window_layers": [0, 2], "conv_window": 2},
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 1e4},
    },
    "deepseek_v2": {"rope_scaling": _YARN | {"type": "yarn", "mscale_all_dim": 1.0}},
    "exaone4": _UNSCALED | {"sliding_window_pattern": "LG"},
    "exaone_moe": _SLIDING | {"is_moe_layer": _layers(False, True)},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gear": {"layer_types": ["conv_mixer", "sliding_attention", "conv_mixer", "full_attention"]},
    "gemma3n": {
        **_GEMMA4,
        **{"activation_sparsity_pattern": _layers(0.5, 0.0), "altup_coef_clip": 120.0},
        **{"altup_num_inputs": 2, "altup_correct_scale": True, "altup_active_idx": 0},
    },
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4 | {"enable_moe_block": True, "top_k_experts": 2},
    "glm4": _HALF_ROTARY,
    "glm4_moe": _HALF_ROTARY | _UNSCALED,
    "glm_moe_dsa": _ROUTER | _ROPE,
    "granitemoehybrid": {
        **{"layer_types": _layers("mamba", "attention"), "mamba_n_groups": 1},
        "mamba_conv_bias": True,
    },
    "hunyuan": {
        **{"use_mixed_mlp_moe": True, "use_cla": True, "cla_share_factor": 2},
        "rope_scaling": {"alpha": 2.0, "factor": 1.0, "type": "dynamic"},
    },
    "jamba": {
        **{"attn_layer_offset": 1, "attn_layer_period": 2, "mamba_expand": 2},
        **{"expert_layer_offset": 1, "expert_layer_period": 2},
    },
    "kimi_k3": _KIMI,
    "kimi_linear": _KIMI,
    "lfm2": _LFM,
    "lfm2-vl": _LFM,
    "lfm2_moe": _LFM,
    "llama4": _UNSCALED | {"num_experts_per_tok": 1},
    "llama4_text": {"no_rope_layers": _layers(1, 0)},
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT | {"emb_neighbor_num": 3},
    "mamba2": {"time_step_limit": (0.0, 100.0)},
    "mellum": _SLIDING | _ROPES,
    "mimo_v2_flash": {
        **_ROUTER,
        **_HALF_ROTARY,
        **{"hybrid_layer_pattern": _layers(0, 1), "moe_layer_freq": _layers(0, 1)},
        **{"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False},
    },
    "minicpm3": {"rope_scaling": {"original_max_position_embeddings": 64}},
    "minimax_m3_vl": {"moe_layer_freq": _layers(0, 1)},
    "ministral3": _TEMPERED | _SLIDING,
    "mistral4": _TEMPERED,
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {
        "block_configs": _layers({"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.0}})
    },
    "nemotron_h": {"hybrid_override_pattern": "M*-E"},
    "olmo_hybrid": {"linear_allow_neg_eigval": True},
    "openelm": {
        **{"ffn_dim_divisor": 64, "ffn_multipliers": _layers(1.0, 2.0)},
        **{"num_query_heads": _layers(2, 4), "num_kv_heads": _layers(1, 2)},
    },
    "phi3small": {"dense_attention_every_n_layers": 2, "vocab_size": 100352},  # it names tokens
    "qwen3_next": _HALF_ROTARY,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "solar_open": _HALF_ROTARY,
    "spark2_5": _SLIDING | _ROPES,
    "stablelm": _HALF_ROTARY,
}


def architectures() -> list[str]:
    """The modules that define a model. They are not imported, since one may exit."""
    modules: Any = pkgutil.iter_modules(mlx_lm.models.__path__)
    sources = {x.name: x.module_finder.find_spec(x.name).loader.get_source(x.name) for x in modules}
    return sorted(name for name, source in sources.items() if re.search(r"\bModelArgs\b", source))


def build(name: str) -> Any:
    module = importlib.import_module(f"mlx_lm.models.{name}")
    config = _SHARED | {"model_type": name} | _OWN.get(name, {})
    config = {"text_config": dict(config)} | config
    mx.random.seed(0)
    return randomized(module.Model(module.ModelArgs.from_dict(config)))


def randomized(model: nn.Module) -> nn.Module:
    """In float32. Its weights are bfloat16 values, and none is left at zero or one."""
    weights = []
    for seed, (path, x) in enumerate(dict(tree_flatten(model.parameters())).items()):
        if mx.issubdtype(x.dtype, mx.floating):
            noise = mx.random.normal(x.shape, key=mx.random.key(seed))
            x = noise * x.shape[-1] ** -0.5 if x.ndim > 1 else x * ("norm" in path) + 0.3 * noise
            weights.append((path, x.astype(mx.bfloat16).astype(mx.float32)))
    model.update(tree_unflatten(weights))
    mx.eval(model.state)
    return model.eval()
