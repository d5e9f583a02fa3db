"""What a family declares, and the parts that most are made of."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from forerun.loader.families.config import Config, model_spec
from forerun.loader.families.rope import read_rope, rope_parameters
from forerun.loader.spec import DecoderSpec, LayerSpec, MixerName, Rope, TensorNames, Unsupported
from forerun.ops import Activation, StateShape

Fields = dict[str, Any]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
LLAVA_ROOTS, LLAVA_HEADS = ("language_model.model.", "model.language_model."), ("language_model.lm_head", "lm_head")
OF_ANY_CONFIG: Fields = {"is_causal": True, "per_layer_config": None}
LLAMA_LIKE: Fields = {
    **OF_ANY_CONFIG,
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
SILU = LLAMA_LIKE | {"hidden_act": "silu"}


class Family(NamedTuple):
    spec: Callable[[Config, int], DecoderSpec]  # for texts of up to that many tokens
    defaults: Fields  # the options of its config.json, with transformers' defaults
    derive: Callable[[Config, Fields], None] = lambda config, fields: None  # sets those that follow from others
    rope_theta: float = 10_000.0
    aliases: Mapping[str, str] = {}  # other names of options

    def read(self, model_type: str, fields: Fields) -> Config:
        fields = {**fields, **{name: fields[alias] for alias, name in self.aliases.items() if alias in fields}}
        config = Config(model_type, fields, self.defaults)
        if "rope_parameters" in self.defaults:
            rope = {"rope_parameters": config.rope_parameters or self.defaults["rope_parameters"]}
            kv_heads = config.num_key_value_heads
            config.replace(
                num_key_value_heads=config.num_attention_heads if kv_heads is None else kv_heads,
                rope_parameters=rope_parameters(self.defaults | fields | rope, self.rope_theta),
            )
        self.derive(config, fields)
        return config


class Multimodal(NamedTuple):
    """A checkpoint that holds a text model beside towers for pictures or sound."""

    families: tuple[str, ...]  # that its text_config may have, the usual one first
    ties_embeddings: bool  # unless its config says
    roots: tuple[str, ...] = ("model.language_model.",)
    heads: tuple[str, ...] = ("lm_head",)
    usual_text_config: Fields | None = None  # for a config that has none


def plain_spec(config: Config, length: int, activation: str = "hidden_act", turned_share: float = 1.0) -> DecoderSpec:
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    # Without a rope_type of its own, the parameters are listed by type of layer.
    kinds = [None] * config.num_hidden_layers if "rope_type" in config.rope_parameters else config.layer_types
    turned = int(head_dim * turned_share)
    ropes = {kind: read_rope(config, head_dim, turned, length, kind) for kind in set(kinds) - {"conv"}}
    return DecoderSpec(
        **dataclasses.asdict(model_spec(config.model_type, config)),
        names=TensorNames(),
        each_layer=tuple(LayerSpec(ropes.get(kind), head_dim**-0.5) for kind in kinds),
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        activation=read_activation(config, activation),
        tied_embeddings=config.tie_word_embeddings,
    )


def read_activation(config: Config, option: str) -> Activation:
    if (name := getattr(config, option)) not in _ACTIVATIONS:
        raise Unsupported(f"the decoder does not implement {option}={name!r}")
    return _ACTIVATIONS[name]


def with_mrope(spec: DecoderSpec, config: Config, usual: tuple[int, ...]) -> DecoderSpec:
    """A token of a picture has three positions. The frequencies take them in turn, until the sections are used up."""
    _, *sections = config.rope_parameters.get("mrope_section", usual)

    def axes(rope: Rope) -> tuple[int, ...]:
        return tuple(at % 3 if at % 3 and at < 3 * sections[at % 3 - 1] else 0 for at in range(len(rope.frequencies)))

    return with_layers(spec, rope=[one.rope and one.rope._replace(axes=axes(one.rope)) for one in spec.each_layer])


def with_names(spec: DecoderSpec, **names: Any) -> DecoderSpec:
    return replace(spec, names=spec.names._replace(**names))


def with_layers(spec: DecoderSpec, **columns: Iterable[Any]) -> DecoderSpec:
    """Each keyword is a field of `LayerSpec`, with a value for each layer."""
    layers = spec.each_layer
    for field, values in columns.items():
        layers = tuple(layer._replace(**{field: value}) for layer, value in zip(layers, values, strict=True))
    return replace(spec, each_layer=layers)


def with_attention_bias(spec: DecoderSpec, config: Config) -> DecoderSpec:
    return replace(spec, qkv_bias=config.attention_bias, attention_out_bias=config.attention_bias)


def with_one_window(spec: DecoderSpec, config: Config) -> DecoderSpec:
    return with_layers(spec, window=[config.sliding_window or 0] * spec.layers)


def with_windows_by_type(spec: DecoderSpec, config: Config) -> DecoderSpec:
    windows = {"full_attention": 0, "sliding_attention": config.sliding_window or 0}
    if unknown := set(config.layer_types) - set(windows):
        raise Unsupported(f"the decoder does not implement the layer type {min(unknown)}")
    return with_layers(spec, window=[windows[kind] for kind in config.layer_types])


def with_recurrent_layers(
    spec: DecoderSpec, config: Config, layer_type: str, mixer: MixerName, shape: StateShape, *other_types: str
) -> DecoderSpec:
    if unknown := set(config.layer_types) - {"full_attention", layer_type, *other_types}:
        raise Unsupported(f"the decoder does not implement the layer type {min(unknown)}")
    recurrent, count = LayerSpec(None, 1.0, mixer=mixer), config.layer_types.count(layer_type)
    pairs = zip(config.layer_types, spec.each_layer, strict=True)
    each_layer = tuple(recurrent if kind == layer_type else layer for kind, layer in pairs)
    return replace(spec, each_layer=each_layer, state=shape._replace(layers=count) if count else None)


def set_layer_types(config: Config, is_other: Iterable[bool], other: str = "sliding_attention") -> None:
    types = config.layer_types
    if types is None:
        types = [other if one else "full_attention" for one in is_other]
    if len(types) != config.num_hidden_layers:
        raise ValueError(f"it has {config.num_hidden_layers} layers, and {len(types)} layer_types")
    config.replace(layer_types=["full_attention" if kind == "attention" else kind for kind in types])
