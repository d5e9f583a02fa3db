"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and experts that are chosen by sigmoids."""

import math
from dataclasses import replace

from forerun.loader.families.base import (
    SILU,
    Family,
    Fields,
    plain_spec,
    with_layers,
    with_names,
)
from forerun.loader.families.config import Config, check_counts
from forerun.loader.spec import DecoderSpec, Latent, MixtureSpec
from forerun.ops import Routing

_SHARED = (
    SILU
    | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_interleave": True, "attention_bias": False}
    | {"n_shared_experts": 1, "norm_topk_prob": True, "scoring_func": "sigmoid"}
)
_DEEPSEEK_V3 = (
    _SHARED
    | {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61}
    | {"num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 4096}
    | {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128, "first_k_dense_replace": 3}
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
)
_GLM4_MOE_LITE = (
    _SHARED
    | {"vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240, "num_hidden_layers": 47}
    | {"num_attention_heads": 20, "num_key_value_heads": 20, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5}
    | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "mlp_layer_types": None}
    | {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8}
)
_ALIASES = {"num_local_experts": "n_routed_experts"}


def _derive_deepseek(config: Config, fields: Fields) -> None:
    types = ["dense" if layer < config.first_k_dense_replace else "sparse" for layer in range(config.num_hidden_layers)]
    config.replace(head_dim=config.qk_rope_head_dim, mlp_layer_types=types)


def _derive_glm(config: Config, fields: Fields) -> None:
    types = config.mlp_layer_types or ["dense", *["sparse"] * (config.num_hidden_layers - 1)]
    config.replace(head_dim=config.qk_rope_head_dim, mlp_layer_types=types)


def _spec(config: Config, length: int) -> DecoderSpec:
    """All heads attend to one cached vector for each token: the part of the key that turns, and then the latent."""
    spec, rope = plain_spec(config, length), config.rope_parameters
    dims = config.qk_rope_head_dim, config.qk_nope_head_dim, config.v_head_dim
    latent = Latent(config.q_lora_rank or 0, config.kv_lora_rank, *dims, config.rope_interleave)
    check_counts(latent, "kv_rank", "rope_dim", "nope_dim", "value_dim")
    scale = (latent.rope_dim + latent.nope_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= (0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1)) + 1) ** 2
    rule = config.n_group, config.topk_group, config.routed_scaling_factor, 1e-20
    routing = Routing(config.n_routed_experts, config.num_experts_per_tok, config.norm_topk_prob, True, *rule)
    inner = config.moe_intermediate_size
    mixture = MixtureSpec(routing, inner, inner * config.n_shared_experts)
    spec = with_layers(
        with_names(spec, choice_bias="mlp.gate.e_score_correction_bias", shared_expert="mlp.shared_experts"),
        mixer=["latent_attention"] * spec.layers,
        attention_scale=[scale] * spec.layers,
        mixture=[mixture if kind == "sparse" else None for kind in config.mlp_layer_types],
    )
    return replace(spec, latent=latent, kv_heads=1, head_dim=latent.rope_dim + latent.kv_rank)


FAMILIES = {
    "deepseek_v3": Family(_spec, _DEEPSEEK_V3, _derive_deepseek, aliases=_ALIASES),
    "glm4_moe_lite": Family(_spec, _GLM4_MOE_LITE, _derive_glm, aliases=_ALIASES),
}
