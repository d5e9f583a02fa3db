"""Qwen2, Qwen3, and the text models of Qwen3-VL."""

from dataclasses import replace

from forerun.loader.families.base import (
    HEAD_NORMS,
    SILU,
    Family,
    Fields,
    Multimodal,
    plain_spec,
    set_layer_types,
    with_attention_bias,
    with_layers,
    with_mrope,
    with_names,
    with_one_window,
    with_windows_by_type,
)
from forerun.loader.families.config import Config
from forerun.loader.spec import DecoderSpec, MixtureSpec, StackedExperts
from forerun.ops import Routing

_QWEN = SILU | {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_DENSE_QWEN = _QWEN | {
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_window_layers": 28,
    "layer_types": None,
}
_EXPERTS = {"hidden_size": 2048, "num_hidden_layers": 24, "decoder_sparse_step": 1, "mlp_only_layers": None}
_QWEN3_MOE = (
    _QWEN
    | _EXPERTS
    | {"intermediate_size": 6144, "num_key_value_heads": 4, "attention_bias": False}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False}
)
_VL = SILU | {"vocab_size": 151936, "max_position_embeddings": 128000, "attention_bias": False}
_QWEN3_VL = _VL | {"intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128}
_QWEN3_VL_MOE = (
    _VL
    | _EXPERTS
    | {"intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16, "tie_word_embeddings": True}
    | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
)
_ALIASES = {"num_local_experts": "num_experts"}


def _derive_window(config: Config, fields: Fields) -> None:
    config.replace(sliding_window=config.sliding_window if config.use_sliding_window else None)


def _derive_layer_types(config: Config, fields: Fields) -> None:
    _derive_window(config, fields)
    first, has_window = config.max_window_layers, config.sliding_window is not None
    set_layer_types(config, (has_window and layer >= first for layer in range(config.num_hidden_layers)))


def _qwen2(config: Config, length: int) -> DecoderSpec:
    return replace(with_windows_by_type(plain_spec(config, length), config), qkv_bias=True)


def _with_head_norms(config: Config, length: int) -> DecoderSpec:
    return with_names(with_attention_bias(plain_spec(config, length), config), head_norms=HEAD_NORMS)


def _qwen3(config: Config, length: int) -> DecoderSpec:
    return with_windows_by_type(_with_head_norms(config, length), config)


def _with_experts(spec: DecoderSpec, config: Config, normalise: bool) -> DecoderSpec:
    experts, step, dense = config.num_experts, config.decoder_sparse_step, config.mlp_only_layers
    mixture = MixtureSpec(Routing(experts, config.num_experts_per_tok, normalise), config.moe_intermediate_size)
    is_sparse = [experts > 0 and (layer + 1) % step == 0 and layer not in (dense or ()) for layer in range(spec.layers)]
    return with_layers(spec, mixture=[mixture if sparse else None for sparse in is_sparse])


def _qwen3_moe(config: Config, length: int) -> DecoderSpec:
    return _with_experts(with_one_window(_with_head_norms(config, length), config), config, config.norm_topk_prob)


def _qwen3_vl(config: Config, length: int) -> DecoderSpec:
    return with_mrope(_with_head_norms(config, length), config, (24, 20, 20))


def _qwen3_vl_moe(config: Config, length: int) -> DecoderSpec:
    spec = with_names(_qwen3_vl(config, length), stacked_experts=(StackedExperts(transposed=True),))
    return _with_experts(spec, config, normalise=True)


FAMILIES = {
    "qwen2": Family(_qwen2, _DENSE_QWEN, _derive_layer_types),
    "qwen3": Family(_qwen3, _DENSE_QWEN | {"head_dim": 128, "attention_bias": False}, _derive_layer_types),
    "qwen3_moe": Family(_qwen3_moe, _QWEN3_MOE, _derive_window, aliases=_ALIASES),
    "qwen3_vl_text": Family(_qwen3_vl, _QWEN3_VL, rope_theta=5e5),
    "qwen3_vl_moe_text": Family(_qwen3_vl_moe, _QWEN3_VL_MOE, rope_theta=5e5, aliases=_ALIASES),
}
MULTIMODAL = {
    "qwen3_vl": Multimodal(("qwen3_vl_text",), False),
    "qwen3_vl_moe": Multimodal(("qwen3_vl_moe_text",), False),
}
