import numpy as np

from forerun.loader.gguf.architectures.base import (
    Architecture,
    Fields,
    experts_config,
    plain_config,
    turned_share,
)
from forerun.loader.gguf.metadata import Keys
from forerun.loader.gguf.tensors import GgufTensors


def _qwen3_moe(keys: Keys, tensors: GgufTensors) -> Fields:
    fields = plain_config(keys, tensors) | experts_config(keys, tensors)
    layers = range(fields["num_hidden_layers"])
    return fields | {
        "norm_topk_prob": keys.get("expert_weights_norm", bool, keys.get("norm_top_k_prob", bool, True)),
        "mlp_only_layers": [layer for layer in layers if f"blk.{layer}.ffn_gate_inp.weight" not in tensors],
    }


def _with_sections(keys: Keys, fields: Fields) -> Fields:
    """Of M-RoPE. Ollama has names of its own for them."""
    for key in ("rope.dimension_sections", "rope.mrope_section", "mrope_sections"):
        if len(sections := keys.get(key, (np.ndarray, list), [])) >= 3:
            fields["rope_parameters"]["mrope_section"] = list(map(int, sections[:3]))
    return fields


def _qwen3_vl(keys: Keys, tensors: GgufTensors) -> Fields:
    return _with_sections(keys, plain_config(keys, tensors))


def _qwen3_vl_moe(keys: Keys, tensors: GgufTensors) -> Fields:
    """It always normalises its scores. Ollama writes that it does not, for a config that is silent."""
    keys.assume("norm_top_k_prob", True)
    return _with_sections(keys, _qwen3_moe(keys, tensors))


def _qwen3_5(keys: Keys, tensors: GgufTensors) -> Fields:
    fields = plain_config(keys, tensors, modules=keys.get("nextn_predict_layers", int, 0))
    layers, heads = fields["num_hidden_layers"], keys.count("ssm.time_step_rank")
    if "attention.recurrent_layers" in keys:
        recurs = keys.each("attention.recurrent_layers", keys.count("block_count"))[:layers]
        fields["layer_types"] = ["linear_attention" if one else "full_attention" for one in recurs]
    return _with_sections(keys, fields) | {
        "partial_rotary_factor": turned_share(keys, fields["head_dim"]),
        "full_attention_interval": keys.count("full_attention_interval", 4),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // heads,
        "linear_num_value_heads": heads,
        # The converter has reordered them, and inputs in blocks cannot be put back.
        "linear_tiled_heads": keys.get("ssm.v_head_reordered", bool, True),
    }


def _qwen3_5_moe(keys: Keys, tensors: GgufTensors) -> Fields:
    keys.assume("feed_forward_length", 1)  # no layer is dense
    fields = _qwen3_5(keys, tensors) | experts_config(keys, tensors)
    del fields["intermediate_size"]
    shared = keys.count("expert_shared_feed_forward_length", *filter(None, [tensors.outputs("ffn_gate_shexp")]))
    keys.expect("expert_shared_count", 1)
    return fields | {"shared_expert_intermediate_size": shared}


ARCHITECTURES = {
    "qwen2": Architecture("qwen2", plain_config),
    "qwen3": Architecture("qwen3", plain_config),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen3vl": Architecture("qwen3_vl_text", _qwen3_vl),
    "qwen3vlmoe": Architecture("qwen3_vl_moe_text", _qwen3_vl_moe),
    "qwen35": Architecture("qwen3_5_text", _qwen3_5),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen3_5_moe),
}
