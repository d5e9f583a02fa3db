import numpy as np

from forerun.loader.gguf.architectures.base import Architecture, Fields, experts_config, plain_config
from forerun.loader.gguf.metadata import Keys
from forerun.loader.gguf.tensors import GgufTensors


def _experts(keys: Keys, tensors: GgufTensors) -> Fields:
    experts = experts_config(keys, tensors)
    return {
        "num_local_experts": experts["num_experts"],
        "num_experts_per_tok": experts["num_experts_per_tok"],
        "intermediate_size": experts["moe_intermediate_size"],
    }


def _llama(keys: Keys, tensors: GgufTensors) -> Fields:
    """Mistral and Mixtral too. The converter drops their windows."""
    fields = plain_config(keys, tensors) | {"sliding_window": keys.get("attention.sliding_window", int, 0) or None}
    if keys.get("expert_count", int, 0):
        return fields | _experts(keys, tensors) | {"model_type": "mixtral"}
    return fields | {"model_type": "mistral" if fields["sliding_window"] else "llama"}


def _smollm3(keys: Keys, tensors: GgufTensors) -> Fields:
    """Without the key, every fourth layer lacks RoPE."""
    turns = keys.get("attention.rope_pattern", np.ndarray, None)
    return plain_config(keys, tensors) | {"no_rope_layers": None if turns is None else turns.tolist()}


def _mistral3(keys: Keys, tensors: GgufTensors) -> Fields:
    """Ministral 3, or the text model of an earlier Mistral that sees pictures."""
    fields, beta = plain_config(keys, tensors), keys.get("attention.temperature_scale", float, 0)
    trained = keys.get("rope.scaling.original_context_length", int, 0) or fields["max_position_embeddings"]
    fields["rope_parameters"] |= {
        "mscale": keys.get("rope.scaling.mscale", float, 1.0),
        "mscale_all_dim": keys.get("rope.scaling.yarn_log_multiplier", float, 0),
        "llama_4_scaling_beta": beta,
        "original_max_position_embeddings": trained,
    }
    window = keys.get("attention.sliding_window", int, 0) or None
    return fields | {"model_type": "ministral3" if beta else "mistral", "sliding_window": window}


def _granite(keys: Keys, tensors: GgufTensors) -> Fields:
    fields = plain_config(keys, tensors)
    if not keys.get("rope.scaling.finetuned", bool, True):  # llama.cpp then leaves RoPE out
        raise keys.invalid("rope.scaling.finetuned", "Forerun does not implement Granite without RoPE")
    if keys.get("expert_count", int, 0):
        fields |= _experts(keys, tensors) | {"model_type": "granitemoe"}
    elif shared := keys.get("expert_shared_feed_forward_length", int, 0):  # a dense Granite 4 has only that MLP
        fields["intermediate_size"] = shared
    return fields | {
        "attention_multiplier": keys.get("attention.scale", float, 0) or fields["head_dim"] ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale", float, 0) or 1,
        "residual_multiplier": keys.get("residual_scale", float, 0) or 1,
        "logits_scaling": keys.get("logit_scale", float, 1),
    }


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, interleaves_rope=True),
    "smollm3": Architecture("smollm3", _smollm3, interleaves_rope=True),
    "mistral3": Architecture("ministral3", _mistral3, interleaves_rope=True),
    "granite": Architecture("granite", _granite, interleaves_rope=True),
    "granitemoe": Architecture("granite", _granite, interleaves_rope=True),
}
