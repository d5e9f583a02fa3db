from forerun.loader.gguf.architectures.base import (
    Architecture,
    Fields,
    experts_config,
    plain_config,
    sizes_config,
    turned_share,
    yarn_weights,
)
from forerun.loader.gguf.metadata import Keys
from forerun.loader.gguf.tensors import GgufTensors

_SIGMOID = 2  # among the values of expert_gating_func


def _phi3(keys: Keys, tensors: GgufTensors) -> Fields:
    fields = plain_config(keys, tensors)
    return fields | {
        "partial_rotary_factor": turned_share(keys, fields["head_dim"]),
        "original_max_position_embeddings": keys.count("rope.scaling.original_context_length", 4096),
        "sliding_window": keys.get("attention.sliding_window", int, 0) or None,
    }


def _gpt2(keys: Keys, tensors: GgufTensors) -> Fields:
    return sizes_config(keys, tensors) | {
        "n_inner": keys.count("feed_forward_length"),
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon", float),
    }


def _gpt_oss(keys: Keys, tensors: GgufTensors) -> Fields:
    fields, experts = plain_config(keys, tensors), experts_config(keys)
    # The first files lack this key, and were made from the same model.
    fields["rope_parameters"]["truncate"] = keys.get("rope.scaling.yarn_truncate", bool, False)
    return (
        fields
        | experts
        | {
            "intermediate_size": experts["moe_intermediate_size"],
            "sliding_window": keys.count("attention.sliding_window"),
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


def _sigmoid_experts(keys: Keys) -> Fields:
    return experts_config(keys) | {"routed_scaling_factor": keys.get("expert_weights_scale", float, 1)}


def _lfm2_moe(keys: Keys, tensors: GgufTensors) -> Fields:
    keys.expect("expert_gating_func", _SIGMOID)
    dense = keys.get("leading_dense_block_count", int)
    fields = _lfm2(keys, tensors) | _sigmoid_experts(keys)
    return fields | {"num_dense_layers": dense, "use_expert_bias": f"blk.{dense}.exp_probs_b.bias" in tensors}


def _deepseek(keys: Keys, tensors: GgufTensors) -> Fields:
    """DeepSeek-V3 and GLM-4.7-Flash. The first GLM files do not say that their scores are sigmoids."""
    has_choice_bias = any(name.endswith("exp_probs_b.bias") for name in tensors)
    if keys.get("expert_gating_func", int, _SIGMOID * has_choice_bias) != _SIGMOID:
        raise keys.invalid("expert_gating_func", "Forerun implements only the sigmoid scores of DeepSeek-V3")
    rank, turned = keys.count("attention.kv_lora_rank"), keys.count("rope.dimension_count")
    keys.expect("attention.key_length", rank + turned)
    keys.expect("attention.value_length", rank)
    keys.assume("attention.key_length", turned)
    fields = plain_config(keys, tensors, modules=keys.get("nextn_predict_layers", int, 0)) | _sigmoid_experts(keys)
    weights = yarn_weights(round(10 * keys.get("rope.scaling.yarn_log_multiplier", float, 0), 6))
    return fields | {
        "rope_parameters": fields["rope_parameters"] | weights,
        "q_lora_rank": keys.get("attention.q_lora_rank", int, None),
        "kv_lora_rank": rank,
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": keys.count("attention.key_length_mla") - turned,
        "v_head_dim": keys.count("attention.value_length_mla"),
        "first_k_dense_replace": keys.get("leading_dense_block_count", int),
        "n_routed_experts": fields["num_experts"],
        "n_shared_experts": keys.get("expert_shared_count", int),
        "n_group": keys.get("expert_group_count", int, 0) or 1,
        "topk_group": keys.get("expert_group_used_count", int, 0) or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
    }


ARCHITECTURES = {
    "phi3": Architecture("phi3", _phi3),
    "gpt2": Architecture("gpt2", _gpt2),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "lfm2": Architecture("lfm2", _lfm2),
    "lfm2moe": Architecture("lfm2_moe", _lfm2_moe),
    "deepseek2": Architecture("deepseek_v3", _deepseek),
}
