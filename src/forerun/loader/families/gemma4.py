"""Gemma 4: two sizes of head, layers that share keys and values, per-layer embeddings, and experts."""

import operator
from dataclasses import replace

from forerun.loader.families.base import (
    HEAD_NORMS,
    Family,
    Fields,
    Multimodal,
    plain_spec,
    set_layer_types,
    with_layers,
    with_names,
)
from forerun.loader.families.config import Config
from forerun.loader.families.gemma import GEMMA, as_gemma
from forerun.loader.families.rope import read_rope
from forerun.loader.spec import DecoderSpec, LayerSpec, MixtureSpec, StackedExperts, Unsupported
from forerun.ops import Routing

_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_GEMMA4 = (
    GEMMA
    | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512, "rope_parameters": _ROPE}
    | {"attention_k_eq_v": False, "num_kv_shared_layers": 0, "use_double_wide_mlp": False}
    | {"vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256}
    | {"enable_moe_block": False, "num_experts": None, "top_k_experts": None, "moe_intermediate_size": None}
)
_UNIFIED = _GEMMA4 | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
}
_SIZES = {"head_dim": "head_dim", "num_key_value_heads": "kv_heads"}  # that a layer may have of its own


def _derive(config: Config, fields: Fields) -> None:
    set_layer_types(config, ((layer + 1) % 6 > 0 for layer in range(config.num_hidden_layers)))
    types = [*config.layer_types[:-1], "full_attention"]  # transformers imposes the last
    sizes = {"head_dim": fields.get("global_head_dim", 512)}
    if config.attention_k_eq_v and (kv_heads := fields.get("num_global_key_value_heads")) is not None:
        sizes["num_key_value_heads"] = kv_heads
    usual = {layer: sizes for layer, kind in enumerate(types) if kind == "full_attention"}
    given = (config.per_layer_config or {}) if "per_layer_config" in fields else usual
    config.replace(layer_types=types, per_layer_config={int(layer): dict(own) for layer, own in given.items()})


def _gemma4(config: Config, length: int) -> DecoderSpec:
    if config.use_bidirectional_attention not in (None, "vision"):
        raise Unsupported("the decoder does not implement use_bidirectional_attention for text")
    spec = as_gemma(plain_spec(config, length, "hidden_activation"), config)
    if (width := config.hidden_size_per_layer_input) and config.vocab_size_per_layer_input != spec.vocabulary:
        raise Unsupported("the decoder does not implement a vocab_size_per_layer_input of its own")
    config.ignore("vocab_size_per_layer_input", "num_experts", "top_k_experts", "moe_intermediate_size")
    config.ignore("use_double_wide_mlp")
    if config.enable_moe_block:
        routing = Routing(config.num_experts, config.top_k_experts, normalise=True)
        mixture = MixtureSpec(routing, config.moe_intermediate_size, is_beside_mlp=True)
        spec = with_layers(spec, mixture=[mixture] * spec.layers)
    stacked = (StackedExperts("experts.gate_up_proj", "experts.down_proj"),)
    spec = with_names(
        spec, head_norms=HEAD_NORMS, layer_scalar="layer_scalar", routers=("router.proj",), stacked_experts=stacked
    )
    each_layer = tuple(_layer(spec, config, length, number) for number in range(spec.layers))
    return replace(spec, each_layer=each_layer, value_norm=True, per_layer_width=width)


def _layer(spec: DecoderSpec, config: Config, length: int, number: int) -> LayerSpec:
    own, kind = config.per_layer_config.get(number, {}), config.layer_types[number]
    if unknown := own.keys() - _SIZES.keys():
        raise Unsupported(f"the decoder does not implement {min(unknown)} in per_layer_config")
    sizes = {_SIZES[name]: operator.index(size) for name, size in own.items()}
    dim, source = sizes.get("head_dim", spec.head_dim), None
    if number >= (owners := spec.layers - config.num_kv_shared_layers):
        # All of an assistant's layers read its target's cache, and its drafter says where.
        source = max((layer for layer in range(owners) if config.layer_types[layer] == kind), default=number)
        sizes["intermediate"] = spec.intermediate * (1 + config.use_double_wide_mlp)
    return spec.each_layer[number]._replace(
        rope=read_rope(config, dim, dim, length, kind),
        attention_scale=1.0,
        kv_source=source,
        keys_are_values=config.attention_k_eq_v and kind == "full_attention",
        sizes=tuple(sizes.items()),
    )


FAMILIES = {
    "gemma4_text": Family(_gemma4, _GEMMA4, _derive),
    "gemma4_unified_text": Family(_gemma4, _UNIFIED, _derive),
}
MULTIMODAL = {
    "gemma4": Multimodal(("gemma4_text",), True),
    "gemma4_unified": Multimodal(("gemma4_unified_text",), True),
}
