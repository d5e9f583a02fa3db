from dataclasses import replace

from forerun.loader.families.base import (
    SILU,
    Family,
    Fields,
    plain_spec,
    set_layer_types,
    with_attention_bias,
    with_layers,
    with_names,
    with_windows_by_type,
)
from forerun.loader.families.config import Config
from forerun.loader.spec import DecoderSpec, MixtureSpec, StackedExperts
from forerun.ops import Routing

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_GPT_OSS = (
    SILU
    | {"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True}
    | {"sliding_window": 128, "layer_types": None, "rope_parameters": _YARN, "rms_norm_eps": 1e-5}
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}
)


def _derive(config: Config, fields: Fields) -> None:
    set_layer_types(config, (layer % 2 == 0 for layer in range(config.num_hidden_layers)))


def _gpt_oss(config: Config, length: int) -> DecoderSpec:
    spec = with_windows_by_type(with_attention_bias(plain_spec(config, length), config), config)
    stacked = (StackedExperts(transposed=True, interleaved=True),)
    spec = with_names(spec, sinks="self_attn.sinks", routers=("mlp.router",), stacked_experts=stacked)
    routing = Routing(config.num_local_experts, config.num_experts_per_tok, normalise=True)
    spec = with_layers(spec, mixture=[MixtureSpec(routing, spec.intermediate, has_biases=True)] * spec.layers)
    return replace(spec, activation="swiglu_oai")


FAMILIES = {"gpt_oss": Family(_gpt_oss, _GPT_OSS, _derive, 150_000.0, {"num_experts": "num_local_experts"})}
