"""Qwen3.5 and its successors, in which most layers are Gated DeltaNet."""

from dataclasses import replace

from forerun.loader.families.base import (
    HEAD_NORMS,
    SILU,
    Family,
    Fields,
    Multimodal,
    plain_spec,
    set_layer_types,
    with_layers,
    with_mrope,
    with_names,
    with_recurrent_layers,
)
from forerun.loader.families.config import Config
from forerun.loader.spec import DecoderSpec, MixtureSpec
from forerun.ops import Routing, StateShape

_QWEN3_5 = (
    SILU
    | {"vocab_size": 248320, "intermediate_size": 12288, "max_position_embeddings": 32768, "layer_types": None}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "attention_bias": False}
    | {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "attn_output_gate": True}
    | {"linear_tiled_heads": False}  # Forerun's own option, for the order in which GGUF has the heads
)
_QWEN3_5_MOE = (
    _QWEN3_5
    | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512}
)


def _derive(config: Config, fields: Fields) -> None:
    period = fields.get("full_attention_interval", 4)
    set_layer_types(config, ((layer + 1) % period > 0 for layer in range(config.num_hidden_layers)), "linear_attention")
    config.replace(rope_parameters={"partial_rotary_factor": 0.25} | config.rope_parameters)


def _qwen3_5(config: Config, length: int) -> DecoderSpec:
    spec = plain_spec(config, length, turned_share=config.rope_parameters["partial_rotary_factor"])
    spec = with_names(
        with_mrope(spec, config, (11, 11, 10)), roots=("model.", "model.language_model."), head_norms=HEAD_NORMS
    )
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
    channels, taps = 2 * key_heads * key_dim + heads * value_dim, config.linear_conv_kernel_dim
    shape = StateShape(0, channels, taps, heads, key_heads, key_dim, value_dim, config.linear_tiled_heads)
    spec = with_recurrent_layers(spec, config, "linear_attention", "gated_delta_net", shape)
    return replace(spec, norm_offset=1.0, attention_gate=True)


def _qwen3_5_moe(config: Config, length: int) -> DecoderSpec:
    routing = Routing(config.num_experts, config.num_experts_per_tok, normalise=True)
    mixture = MixtureSpec(routing, config.moe_intermediate_size, config.shared_expert_intermediate_size)
    spec = with_names(
        _qwen3_5(config, length), shared_expert="mlp.shared_expert", shared_expert_gate="mlp.shared_expert_gate"
    )
    return with_layers(spec, mixture=[mixture] * spec.layers)


FAMILIES = {
    "qwen3_5_text": Family(_qwen3_5, _QWEN3_5, _derive),
    "qwen3_5_moe_text": Family(_qwen3_5_moe, _QWEN3_5_MOE, _derive),
}
MULTIMODAL = {"qwen3_5": Multimodal(("qwen3_5_text",), False), "qwen3_5_moe": Multimodal(("qwen3_5_moe_text",), False)}
