"""Options for `tiny.model`: each native family, with the features that set it apart."""

import copy

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from support import tiny

MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
GEMMA = MIXED | {"query_pre_attn_scalar": 11, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
PHI3 = {"family": "phi3", "head_dim": tiny.UNSET, "hidden_size": 120}
GPT2 = {"family": "gpt2", **dict.fromkeys(["head_dim", "intermediate_size", "num_key_value_heads"], tiny.UNSET)}
NO_HEAD_DIM = {"head_dim": tiny.UNSET, "hidden_size": 108}
QWEN3_5 = {
    "family": "qwen3_5_text",
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "head_dim": 20,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 19,
    "linear_value_head_dim": 37,
}
GEMMA4 = {
    "family": "gemma4_text",
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 8,
    "global_head_dim": 40,
    "final_logit_softcapping": 30.0,
    "initializer_range": 0.1,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
}
ONE_PROJECTION = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SCALARS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.11, "residual_multiplier": 0.4, "logits_scaling": 1.7}
LFM3 = {"family": "lfm3", "num_hidden_layers": 7, "sliding_window": 8, "head_dim": 20}
LFM2 = {"layer_types": ["conv", "full_attention", "conv"], **NO_HEAD_DIM}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
LATENT = {
    "head_dim": tiny.UNSET,
    "num_key_value_heads": 6,
    "q_lora_rank": 29,
    "kv_lora_rank": 35,
    "qk_rope_head_dim": 10,
    "qk_nope_head_dim": 13,
    "v_head_dim": 17,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 37,
}
DEEPSEEK = {"family": "deepseek_v3", "first_k_dense_replace": 1, "n_group": 3, "topk_group": 2, **LATENT}
CASES = {
    "llama": {},
    "mistral": {"family": "mistral", "sliding_window": 8},
    "mistral, no window": {"family": "mistral", "sliding_window": None},
    "ministral": {"family": "ministral", **MIXED},
    "mixtral": {"family": "mixtral", "num_local_experts": 5, "sliding_window": 8},
    "qwen2": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen2, window unused": {"family": "qwen2", "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"family": "qwen3", "attention_bias": True, "use_sliding_window": True, **MIXED},
    "qwen3_moe": {"family": "qwen3_moe", "norm_topk_prob": True, **EXPERTS},
    "qwen3_moe, dense layers": {"family": "qwen3_moe", "mlp_only_layers": [1], **EXPERTS},
    "qwen3_moe, every other": {"family": "qwen3_moe", "decoder_sparse_step": 2, **EXPERTS},
    "gemma2": {"family": "gemma2", **GEMMA},
    "gemma3_text": {"family": "gemma3_text", "rope_parameters": GEMMA3_ROPE, **GEMMA},
    "phi3": {**PHI3, "sliding_window": 8},
    "phi3, partial rope": {**PHI3, "partial_rotary_factor": 0.7},
    "smollm3": {"family": "smollm3", "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8},
    "gpt2": GPT2,
    "gpt2, options": {**GPT2, "n_inner": 101, "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
    "granite": {"family": "granite", **SCALARS, **NO_HEAD_DIM},
    "granitemoe": {"family": "granitemoe", "num_local_experts": 5, **SCALARS, **NO_HEAD_DIM},
    "ministral3": {
        "family": "ministral3",
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | EXPERTS | {"family": "qwen3_5_moe_text", "shared_expert_intermediate_size": 41},
    "gemma4_text": GEMMA4 | {"hidden_size_per_layer_input": 11, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text, experts": GEMMA4
    | ONE_PROJECTION
    | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 37},
    "gemma4_unified_text": GEMMA4 | ONE_PROJECTION | {"family": "gemma4_unified_text", "num_kv_shared_layers": 1},
    "gpt_oss": {
        "family": "gpt_oss",
        "num_local_experts": 7,
        "sliding_window": 8,
        "initializer_range": 0.4,  # so that the clamps matter
        "rope_parameters": YARN | {"truncate": False},
    },
    "lfm2": {"family": "lfm2", "block_multiple_of": 7, "block_ffn_dim_multiplier": 1.3, **LFM2},
    "lfm2_moe": {"family": "lfm2_moe", "num_dense_layers": 1, **LFM2, **EXPERTS},
    "lfm3": LFM3,
    "lfm3, without gates or more norms": LFM3 | {"use_attention_gate": False, "use_sandwich_norm": False},
    "deepseek_v3": DEEPSEEK | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}, "n_shared_experts": 2},
    "deepseek_v3, direct queries": DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    "glm4_moe_lite": {"family": "glm4_moe_lite", **LATENT},
}
HYBRIDS = ["qwen3_5_text", "lfm2"]

TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "deepstack_visual_indexes": []}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 3]}}
# The text model's config, and the tower's.
BESIDE_A_TOWER = {
    "gemma3": (MIXED, TOWER | {"image_size": 28, "patch_size": 14}),
    "gemma4": (CASES["gemma4_text"] | {"pad_token_id": 0}, None),
    "gemma4_unified": (CASES["gemma4_unified_text"] | {"pad_token_id": 0}, None),
    "idefics3": ({}, TOWER | {"image_size": 28, "patch_size": 14}),
    "mistral3": (CASES["ministral3"], TOWER | {"head_dim": 8}),
    "qwen3_5": (CASES["qwen3_5_text"], QWEN_TOWER),
    "qwen3_5_moe": (CASES["qwen3_5_moe_text"], QWEN_TOWER),
    "qwen3_vl": (SECTIONS, QWEN_TOWER),
    "qwen3_vl_moe": (SECTIONS | EXPERTS, QWEN_TOWER),
}


def multimodal(family):
    text, tower = BESIDE_A_TOWER[family]
    text = tiny.SIZES | {"model_type" if name == "family" else name: value for name, value in text.items()}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=copy.deepcopy(text), vision_config=tower)
    return AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()
