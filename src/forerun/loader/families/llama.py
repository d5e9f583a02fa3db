"""Llama, SmolLM3, and the text model of SmolVLM."""

from dataclasses import replace

from forerun.loader.families.base import (
    SILU,
    Family,
    Fields,
    Multimodal,
    plain_spec,
    set_layer_types,
    with_attention_bias,
    with_layers,
    with_windows_by_type,
)
from forerun.loader.families.config import Config
from forerun.loader.spec import DecoderSpec

LLAMA = SILU | {"intermediate_size": 11008, "max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False}
_SMOLLM3 = (
    LLAMA
    | {"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "max_position_embeddings": 32768}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "tie_word_embeddings": True, "use_sliding_window": False}
    | {"sliding_window": None, "layer_types": None, "no_rope_layers": None, "no_rope_layer_interval": 4}
)


def _llama(config: Config, length: int) -> DecoderSpec:
    return replace(with_attention_bias(plain_spec(config, length), config), mlp_bias=config.mlp_bias)


def _derive_smollm3(config: Config, fields: Fields) -> None:
    period, has_window = config.no_rope_layer_interval, config.use_sliding_window and config.sliding_window is not None
    if config.no_rope_layers is None:  # despite its name, it has 1 for a layer with RoPE
        config.replace(no_rope_layers=[int((layer + 1) % period > 0) for layer in range(config.num_hidden_layers)])
    set_layer_types(config, (has_window and not turns for turns in config.no_rope_layers[: config.num_hidden_layers]))


def _smollm3(config: Config, length: int) -> DecoderSpec:
    spec = with_windows_by_type(_llama(config, length), config)
    turns = config.no_rope_layers  # despite its name, 1 for a layer with RoPE
    return with_layers(spec, rope=[one.rope if turns[number] else None for number, one in enumerate(spec.each_layer)])


FAMILIES = {"llama": Family(_llama, LLAMA), "smollm3": Family(_smollm3, _SMOLLM3, _derive_smollm3, rope_theta=2e6)}
MULTIMODAL = {
    "idefics3": Multimodal(
        ("llama", "smollm3"), False, ("model.text_model.",), usual_text_config={"rms_norm_eps": 1e-5}
    )
}
