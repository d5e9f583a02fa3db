"""Turns each family's config into a `DecoderSpec`. An option that the decoder lacks is refused."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from forerun.errors import ModelError, one_line
from forerun.models.spec import DecoderSpec, TensorNames
from forerun.ops import Activation

_LLAMA_NAMES = TensorNames(
    embedding="model.embed_tokens",
    attention_norm="model.layers.{}.input_layernorm",
    query="model.layers.{}.self_attn.q_proj",
    key="model.layers.{}.self_attn.k_proj",
    value="model.layers.{}.self_attn.v_proj",
    attention_out="model.layers.{}.self_attn.o_proj",
    mlp_norm="model.layers.{}.post_attention_layernorm",
    gate="model.layers.{}.mlp.gate_proj",
    up="model.layers.{}.mlp.up_proj",
    down="model.layers.{}.mlp.down_proj",
    final_norm="model.norm",
    head="lm_head",
)

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

# The others change their frequencies with the longest position in a pass, so no cache can be exact.
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def _rope(config: Any) -> tuple[tuple[float, ...], float]:
    parameters, dim = config.rope_parameters, config.head_dim
    if parameters["rope_type"] not in _FIXED_ROPE_TYPES:
        raise ValueError(f"rope_type {parameters['rope_type']!r} is not one of {', '.join(_FIXED_ROPE_TYPES)}")
    if parameters["rope_type"] == "default":
        frequencies, scale = 1 / parameters["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    if 2 * len(frequencies) != dim:
        raise ValueError(f"RoPE must turn the whole of an even head_dim, not {2 * len(frequencies)} of {dim}")
    return tuple(frequencies.tolist()), scale


def _llama(config: Any) -> DecoderSpec:
    if config.hidden_act not in _ACTIVATIONS:
        raise ValueError(f"hidden_act {config.hidden_act!r} is not one of {', '.join(_ACTIVATIONS)}")
    frequencies, scale = _rope(config)
    return DecoderSpec(
        family=config.model_type,
        names=_LLAMA_NAMES,
        vocabulary=config.vocab_size,
        max_positions=config.max_position_embeddings,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        norm_eps=config.rms_norm_eps,
        activation=_ACTIVATIONS[config.hidden_act],
        rope_frequencies=frequencies,
        rope_scale=scale,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied_embeddings=config.tie_word_embeddings,
    )


_FAMILIES: dict[str, Callable[[Any], DecoderSpec]] = {"llama": _llama}


def read_spec(name: str, fields: dict[str, Any]) -> tuple[PreTrainedConfig, DecoderSpec]:
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise ModelError(
            f"{name} has model_type {family!r}; the families that Forerun runs are: {', '.join(_FAMILIES)}"
        )
    if fields.get("quantization_config"):
        raise ModelError(f"{name} is already quantised; use the model's 16-bit checkpoint")
    try:
        config = AutoConfig.for_model(**fields)
        spec = _FAMILIES[family](config)
        for size in (
            "vocabulary",
            "max_positions",
            "layers",
            "hidden",
            "intermediate",
            "heads",
            "kv_heads",
            "head_dim",
        ):
            if getattr(spec, size) < 1:
                raise ValueError(f"its count of {size} is {getattr(spec, size)}")
        if spec.heads % spec.kv_heads:
            raise ValueError(f"{spec.heads} heads cannot share {spec.kv_heads} key heads")
    except Exception as error:  # transformers validates configs with errors of many types
        raise ModelError(f"the config.json of {name} cannot be run: {one_line(error)}") from error
    return config, spec
