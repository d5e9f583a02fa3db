"""LFM2, LFM2.5 and LFM3, in which most layers are gated short convolutions."""

import math
from dataclasses import replace

from forerun.loader.families.base import (
    HEAD_NORMS,
    LLAMA_LIKE,
    Family,
    Fields,
    plain_spec,
    set_layer_types,
    with_layers,
    with_names,
    with_recurrent_layers,
)
from forerun.loader.families.config import Config
from forerun.loader.spec import DecoderSpec, MixtureSpec, StackedExperts, TensorNames
from forerun.ops import Routing, StateShape

_SHARED = (
    {name: usual for name, usual in LLAMA_LIKE.items() if name != "rms_norm_eps"}
    | {"vocab_size": 65536, "num_key_value_heads": 8, "max_position_embeddings": 128000, "tie_word_embeddings": True}
    | {"norm_eps": 1e-5, "conv_bias": False, "conv_L_cache": 3, "layer_types": None, "full_attn_idxs": None}
)
_LFM2 = (
    _SHARED
    | {"hidden_size": 2560, "intermediate_size": 12288}
    | {"block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": True}
)
_LFM2_MOE = (
    _SHARED
    | {"hidden_size": 2048, "intermediate_size": 7168, "moe_intermediate_size": 1792, "num_dense_layers": 2}
    | {"num_experts": 32, "num_experts_per_tok": 4, "use_expert_bias": True, "norm_topk_prob": True}
    | {"routed_scaling_factor": 1.0}
)
_LFM3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
}
_LFM3 = (
    {name: usual for name, usual in _SHARED.items() if name != "full_attn_idxs"}
    | {"vocab_size": 128000, "hidden_size": 2048, "intermediate_size": 7680, "num_hidden_layers": 24}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "rope_parameters": _LFM3_ROPE}
    | {"conv_L_cache": 7, "sliding_window": 256, "use_sandwich_norm": True, "use_attention_gate": True}
    | {"attention_bias": False}
)
_ALIASES = {"tie_embedding": "tie_word_embeddings"}
_NAMES = TensorNames(
    final_norm="embedding_norm",
    attention_norm="operator_norm",
    head_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    attention_out="self_attn.out_proj",
    mlp_norm="ffn_norm",
    mlp_in=("feed_forward.w1", "feed_forward.w3"),
    mlp_out="feed_forward.w2",
    routers=("feed_forward.gate",),
    expert=tuple(f"feed_forward.experts.{{}}.{name}" for name in ("w1", "w3", "w2")),
    stacked_experts=(StackedExperts("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"),),
)


def _derive(config: Config, fields: Fields) -> None:
    layers = range(config.num_hidden_layers)
    if config.full_attn_idxs is None and config.layer_types is None:
        config.replace(full_attn_idxs=list(layers))
    attending = config.full_attn_idxs
    set_layer_types(config, (layer not in attending for layer in layers), "conv")
    config.replace(rms_norm_eps=config.norm_eps, hidden_act="silu")


def _derive_lfm3(config: Config, fields: Fields) -> None:
    if config.layer_types is None:
        cycle = "sliding_attention", "conv", "full_attention", "conv"
        config.replace(layer_types=[cycle[layer % 4] if layer else "conv" for layer in range(config.num_hidden_layers)])
    set_layer_types(config, ())
    config.replace(rms_norm_eps=config.norm_eps, hidden_act="silu")


def _hybrid(config: Config, length: int, *other_types: str) -> DecoderSpec:
    spec = replace(plain_spec(config, length), names=_NAMES)
    state = StateShape(0, spec.hidden, config.conv_L_cache)
    return with_recurrent_layers(spec, config, "conv", "short_conv", state, *other_types)


def _lfm2(config: Config, length: int) -> DecoderSpec:
    inner, factor, multiple = config.intermediate_size, config.block_ffn_dim_multiplier, config.block_multiple_of
    if config.block_auto_adjust_ff_dim:
        inner = 2 * inner // 3
        inner = inner if factor is None else math.ceil(int(factor * inner) / multiple) * multiple
    return replace(_hybrid(config, length), intermediate=inner)


def _lfm2_moe(config: Config, length: int) -> DecoderSpec:
    spec = with_names(_hybrid(config, length), choice_bias="feed_forward.expert_bias" if config.use_expert_bias else "")
    routing = Routing(config.num_experts, config.num_experts_per_tok, config.norm_topk_prob, is_sigmoid=True)
    mixture = MixtureSpec(routing._replace(scale=config.routed_scaling_factor, eps=1e-6), config.moe_intermediate_size)
    return with_layers(spec, mixture=[mixture if n >= config.num_dense_layers else None for n in range(spec.layers)])


def _lfm3(config: Config, length: int) -> DecoderSpec:
    spec = with_names(
        _hybrid(config, length, "sliding_attention"), head_norms=HEAD_NORMS, attention_out="self_attn.o_proj"
    )
    if config.use_sandwich_norm:
        spec = with_names(spec, after_attention_norm="post_operator_norm", after_mlp_norm="post_ffn_norm")
    if config.use_attention_gate:
        spec = with_names(spec, head_gates=("self_attn.gate_proj", "self_attn.g_proj"))
    window = config.sliding_window or 0
    return with_layers(spec, window=[window * (kind == "sliding_attention") for kind in config.layer_types])


FAMILIES = {
    "lfm2": Family(_lfm2, _LFM2, _derive, 1e6, _ALIASES | {"block_ff_dim": "intermediate_size"}),
    "lfm2_moe": Family(_lfm2_moe, _LFM2_MOE, _derive, 1e6, _ALIASES),
    "lfm3": Family(_lfm3, _LFM3, _derive_lfm3, 1e6, {"rms_norm_eps": "norm_eps"}),
}
