"""The keys that most architectures share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from forerun.errors import ModelError
from forerun.loader.gguf.metadata import Keys
from forerun.loader.gguf.tensors import GgufTensors

Fields = dict[str, Any]

_MOST_LAYERS = 1024  # in a file that may have only the last of them
# The embedding's rows give the first, and other keys the second. No loader reads the others for these architectures.
_UNUSED = ("vocab_size", "attention.head_dim", "tensor_data_layout", "use_parallel_residual", "classifier.")
# They bear only on pictures and sound. A token of text has the same position in each section of RoPE.
_NOT_FOR_TEXT = (
    *("vision", "audio", "mm.", "image_token", "video_token", "spatial_merge_size", "n_deepstack_layers"),
    *("deepstack_mapping", "mrope_", "rope.mrope_", "rope.dimension_sections", "rope.section_order"),
)
_OF_STATES = ("ssm.", "shortconv.")  # an architecture without such layers would be refused for their tensors
_OF_EXPERTS = ("expert_", "leading_dense_block_count", "norm_top_k_prob")
_IDLE = {
    **dict.fromkeys(("attention.causal", "attention.rope_pattern"), True),
    **dict.fromkeys(("pooling_type", "nextn_predict_layers", "attention.sliding_window", "rope.scaling.alpha"), 0),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.temperature_scale"), 0),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "attention.scale", "logit_scale"), 0),
    **dict.fromkeys(("expert_shared_count", "expert_shared_feed_forward_length", "leading_dense_block_count"), 0),
}
_SOFTMAX = 1  # among the values of expert_gating_func


class Architecture(NamedTuple):
    model_type: str
    config: Callable[[Keys, GgufTensors], Fields]
    interleaves_rope: bool = False  # the converter has reordered the rows of the queries and the keys


def sizes_config(keys: Keys, tensors: GgufTensors, modules: int = 0) -> Fields:
    """The last blocks may be modules for multi-token prediction."""
    keys.ignore(*_UNUSED, *_NOT_FOR_TEXT, *_OF_STATES)
    keys.expect("embedding_length_out", 0, keys.count("embedding_length"))
    if not keys.get("expert_count", int, 0):
        keys.ignore(*_OF_EXPERTS)
    elif not any("ffn_gate_inp" in name for name in tensors):
        raise keys.invalid("expert_count", "the file has no experts")
    for key, idle in _IDLE.items():
        keys.expect(key, idle)
    if (window := keys.peek("attention.sliding_window")) >= keys.count("context_length"):
        keys.expect("attention.sliding_window", window)  # it hides nothing, as in Qwen2.5's configs
    if not 0 <= modules < min(layers := keys.count("block_count"), len(tensors)):
        raise keys.invalid("nextn_predict_layers", "the file has fewer blocks than that")
    if layers > (_MOST_LAYERS if modules else len(tensors)):
        raise keys.invalid("block_count", "the file has fewer tensors than that")
    return {
        "vocab_size": tensors.info("token_embd.weight").shape[0],
        "num_hidden_layers": layers - modules,
        "num_nextn_predict_layers": modules,
        "hidden_size": keys.count("embedding_length"),
        "num_attention_heads": keys.count("attention.head_count"),
        "max_position_embeddings": keys.count("context_length"),
        "tie_word_embeddings": "output.weight" not in tensors,
    }


def plain_config(
    keys: Keys, tensors: GgufTensors, theta: float = 10_000.0, eps: float | None = None, modules: int = 0
) -> Fields:
    fields = sizes_config(keys, tensors, modules)
    head_dim = keys.count("attention.key_length", max(fields["hidden_size"] // fields["num_attention_heads"], 1))
    if head_dim > max(max(tensors.info(name).shape, default=0) for name in tensors):
        raise keys.invalid("attention.key_length", f"no head of {head_dim} fits in its tensors")
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys.expect(key, head_dim)
        keys.expect(f"{key}_swa", head_dim)
    keys.expect("attention.scale", float(str(np.float32(head_dim**-0.5))))
    keys.ignore("attention.layer_norm_epsilon")  # a converter copies it from a config, and RMSNorm has its own
    if not keys.peek("attention.sliding_window"):
        keys.ignore("attention.sliding_window_pattern", "rope.freq_base_swa")
    stored = tensors.outputs("ffn_gate") or expert_width(tensors)
    return fields | {
        "intermediate_size": keys.count("feed_forward_length", *filter(None, [stored])),
        "num_key_value_heads": keys.count("attention.head_count_kv", fields["num_attention_heads"]),
        "head_dim": head_dim,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float, *([] if eps is None else [eps])),
        "rope_parameters": _rope(keys, tensors, theta),
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }


def _rope(keys: Keys, tensors: GgufTensors, theta: float) -> Fields:
    rope: Fields = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", float, theta)}
    if not rope["rope_theta"] > 0:
        raise keys.invalid("rope.freq_base", "it must be positive; put rope_theta in config.json, and convert again")
    keys.expect("rope.freq_base_swa", rope["rope_theta"])
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0)) or 1
    trained = {"original_max_position_embeddings": keys.get("rope.scaling.original_context_length", int, None)}
    trained = trained if all(trained.values()) else {}
    # YaRN's keys do nothing without it. With it, llama.cpp and transformers both ignore some, such as attn_factor.
    keys.ignore("rope.scaling.finetuned", "rope.scaling.yarn_" if kind != "yarn" else "rope.scaling.yarn_attn_factor")
    keys.ignore("rope.scaling.yarn_ext_factor")
    keys.expect("rope.scaling.attn_factor", 1)
    if "rope_freqs.weight" in tensors:  # Llama 3's scaling
        rope["divisors"] = tensors.numbers("rope_freqs.weight")
    if "rope_factors_long.weight" in tensors:
        rope |= {f"{name}_factor": tensors.numbers(f"rope_factors_{name}.weight") for name in ("long", "short")}
        scale = keys.get("rope.scaling.attn_factor", float, 1.0)
        return rope | trained | {"rope_type": "longrope", "attention_factor": scale}
    if kind == "yarn":
        keys.expect("rope.scaling.yarn_log_multiplier", 0)
        rope |= {name: keys.get(f"rope.scaling.yarn_{name}", float, None) for name in ("beta_fast", "beta_slow")}
        rope["truncate"] = keys.get("rope.scaling.yarn_truncate", bool, True)
        return rope | trained | {"rope_type": "yarn", "factor": factor}
    if kind not in ("linear", "none"):
        raise keys.invalid("rope.scaling.type", "Forerun does not implement that")
    return rope | {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else rope


def proportional_rope(keys: Keys, fields: Fields, family: str) -> Fields:
    """By type of layer. The full ones turn only their first pairs, and the file gives the others a huge divisor."""
    full, dim = dict(fields["rope_parameters"]), fields["head_dim"]
    divisors = full.pop("divisors", [1] * (dim // 2))
    turning = divisors.count(1)
    if len(divisors) != dim // 2 or min(divisors[turning:], default=1e20) < 1e20 or full["rope_type"] != "default":
        raise ModelError(f"in {keys.model}, rope_freqs.weight is not that of {family}; convert the model again")
    share = min((2 * turning + 0.5) / dim, 1)
    return {
        "full_attention": full | {"rope_type": "proportional", "partial_rotary_factor": share},
        "sliding_attention": {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)},
    }


def expert_width(tensors: GgufTensors) -> int | None:
    return tensors.outputs("ffn_gate_exps") or (tensors.outputs("ffn_gate_up_exps") or 0) // 2 or None


def experts_config(keys: Keys, tensors: GgufTensors, gating: int = _SOFTMAX) -> Fields:
    """Unless the architecture reads other keys, all experts are one group, and the chosen ones' scores sum to 1."""
    for key in ("expert_group_count", "expert_group_used_count", "expert_weights_scale"):
        keys.expect(key, 0, 1)
    keys.expect("expert_gating_func", 0, gating)
    keys.expect("expert_weights_norm", True)
    keys.expect("norm_top_k_prob", True)
    stored = expert_width(tensors) or keys.peek("feed_forward_length")
    return {
        "num_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length", *filter(None, [stored])),
    }


def turned_share(keys: Keys, head_dim: int) -> float:
    if (turned := keys.count("rope.dimension_count", head_dim)) > head_dim:
        raise keys.invalid("rope.dimension_count", "a head is narrower than that")
    return min((turned + 0.5) / head_dim, 1.0)  # the product is rounded down


def layer_types(keys: Keys, layers: int, period: int) -> list[str]:
    """The key is a list, or the period whose last layer has no window."""
    slides = keys.get("attention.sliding_window_pattern", (int, np.ndarray), period)
    if isinstance(slides, int):
        slides = [not slides or (layer + 1) % slides > 0 for layer in range(layers)]
    return ["sliding_attention" if one else "full_attention" for one in slides]
