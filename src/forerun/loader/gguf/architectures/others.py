from forerun.loader.gguf.architectures.base import (
    Architecture,
    Fields,
    experts_config,
    layer_types,
    plain_config,
    proportional_rope,
    sizes_config,
    turned_share,
)
from forerun.loader.gguf.metadata import Keys
from forerun.loader.gguf.tensors import GgufTensors

_SIGMOID, _SOFTMAX_OF_CHOSEN = 2, 3  # among the values of expert_gating_func
# By the counts of layers and experts. Ollama's files and llama.cpp's older ones lack DeepSeek-V3's groups.
_PUBLISHED_GROUPS = {(61, 256): (8, 4)}


def _phi3(keys: Keys, tensors: GgufTensors) -> Fields:
    fields, length = plain_config(keys, tensors), keys.count("context_length")
    return fields | {
        "partial_rotary_factor": turned_share(keys, fields["head_dim"]),
        "original_max_position_embeddings": keys.count("rope.scaling.original_context_length", length),
        "sliding_window": keys.get("attention.sliding_window", int, 0) or None,
    }


def _gpt2(keys: Keys, tensors: GgufTensors) -> Fields:
    fields = sizes_config(keys, tensors)
    keys.expect("attention.head_count_kv", fields["num_attention_heads"])
    keys.ignore("rope.")
    return fields | {
        "n_inner": keys.count("feed_forward_length"),
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon", float),
    }


def _gpt_oss(keys: Keys, tensors: GgufTensors) -> Fields:
    fields, experts = plain_config(keys, tensors), experts_config(keys, tensors)
    keys.expect("expert_gating_func", _SOFTMAX_OF_CHOSEN)
    # The first files lack this key, and were made from the same model.
    fields["rope_parameters"]["truncate"] = keys.get("rope.scaling.yarn_truncate", bool, False)
    return (
        fields
        | experts
        | {
            "intermediate_size": experts["moe_intermediate_size"],
            "sliding_window": keys.count("attention.sliding_window"),
            "layer_types": layer_types(keys, fields["num_hidden_layers"], period=2),
        }
    )


def _lfm2(keys: Keys, tensors: GgufTensors) -> Fields:
    kv_heads = keys.each("attention.head_count_kv", sizes_config(keys, tensors)["num_hidden_layers"])
    keys.assume("attention.head_count_kv", max(*kv_heads, 1))
    fields = plain_config(keys, tensors)
    return fields | {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "norm_eps": fields["rms_norm_eps"],
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm3(keys: Keys, tensors: GgufTensors) -> Fields:
    fields = _lfm2(keys, tensors)
    slides = keys.each("attention.sliding_window_pattern", fields["num_hidden_layers"])
    kinds = zip(fields["layer_types"], slides, strict=True)
    return fields | {
        "layer_types": ["sliding_attention" if one and kind != "conv" else kind for kind, one in kinds],
        "sliding_window": keys.count("attention.sliding_window"),
        "rope_parameters": proportional_rope(keys, fields, "LFM3"),
        "use_sandwich_norm": "blk.0.post_attention_norm.weight" in tensors,
        "use_attention_gate": any(name.endswith("attn_gate.weight") for name in tensors),
    }


def _sigmoid_experts(keys: Keys, tensors: GgufTensors) -> Fields:
    scale = keys.get("expert_weights_scale", float, 0) or 1
    return experts_config(keys, tensors, _SIGMOID) | {"routed_scaling_factor": scale}


def _lfm2_moe(keys: Keys, tensors: GgufTensors) -> Fields:
    dense = keys.get("leading_dense_block_count", int, 0)
    fields = _lfm2(keys, tensors) | _sigmoid_experts(keys, tensors)
    return fields | {"num_dense_layers": dense, "use_expert_bias": f"blk.{dense}.exp_probs_b.bias" in tensors}


def _deepseek(keys: Keys, tensors: GgufTensors) -> Fields:
    """DeepSeek-V3 and GLM-4.7-Flash. The first GLM files do not say that their scores are sigmoids."""
    has_choice_bias = any(name.endswith("exp_probs_b.bias") for name in tensors)
    if (keys.get("expert_gating_func", int, 0) or _SIGMOID * has_choice_bias) != _SIGMOID:
        raise keys.invalid("expert_gating_func", "Forerun implements only the sigmoid scores of DeepSeek-V3")
    rank, turned = keys.count("attention.kv_lora_rank"), keys.count("rope.dimension_count")
    of_head = "_mla" if "attention.key_length_mla" in keys else ""  # the plain keys are then the latent's sizes
    key_dim, value_dim = (keys.count(f"attention.{part}_length{of_head}") for part in ("key", "value"))
    keys.expect("attention.value_length", rank)
    keys.assume("attention.key_length", turned)
    fields = plain_config(keys, tensors, modules=keys.get("nextn_predict_layers", int, 0))
    fields |= _sigmoid_experts(keys, tensors)
    # The converter keeps only the second weight. Every published model has them equal.
    weight = round(10 * keys.get("rope.scaling.yarn_log_multiplier", float, 0), 6)
    groups, chosen_groups = _PUBLISHED_GROUPS.get((fields["num_hidden_layers"], fields["num_experts"]), (1, 1))
    return fields | {
        "rope_parameters": fields["rope_parameters"] | {"mscale": weight, "mscale_all_dim": weight},
        "q_lora_rank": keys.get("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": rank,
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": key_dim - turned,
        "v_head_dim": value_dim,
        "first_k_dense_replace": keys.get("leading_dense_block_count", int, 0),
        "n_routed_experts": fields["num_experts"],
        "n_shared_experts": keys.get("expert_shared_count", int),
        "n_group": keys.get("expert_group_count", int, groups) or 1,
        "topk_group": keys.get("expert_group_used_count", int, chosen_groups) or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
    }


ARCHITECTURES = {
    "phi3": Architecture("phi3", _phi3),
    "gpt2": Architecture("gpt2", _gpt2),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "lfm2": Architecture("lfm2", _lfm2),
    "lfm2moe": Architecture("lfm2_moe", _lfm2_moe),
    "lfm3": Architecture("lfm3", _lfm3),
    "deepseek2": Architecture("deepseek_v3", _deepseek),
}
