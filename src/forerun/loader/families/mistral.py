"""Mistral, Ministral and Mixtral."""

from dataclasses import replace

from forerun.loader.families.base import (
    LLAVA_HEADS,
    LLAVA_ROOTS,
    SILU,
    Family,
    Fields,
    Multimodal,
    plain_spec,
    set_layer_types,
    with_layers,
    with_names,
    with_one_window,
    with_windows_by_type,
)
from forerun.loader.families.config import Config
from forerun.loader.spec import DecoderSpec, MixtureSpec
from forerun.ops import Routing

_MISTRAL = SILU | {"num_key_value_heads": 8, "sliding_window": 4096}
_MIXTRAL = _MISTRAL | {"rms_norm_eps": 1e-5, "sliding_window": None, "num_experts_per_tok": 2, "num_local_experts": 8}
_YARN = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_MINISTRAL3 = (
    _MISTRAL
    | {"vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128, "max_position_embeddings": 262144}
    | {"rms_norm_eps": 1e-5, "sliding_window": None}
    | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}}
)


def _mistral(config: Config, length: int) -> DecoderSpec:
    return with_one_window(plain_spec(config, length), config)


def _derive_ministral(config: Config, fields: Fields) -> None:
    set_layer_types(config, [config.sliding_window is not None] * config.num_hidden_layers)


def _ministral(config: Config, length: int) -> DecoderSpec:
    return with_windows_by_type(plain_spec(config, length), config)


def _ministral3(config: Config, length: int) -> DecoderSpec:
    rope = config.rope_parameters
    scaling = float(rope["llama_4_scaling_beta"]), int(rope["original_max_position_embeddings"])
    return replace(_mistral(config, length), query_scaling=scaling)


def _mixtral(config: Config, length: int) -> DecoderSpec:
    spec = _mistral(config, length)
    routing = Routing(config.num_local_experts, config.num_experts_per_tok, normalise=True)
    expert = tuple(f"block_sparse_moe.experts.{{}}.{name}" for name in ("w1", "w3", "w2"))
    spec = with_names(spec, routers=("block_sparse_moe.gate", "mlp.gate"), expert=expert)
    return with_layers(spec, mixture=[MixtureSpec(routing, spec.intermediate)] * spec.layers)


FAMILIES = {
    "mistral": Family(_mistral, _MISTRAL),
    "ministral": Family(_ministral, _MISTRAL | {"layer_types": None}, _derive_ministral),
    "ministral3": Family(_ministral3, _MINISTRAL3),
    "mixtral": Family(_mixtral, _MIXTRAL, rope_theta=1e6, aliases={"num_experts": "num_local_experts"}),
}
MULTIMODAL = {"mistral3": Multimodal(("mistral", "ministral3"), True, LLAVA_ROOTS, LLAVA_HEADS)}
