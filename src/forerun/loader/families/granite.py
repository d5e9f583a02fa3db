"""Granite 3 and 4.1: Llama with four scalars, and perhaps with experts."""

from dataclasses import replace

from forerun.loader.families.base import (
    Family,
    plain_spec,
    with_attention_bias,
    with_layers,
    with_names,
)
from forerun.loader.families.config import Config
from forerun.loader.families.llama import LLAMA
from forerun.loader.spec import DecoderSpec, MixtureSpec, StackedExperts
from forerun.ops import Routing

_SCALARS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_GRANITE = LLAMA | dict.fromkeys(_SCALARS, 1.0)


def _granite(config: Config, length: int) -> DecoderSpec:
    spec = with_attention_bias(plain_spec(config, length), config)
    return replace(
        with_layers(spec, attention_scale=[config.attention_multiplier] * spec.layers),
        mlp_bias=config.mlp_bias,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _granite_moe(config: Config, length: int) -> DecoderSpec:
    spec, root = _granite(config, length), "block_sparse_moe"
    routing = Routing(config.num_local_experts, config.num_experts_per_tok, normalise=True)
    stacked = (
        StackedExperts(f"{root}.input_linear.weight", f"{root}.output_linear.weight"),
        StackedExperts(f"{root}.experts.gate_up_proj", f"{root}.experts.down_proj"),
    )
    spec = with_names(spec, routers=(f"{root}.router.layer", f"{root}.router"), stacked_experts=stacked)
    return with_layers(replace(spec, mlp_bias=False), mixture=[MixtureSpec(routing, spec.intermediate)] * spec.layers)


FAMILIES = {
    "granite": Family(_granite, _GRANITE),
    "granitemoe": Family(_granite_moe, _GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 2}),
}
