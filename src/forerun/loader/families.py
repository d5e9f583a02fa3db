"""Each family that the decoder runs, as its differences from the plainest one."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from forerun.loader import family_options as options
from forerun.loader.config import Config, check_counts, model_spec
from forerun.loader.rope import read_rope
from forerun.loader.spec import DecoderSpec, LayerSpec, Routing, TensorNames, Unsupported
from forerun.ops import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def _plain(config: Config, length: int, activation: str = "hidden_act", turned_share: float = 1.0) -> DecoderSpec:
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    # Without a rope_type of its own, the parameters are listed by type of layer.
    kinds = [None] * config.num_hidden_layers if "rope_type" in config.rope_parameters else config.layer_types
    ropes = {kind: read_rope(config, head_dim, int(head_dim * turned_share), length, kind) for kind in set(kinds)}
    return DecoderSpec(
        **dataclasses.asdict(model_spec(config.model_type, config)),
        names=TensorNames(),
        each_layer=tuple(LayerSpec(ropes[kind], head_dim**-0.5) for kind in kinds),
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        activation=_activation(config, activation),
        tied_embeddings=config.tie_word_embeddings,
    )


def _llama(config: Config, length: int) -> DecoderSpec:
    return replace(_with_attention_bias(_plain(config, length), config), mlp_bias=config.mlp_bias)


def _mistral(config: Config, length: int) -> DecoderSpec:
    return _with_one_window(_plain(config, length), config)


def _mixtral(config: Config, length: int) -> DecoderSpec:
    spec = _mistral(config, length)
    routing = Routing(config.num_local_experts, config.num_experts_per_tok, spec.intermediate, normalise=True)
    expert = tuple(f"block_sparse_moe.experts.{{}}.{name}" for name in ("w1", "w3", "w2"))
    spec = _with_names(spec, router="block_sparse_moe.gate", expert=expert)
    return _with_layers(spec, routing=[routing] * spec.layers)


def _qwen2(config: Config, length: int) -> DecoderSpec:
    return replace(_with_windows_by_type(_plain(config, length), config), qkv_bias=True)


def _qwen3(config: Config, length: int) -> DecoderSpec:
    spec = _with_names(_with_attention_bias(_plain(config, length), config), head_norms=_HEAD_NORMS)
    return _with_windows_by_type(spec, config)


def _qwen3_moe(config: Config, length: int) -> DecoderSpec:
    spec = _with_names(_with_attention_bias(_mistral(config, length), config), head_norms=_HEAD_NORMS)
    experts, step, dense = config.num_experts, config.decoder_sparse_step, config.mlp_only_layers
    routing = Routing(experts, config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob)
    is_sparse = [experts > 0 and (layer + 1) % step == 0 and layer not in (dense or ()) for layer in range(spec.layers)]
    return _with_layers(spec, routing=[routing if sparse else None for sparse in is_sparse])


def _gemma2(config: Config, length: int) -> DecoderSpec:
    spec = _with_windows_by_type(_with_attention_bias(_plain(config, length, "hidden_activation"), config), config)
    spec = _with_names(
        _with_layers(spec, attention_scale=[config.query_pre_attn_scalar**-0.5] * spec.layers),
        after_attention_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        after_mlp_norm="post_feedforward_layernorm",
    )
    return replace(
        spec,
        norm_offset=1.0,
        embedding_scale=spec.hidden**0.5,
        attention_cap=config.attn_logit_softcapping or 0.0,
        logit_cap=config.final_logit_softcapping or 0.0,
    )


def _gemma3_text(config: Config, length: int) -> DecoderSpec:
    spec = _with_names(_gemma2(config, length), head_norms=_HEAD_NORMS)
    return replace(spec, attention_cap=0.0)  # transformers reads that option for this family, and does not apply it


def _phi3(config: Config, length: int) -> DecoderSpec:
    spec = _plain(config, length, turned_share=config.rope_parameters.get("partial_rotary_factor", 1.0))
    return _with_names(_with_one_window(spec, config), qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",))


def _smollm3(config: Config, length: int) -> DecoderSpec:
    spec = _with_windows_by_type(_llama(config, length), config)
    turns = config.no_rope_layers  # despite its name, 1 for a layer with RoPE
    return _with_layers(spec, rope=[one.rope if turns[number] else None for number, one in enumerate(spec.each_layer)])


def _gpt2(config: Config, length: int) -> DecoderSpec:
    head_dim = config.n_embd // config.n_head
    scale, shrinks = head_dim**-0.5 if config.scale_attn_weights else 1.0, config.scale_attn_by_inverse_layer_idx
    names = TensorNames(
        roots=("transformer.", ""),
        embedding="wte",
        positions="wpe",
        final_norm="ln_f",
        layer="h.{}.",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        mlp_in=("mlp.c_fc",),
        mlp_out="mlp.c_proj",
        transposed=True,
    )
    return DecoderSpec(
        **dataclasses.asdict(model_spec(config.model_type, config)),
        names=names,
        each_layer=tuple(LayerSpec(None, scale / (1 + layer * shrinks)) for layer in range(config.n_layer)),
        intermediate=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        norm_eps=config.layer_norm_epsilon,
        activation=_activation(config, "activation_function"),
        tied_embeddings=config.tie_word_embeddings,
        gated=False,
        layer_norms=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


class Family(NamedTuple):
    options: options.FamilyOptions
    spec: Callable[[Config, int], DecoderSpec]  # for texts of up to that many tokens


FAMILIES = {
    "llama": Family(options.LLAMA, _llama),
    "mistral": Family(options.MISTRAL, _mistral),
    "ministral": Family(
        options.MINISTRAL, lambda config, length: _with_windows_by_type(_plain(config, length), config)
    ),
    "mixtral": Family(options.MIXTRAL, _mixtral),
    "qwen2": Family(options.QWEN2, _qwen2),
    "qwen3": Family(options.QWEN3, _qwen3),
    "qwen3_moe": Family(options.QWEN3_MOE, _qwen3_moe),
    "gemma2": Family(options.GEMMA2, _gemma2),
    "gemma3_text": Family(options.GEMMA3, _gemma3_text),
    "phi3": Family(options.PHI3, _phi3),
    "smollm3": Family(options.SMOLLM3, _smollm3),
    "gpt2": Family(options.GPT2, _gpt2),
}


def is_native(fields: dict[str, Any]) -> bool:
    return fields.get("model_type") in (*FAMILIES, "gemma3")


def text_config(fields: dict[str, Any]) -> Config:
    """Of a native family."""
    if (family := fields["model_type"]) == "gemma3":
        family, fields = "gemma3_text", fields.get("text_config") or {}
    return FAMILIES[family].options.read(family, fields)


def decoder_spec(fields: dict[str, Any], length: int | None = None) -> DecoderSpec:
    """For texts of up to `length` tokens, or the config's limit. Raises `Unsupported` for what the decoder lacks."""
    if not is_native(fields):
        raise Unsupported(f"the decoder lacks the family {fields.get('model_type')}")
    spec = _text_spec(config := text_config(fields), length or config.max_position_embeddings)
    if fields["model_type"] != "gemma3":
        return spec
    # The larger sizes of Gemma 3 come with a vision tower, which text does not need.
    roots, heads = ("language_model.model.", "model.language_model."), ("language_model.lm_head", "lm_head")
    if spec.logit_cap:
        raise Unsupported("the decoder does not implement final_logit_softcapping beside a vision tower")
    return replace(_with_names(spec, roots=roots, heads=heads), tied_embeddings=fields.get("tie_word_embeddings", True))


def _text_spec(config: Config, length: int) -> DecoderSpec:
    spec = FAMILIES[config.model_type].spec(config, length)
    if unread := config.unread():
        raise Unsupported(f"the decoder does not implement {', '.join(f'{k}={v!r}' for k, v in unread.items())}")
    check_counts(spec, "intermediate", "heads", "kv_heads", "head_dim")
    if spec.heads % spec.kv_heads:
        raise ValueError(f"{spec.heads} heads cannot share {spec.kv_heads} key heads")
    for layer in spec.each_layer:
        if layer.routing and not 1 <= layer.routing.chosen <= layer.routing.experts:
            raise ValueError(f"a token cannot choose {layer.routing.chosen} of {layer.routing.experts} experts")
        if min(layer.window, spec.attention_cap, spec.logit_cap) < 0:
            raise ValueError("a sliding window or a soft cap is negative")
    return spec


def _activation(config: Config, option: str) -> Activation:
    if (name := getattr(config, option)) not in _ACTIVATIONS:
        raise Unsupported(f"the decoder does not implement {option}={name!r}")
    return _ACTIVATIONS[name]


def _with_names(spec: DecoderSpec, **names: Any) -> DecoderSpec:
    return replace(spec, names=spec.names._replace(**names))


def _with_layers(spec: DecoderSpec, **columns: Iterable[Any]) -> DecoderSpec:
    """Each keyword is a field of `LayerSpec`, with a value for each layer."""
    layers = spec.each_layer
    for field, values in columns.items():
        layers = tuple(layer._replace(**{field: value}) for layer, value in zip(layers, values, strict=True))
    return replace(spec, each_layer=layers)


def _with_attention_bias(spec: DecoderSpec, config: Config) -> DecoderSpec:
    return replace(spec, qkv_bias=config.attention_bias, attention_out_bias=config.attention_bias)


def _with_one_window(spec: DecoderSpec, config: Config) -> DecoderSpec:
    return _with_layers(spec, window=[config.sliding_window or 0] * spec.layers)


def _with_windows_by_type(spec: DecoderSpec, config: Config) -> DecoderSpec:
    windows = {"full_attention": 0, "sliding_attention": config.sliding_window or 0}
    if unknown := set(config.layer_types) - set(windows):
        raise Unsupported(f"the decoder does not implement the layer type {min(unknown)}")
    return _with_layers(spec, window=[windows[kind] for kind in config.layer_types])
