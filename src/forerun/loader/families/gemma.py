"""Gemma 2 and Gemma 3."""

from dataclasses import replace

from forerun.loader.families.base import (
    HEAD_NORMS,
    LLAMA_LIKE,
    LLAVA_HEADS,
    LLAVA_ROOTS,
    Family,
    Fields,
    Multimodal,
    plain_spec,
    set_layer_types,
    with_attention_bias,
    with_layers,
    with_names,
    with_windows_by_type,
)
from forerun.loader.families.config import Config
from forerun.loader.families.rope import rope_parameters
from forerun.loader.spec import DecoderSpec

GEMMA = LLAMA_LIKE | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "attention_bias": False,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    **dict.fromkeys(("layer_types", "final_logit_softcapping", "use_bidirectional_attention")),
}
_GEMMA2 = (
    GEMMA
    | {"vocab_size": 256000, "max_position_embeddings": 8192, "query_pre_attn_scalar": 256.0}
    | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0}
)
_GEMMA3 = (
    GEMMA
    | {"vocab_size": 262208, "query_pre_attn_scalar": 256.0}
    | {"attn_logit_softcapping": None, "use_bidirectional_attention": False}
)


def as_gemma(spec: DecoderSpec, config: Config) -> DecoderSpec:
    """What all generations share."""
    spec = with_names(
        with_windows_by_type(with_attention_bias(spec, config), config),
        after_attention_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        after_mlp_norm="post_feedforward_layernorm",
    )
    return replace(spec, embedding_scale=spec.hidden**0.5, logit_cap=config.final_logit_softcapping or 0.0)


def _derive_gemma2(config: Config, fields: Fields) -> None:
    set_layer_types(config, (layer % 2 == 0 for layer in range(config.num_hidden_layers)))


def _gemma2(config: Config, length: int) -> DecoderSpec:
    spec = as_gemma(plain_spec(config, length, "hidden_activation"), config)
    spec = with_layers(spec, attention_scale=[config.query_pre_attn_scalar**-0.5] * spec.layers)
    return replace(spec, norm_offset=1.0, attention_cap=config.attn_logit_softcapping or 0.0)


def _derive_gemma3(config: Config, fields: Fields) -> None:
    period = fields.get("sliding_window_pattern", 6)
    set_layer_types(config, ((layer + 1) % period > 0 for layer in range(config.num_hidden_layers)))
    given = fields.get("rope_parameters") or {}
    full = {"rope_theta": fields.get("rope_theta", 1e6), **(given.get("full_attention") or {})}
    sliding = {"rope_theta": fields.get("rope_local_base_freq", 1e4), **(given.get("sliding_attention") or {})}
    by_type = {"full_attention": full | (fields.get("rope_scaling") or {}), "sliding_attention": sliding}
    plain = {"rope_parameters": by_type, "max_position_embeddings": config.max_position_embeddings}
    config.replace(rope_parameters=rope_parameters(plain, 0))


def _gemma3(config: Config, length: int) -> DecoderSpec:
    spec = with_names(_gemma2(config, length), head_norms=HEAD_NORMS)
    return replace(spec, attention_cap=0.0)  # transformers reads that option for this family, and does not apply it


FAMILIES = {
    "gemma2": Family(_gemma2, _GEMMA2, _derive_gemma2),
    "gemma3_text": Family(_gemma3, _GEMMA3, _derive_gemma3),
}
MULTIMODAL = {"gemma3": Multimodal(("gemma3_text",), True, LLAVA_ROOTS, LLAVA_HEADS)}
