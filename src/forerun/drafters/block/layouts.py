"""Reads a block drafter's config, in any of the layouts that docs/heads.md lists.

A wrong reading changes no text and shows only as poor acceptance, so whatever is not understood is refused.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from forerun.drafters.heads.files import HeadFiles
from forerun.errors import DrafterError
from forerun.loader.families import decoder_spec
from forerun.loader.spec import DecoderSpec, ModelSpec
from forerun.models import Tap

_SPECULATORS = ("dflash", "dspark", "dflash2")
_TRANSFORMERS = "muse_glimmer_assistant"
_TRANSFORMERS_DEFAULTS = {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "sliding_window": 2048, "mask_token_id": 201818}
_OF_THE_LAYER = ("attention_bias", "hidden_act", "max_position_embeddings", "rms_norm_eps")
_OF_ROPE = ("rope_parameters", "rope_scaling", "rope_theta")
_RENAMED = {"encoder.fc.": "fc.", "encoder.output_norm_enc.": "hidden_norm.", "logit_head.": ""}


class Layout(NamedTuple):
    spec: DecoderSpec
    options: dict[str, Any]  # wherever the layout keeps them
    taps: tuple[Tap, ...]
    block: int  # rows: the anchor, and then mask tokens
    mask_token: int
    first_draft_row: int  # the row that drafts the token after the anchor: 0 if that is the anchor's own, or else 1
    made_for: str | None


def read_layout(files: HeadFiles, target: ModelSpec) -> Layout:
    config, kind = files.config, files.config.get("speculators_model_type")
    options = config | files.setting("dflash_config", {})
    files.drop_prefix("model.")
    for theirs, ours in _RENAMED.items():
        files.rename(theirs, ours)
    _check_kind(files, options)
    if config.get("model_type") == _TRANSFORMERS:
        options = (
            _TRANSFORMERS_DEFAULTS | {"layer_types": ["sliding_attention"] * files.count(r"layers\.{}\.")} | options
        )
    fields = files.setting("transformer_layer_config", {}) if kind else options
    spec = _layer_spec(files, fields, options, target.vocabulary)
    block, mask = files.setting("block_size", 8 if kind else 16, options), options.get("mask_token_id")
    mask = mask if mask is None else files.setting("mask_token_id", 0, options)
    if mask is None or mask >= target.vocabulary:
        raise DrafterError(f"{files.name} has mask_token_id={mask!r}; the target's ids are below {target.vocabulary}")
    first_draft_row = int(not _anchor_drafts(files, options, block))
    if not first_draft_row < block <= 64:
        raise DrafterError(f"{files.name} has block_size={block}; it must be from {first_draft_row + 1} to 64")
    made_for = config.get("speculators_config", {}).get("verifier", {}).get("name_or_path")
    return Layout(
        spec, options, _taps(files, options, spec.layers, target.layers), block, mask, first_draft_row, made_for
    )


def _check_kind(files: HeadFiles, options: dict[str, Any]) -> None:
    known = {
        "speculators_model_type": _SPECULATORS,
        "projector_type": ("dspark",),
        "markov_head_type": ("vanilla",),
        "hidden_activation": ("silu",),  # Gemma's key, whose layers differ in more than that
    }
    for key, values in known.items():
        if options.get(key) not in (None, *values):
            raise DrafterError(f"{files.name} has {key}={options[key]!r}, and only {', '.join(values)} can be run")
    if not (files.has("fc.weight") and files.has("hidden_norm.weight")):
        raise DrafterError(f"{files.name} is no DFlash or DSpark drafter: it lacks fc.weight or hidden_norm.weight")
    if "Gemma4DSparkModel" in files.setting("architectures", []):
        raise DrafterError(f"{files.name} is a Gemma4DSparkModel, and only drafters with Qwen3's layers can be run")


def _layer_spec(files: HeadFiles, fields: dict[str, Any], options: dict[str, Any], vocabulary: int) -> DecoderSpec:
    """Sizes come from the tensors, since some configs are copies of the target's."""
    [dim], (queries, hidden), (keys, _), (inner, _) = (
        files.shape(f"layers.0.{module}.weight")
        for module in ("self_attn.q_norm", "self_attn.q_proj", "self_attn.k_proj", "mlp.up_proj")
    )
    given = {name: fields[name] for name in (*_OF_THE_LAYER, *_OF_ROPE) if fields.get(name) is not None}
    if "rope_parameters" in given:  # Qwen3's layer turns whole heads, with one position for each token
        rope = given["rope_parameters"].items()
        given["rope_parameters"] = {key: value for key, value in rope if not key.startswith(("partial", "mrope"))}
    given |= {"model_type": "qwen3", "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": inner}
    given |= {"head_dim": dim, "num_attention_heads": queries // dim, "num_key_value_heads": keys // dim}
    spec = decoder_spec(given | {"num_hidden_layers": files.count(r"layers\.{}\.")})

    types = [*files.setting("layer_types", [], fields), *[None] * spec.layers]
    window = files.setting("sliding_window", 0, fields) * files.setting("use_sliding_window", True, fields)
    window = files.setting("swa_window_size", window, options)
    all_slide = files.setting("use_swa", False, options) and "sliding_attention" not in types
    if options.get("model_type") == _TRANSFORMERS:
        window += bool(window)  # its mask counts the distance, and not the positions
    each_layer = []
    for layer, kind in zip(spec.each_layer, types, strict=False):
        slides = kind == "sliding_attention"
        # RoPE is relative, so a window lets it go on past the length that it knows.
        sight = {
            "window": (slides or all_slide) * window or spec.max_positions,
            "causal": _is_causal(files, options, slides),
        }
        each_layer.append(layer._replace(**sight))
    return replace(spec, each_layer=tuple(each_layer))


def _is_causal(files: HeadFiles, options: dict[str, Any], slides: bool) -> Any:
    if kind := options.get("speculators_model_type"):
        is_causal = slides and not files.setting("sliding_window_non_causal", kind == "dflash2")
    else:
        is_causal = slides and options.get("model_type") != _TRANSFORMERS
    for key in ("causal", "dflash_query_causal", "is_causal"):
        is_causal = files.setting(key, is_causal, options)
    return is_causal


def _anchor_drafts(files: HeadFiles, options: dict[str, Any], block: int) -> bool:
    if "speculators_model_type" in options:  # older files lack the key, and only their count of draft tokens tells
        methods = options.get("speculators_config", {}).get("proposal_methods") or [{}]
        usual = methods[0].get("speculative_tokens") == block
    else:
        is_dspark = any("DSpark" in name for name in files.setting("architectures", []))
        usual = is_dspark or options.get("projector_type") == "dspark"
    usual = not files.setting("dspark_bonus_anchor", not usual, options)
    return bool(files.setting("sample_from_anchor", usual, options))


def _taps(files: HeadFiles, options: dict[str, Any], own_layers: int, layers: int) -> tuple[Tap, ...]:
    if "speculators_model_type" in options:
        entering = files.setting("aux_hidden_state_layer_ids", []) or [2, layers // 2, layers - 3]
    else:  # these name the layer that a state leaves
        spread = [round(1 + number * (layers - 4) / max(own_layers - 1, 1)) for number in range(own_layers)]
        leaving = files.setting("target_layer_ids", spread if own_layers > 1 else [layers // 2], options)
        entering = [layer + 1 for layer in leaving]
    if not all(type(layer) is int and 0 <= layer <= layers for layer in entering):
        raise DrafterError(f"{files.name} reads what enters layers {entering}, and the target has {layers}")
    # Of transformers' hidden states, the last is after the final norm.
    return tuple(Tap(layer, layer == layers and "speculators_model_type" not in options) for layer in entering)
