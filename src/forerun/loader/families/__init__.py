"""Each family that the decoder runs, as its differences from the plainest one."""

from dataclasses import replace

from forerun.loader.families import (
    deepseek,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    phi3,
    qwen,
    qwen3_5,
)
from forerun.loader.families.base import Family, Fields, Multimodal, with_names
from forerun.loader.families.config import Config, check_counts
from forerun.loader.spec import DecoderSpec, Unsupported

_MODULES = llama, mistral, qwen, qwen3_5, gemma, gemma4, gpt_oss, deepseek, lfm2, granite, phi3, gpt2
FAMILIES: dict[str, Family] = {name: family for module in _MODULES for name, family in module.FAMILIES.items()}
MULTIMODAL: dict[str, Multimodal] = {
    name: one for module in _MODULES for name, one in getattr(module, "MULTIMODAL", {}).items()
}


def is_native(fields: Fields) -> bool:
    return _text_model(fields)[0] in tuple(FAMILIES)


def text_config(fields: Fields) -> Config:
    """Of a native family."""
    family, text = _text_model(fields)
    return FAMILIES[family].read(family, text)


def decoder_spec(fields: Fields, length: int | None = None) -> DecoderSpec:
    """For texts of up to `length` tokens, or the config's limit. Raises `Unsupported` for what the decoder lacks."""
    if not is_native(fields):
        raise Unsupported(f"the decoder lacks the family {_text_model(fields)[0]}")
    config = text_config(fields)
    spec = FAMILIES[config.model_type].spec(config, length or config.max_position_embeddings)
    if unread := config.unread():
        raise Unsupported(f"the decoder does not implement {', '.join(f'{k}={v!r}' for k, v in unread.items())}")
    _check(spec)
    if not (outer := MULTIMODAL.get(fields["model_type"])):
        return spec
    if spec.logit_cap and fields["model_type"] == "gemma3":
        raise Unsupported("the decoder does not implement final_logit_softcapping beside a vision tower")
    # A model that is taken to be tied still uses an LM head that its files have.
    tied = fields.get("tie_word_embeddings", outer.ties_embeddings) or _text_model(fields)[1].get("tie_word_embeddings")
    return replace(with_names(spec, roots=outer.roots, heads=outer.heads), tied_embeddings=bool(tied))


def _text_model(fields: Fields) -> tuple[str, Fields]:
    """Its family and its config."""
    if (family := fields.get("model_type", "")) not in tuple(MULTIMODAL):
        return family, fields
    families, text = MULTIMODAL[family].families, fields.get("text_config")
    text = (MULTIMODAL[family].usual_text_config if text is None else text) or {}
    inner = text.get("model_type", families[0]) if families[1:] and isinstance(text, dict) else families[0]
    return inner if inner in families else f"{family} with {inner}", text


def _check(spec: DecoderSpec) -> None:
    for number, layer in enumerate(spec.each_layer):
        check_counts(own := spec.of_layer(number), "intermediate", "heads", "kv_heads", "head_dim")
        if own.heads % own.kv_heads:
            raise ValueError(f"{own.heads} heads cannot share {own.kv_heads} key heads")
        if min(layer.window, spec.attention_cap, spec.logit_cap) < 0 or not layer.attention_scale > 0:
            raise ValueError("a sliding window, a soft cap or the scale of attention is negative")
    for mixture in spec.mixtures:
        check_counts(mixture, "intermediate")
        experts, chosen, _, _, groups, chosen_groups, *_ = mixture.routing
        if not 1 <= chosen <= experts:
            raise ValueError(f"a token cannot choose {chosen} of {experts} experts")
        if not 1 <= chosen_groups <= groups or experts % groups or chosen > chosen_groups * experts // groups:
            raise ValueError(f"{chosen} of {experts} experts cannot come from {chosen_groups} of {groups} equal groups")
    if state := spec.state:
        if any(layer.mixer == "gated_delta_net" for layer in spec.each_layer):
            check_counts(state, "heads", "key_heads", "key_dim", "value_dim")
        if state.heads % max(state.key_heads, 1):
            raise ValueError(f"{state.heads} linear heads cannot share {state.key_heads} key heads")
        if not 2 <= state.taps <= 64:
            raise Unsupported(f"the decoder does not implement a convolution of {state.taps} taps")
    if spec.query_scaling and spec.query_scaling[1] < 1:
        raise ValueError("original_max_position_embeddings is not positive")
