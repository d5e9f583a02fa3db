"""The options in each native family's config.json, with transformers' defaults, and those that follow from others."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from forerun.loader.config import Config
from forerun.loader.rope import rope_parameters

Fields = dict[str, Any]

_OF_ANY_CONFIG: Fields = {"is_causal": True, "per_layer_config": None}
_LLAMA_LIKE: Fields = {
    **_OF_ANY_CONFIG,
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "rope_parameters": None,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_SILU = _LLAMA_LIKE | {"hidden_act": "silu"}
_QWEN = _SILU | {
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
_MISTRAL = _SILU | {"num_key_value_heads": 8, "sliding_window": 4096}
_GEMMA = _LLAMA_LIKE | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256.0,
    "attention_bias": False,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    **dict.fromkeys(
        ("layer_types", "final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
    ),
}


class FamilyOptions(NamedTuple):
    defaults: Fields
    derive: Callable[[Config, Fields], None] = lambda config, fields: None
    rope_theta: float = 10_000.0
    aliases: Mapping[str, str] = {}  # other names of options

    def read(self, model_type: str, fields: Fields) -> Config:
        fields = {**fields, **{name: fields[alias] for alias, name in self.aliases.items() if alias in fields}}
        config = Config(model_type, fields, self.defaults)
        if "rope_parameters" in self.defaults:
            config.replace(
                num_key_value_heads=_first(config.num_key_value_heads, config.num_attention_heads),
                rope_parameters=rope_parameters({**self.defaults, **fields}, self.rope_theta),
            )
        self.derive(config, fields)
        return config


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _set_layer_types(config: Config, slides: Iterable[bool]) -> None:
    types = config.layer_types
    if types is None:
        types = ["sliding_attention" if one else "full_attention" for one in slides]
    if len(types) != config.num_hidden_layers:
        raise ValueError(f"it has {config.num_hidden_layers} layers, and {len(types)} layer_types")
    config.replace(layer_types=["full_attention" if kind == "attention" else kind for kind in types])


def _ministral(config: Config, fields: Fields) -> None:
    _set_layer_types(config, [config.sliding_window is not None] * config.num_hidden_layers)


def _qwen3_moe(config: Config, fields: Fields) -> None:
    config.replace(sliding_window=config.sliding_window if config.use_sliding_window else None)


def _qwen(config: Config, fields: Fields) -> None:
    _qwen3_moe(config, fields)
    first, has_window = config.max_window_layers, config.sliding_window is not None
    _set_layer_types(config, (has_window and layer >= first for layer in range(config.num_hidden_layers)))


def _gemma2(config: Config, fields: Fields) -> None:
    _set_layer_types(config, (layer % 2 == 0 for layer in range(config.num_hidden_layers)))


def _gemma3(config: Config, fields: Fields) -> None:
    period = fields.get("sliding_window_pattern", 6)
    _set_layer_types(config, ((layer + 1) % period > 0 for layer in range(config.num_hidden_layers)))
    given = fields.get("rope_parameters") or {}
    full = {"rope_theta": fields.get("rope_theta", 1e6), **(given.get("full_attention") or {})}
    sliding = {"rope_theta": fields.get("rope_local_base_freq", 1e4), **(given.get("sliding_attention") or {})}
    by_type = {"full_attention": full | (fields.get("rope_scaling") or {}), "sliding_attention": sliding}
    plain = {"rope_parameters": by_type, "max_position_embeddings": config.max_position_embeddings}
    config.replace(rope_parameters=rope_parameters(plain, 0))


def _phi3(config: Config, fields: Fields) -> None:
    rope = {"partial_rotary_factor": 1.0} | config.rope_parameters
    trained = config.original_max_position_embeddings
    if rope["rope_type"] in ("su", "yarn"):  # older names
        rope |= {"rope_type": "longrope", "original_max_position_embeddings": trained}
    config.replace(rope_parameters=rope)


def _smollm3(config: Config, fields: Fields) -> None:
    period, has_window = config.no_rope_layer_interval, config.use_sliding_window and config.sliding_window is not None
    if config.no_rope_layers is None:  # despite its name, it has 1 for a layer with RoPE
        config.replace(no_rope_layers=[int((layer + 1) % period > 0) for layer in range(config.num_hidden_layers)])
    _set_layer_types(config, (has_window and not turns for turns in config.no_rope_layers[: config.num_hidden_layers]))


_GPT2_NAMES = {"hidden_size": "n_embd", "max_position_embeddings": "n_positions", "num_hidden_layers": "n_layer"}


def _gpt2(config: Config, fields: Fields) -> None:
    config.replace(**{usual: getattr(config, own) for usual, own in _GPT2_NAMES.items()})


LLAMA = FamilyOptions(
    _SILU | {"intermediate_size": 11008, "max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False}
)
MISTRAL = FamilyOptions(_MISTRAL)
MINISTRAL = FamilyOptions(_MISTRAL | {"layer_types": None}, _ministral)
MIXTRAL = FamilyOptions(
    _MISTRAL | {"rms_norm_eps": 1e-5, "sliding_window": None, "num_experts_per_tok": 2, "num_local_experts": 8},
    rope_theta=1e6,
    aliases={"num_experts": "num_local_experts"},
)
QWEN2 = FamilyOptions(_DENSE_QWEN, _qwen)
QWEN3 = FamilyOptions(_DENSE_QWEN | {"head_dim": 128, "attention_bias": False}, _qwen)
QWEN3_MOE = FamilyOptions(
    _QWEN
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False}
    | {"decoder_sparse_step": 1, "mlp_only_layers": None, "attention_bias": False},
    _qwen3_moe,
    aliases={"num_local_experts": "num_experts"},
)
GEMMA2 = FamilyOptions(
    _GEMMA
    | {"vocab_size": 256000, "max_position_embeddings": 8192}
    | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
    _gemma2,
)
GEMMA3 = FamilyOptions(_GEMMA | {"vocab_size": 262208, "use_bidirectional_attention": False}, _gemma3)
PHI3 = FamilyOptions(
    _SILU
    | {"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5}
    | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "sliding_window": None},
    _phi3,
)
SMOLLM3 = FamilyOptions(
    LLAMA.defaults
    | {"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "max_position_embeddings": 32768}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "tie_word_embeddings": True, "use_sliding_window": False}
    | {"sliding_window": None, "layer_types": None, "no_rope_layers": None, "no_rope_layer_interval": 4},
    _smollm3,
    rope_theta=2e6,
)
GPT2 = FamilyOptions(
    _OF_ANY_CONFIG
    | {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": None}
    | {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
    | {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    _gpt2,
    aliases=_GPT2_NAMES | {"num_attention_heads": "n_head"},
)
