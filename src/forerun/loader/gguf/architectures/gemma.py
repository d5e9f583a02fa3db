from forerun.loader.gguf.architectures.base import (
    Architecture,
    Fields,
    experts_config,
    layer_types,
    plain_config,
    proportional_rope,
    sizes_config,
)
from forerun.loader.gguf.metadata import Keys
from forerun.loader.gguf.tensors import GgufTensors


def _gemma(keys: Keys, fields: Fields, window: int, period: int, layers_of_27b: int) -> Fields:
    layers, window = fields["num_hidden_layers"], keys.get("attention.sliding_window", int, window)
    of_27b = fields["hidden_size"] // fields["num_attention_heads"]
    return fields | {
        "sliding_window": window or None,
        "layer_types": layer_types(keys, layers, period) if window else ["full_attention"] * layers,
        "query_pre_attn_scalar": of_27b if layers == layers_of_27b else fields["head_dim"],
    }


def _gemma2(keys: Keys, tensors: GgufTensors) -> Fields:
    return _gemma(keys, plain_config(keys, tensors), window=4096, period=2, layers_of_27b=46) | {
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0),
    }


def _gemma3(keys: Keys, tensors: GgufTensors) -> Fields:
    fields = plain_config(keys, tensors, 1e6, eps=1e-6)
    keys.ignore("attn_logit_softcapping")  # neither transformers nor llama.cpp applies it
    sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    return _gemma(keys, fields, window=0, period=6, layers_of_27b=62) | {
        "rope_parameters": {"full_attention": fields["rope_parameters"], "sliding_attention": sliding},
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0) or None,
    }


def _gemma4(keys: Keys, tensors: GgufTensors) -> Fields:
    """Its plain keys are for the full layers."""
    layers = sizes_config(keys, tensors)["num_hidden_layers"]
    slides, kv_heads, inner = (
        keys.each(key, layers)
        for key in ("attention.sliding_window_pattern", "attention.head_count_kv", "feed_forward_length")
    )
    keys.assume("attention.head_count_kv", kv_heads[0])
    keys.assume("feed_forward_length", inner[0])
    fields, local_dim = plain_config(keys, tensors, 1e6, eps=1e-6), keys.count("attention.key_length_swa")
    keys.expect("attention.value_length_swa", local_dim)
    keys.expect("rope.dimension_count_swa", local_dim)
    dim = fields["head_dim"]
    if local_dim > dim:
        raise keys.invalid("attention.key_length_swa", "the full layers' heads are narrower than that")
    if keys.get("expert_count", int, 0):
        fields |= (experts := experts_config(keys, tensors)) | {
            "enable_moe_block": True,
            "top_k_experts": experts["num_experts_per_tok"],
        }
    shared = keys.get("attention.shared_kv_layers", int, 0)
    first_full = next((layer for layer in range(layers) if not slides[layer]), 0)
    return fields | {
        "head_dim": local_dim,
        "per_layer_config": {
            layer: {"head_dim": local_dim if slides[layer] else dim, "num_key_value_heads": kv_heads[layer]}
            for layer in range(layers)
        },
        "layer_types": ["sliding_attention" if one else "full_attention" for one in slides],
        "sliding_window": keys.count("attention.sliding_window"),
        "rope_parameters": proportional_rope(keys, fields, "Gemma 4"),
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": inner[-1] > inner[0],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in tensors,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": fields["vocab_size"],
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0) or None,
    }


def _gemma4_assistant(keys: Keys, tensors: GgufTensors) -> Fields:
    keys.expect("nextn_predict_layers", layers := keys.count("block_count"))
    width = keys.count("embedding_length_out")
    return _gemma4(keys, tensors) | {"backbone_hidden_size": width, "num_kv_shared_layers": layers}


ARCHITECTURES = {
    "gemma2": Architecture("gemma2", _gemma2),
    "gemma3": Architecture("gemma3_text", _gemma3),
    "gemma4": Architecture("gemma4_text", _gemma4),
    "gemma4-assistant": Architecture("gemma4_text", _gemma4_assistant),
}
