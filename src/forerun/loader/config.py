"""Reads a transformers config, and keeps track of the options that nobody has read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from forerun.loader.rope import stretched_positions
from forerun.loader.spec import ModelSpec

_UNLIMITED_POSITIONS = 2**17  # for a model that names no limit
_LENGTH_NAMES = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length", "max_target_positions")

# Options for training, for other tasks or for generation, and those that the config has already folded into others.
_HARMLESS_ENDINGS = ("dropout", "_pdrop", "_token_id")
_HARMLESS = frozenset(
    {
        *(field.name for field in dataclasses.fields(PreTrainedConfig)),
        *("initializer_range", "use_cache", "pretraining_tp", "reorder_and_upcast_attn"),
        *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
        *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
        *("use_sliding_window", "max_window_layers", "no_rope_layer_interval", "original_max_position_embeddings"),
    }
)
# transformers reads these from any config that has them.
_UNDECLARED_DEFAULTS = {"is_causal": True, "per_layer_config": None}


def model_spec(config: PreTrainedConfig) -> ModelSpec:
    text = config.get_text_config(decoder=True)
    lengths = (getattr(text, name, None) for name in _LENGTH_NAMES)
    positions = next((length for length in lengths if length is not None and length != -1), _UNLIMITED_POSITIONS)
    spec = ModelSpec(
        family=config.model_type,
        vocabulary=text.vocab_size,
        max_positions=positions,
        stretched_positions=stretched_positions(text, positions),
        layers=getattr(text, "decoder_layers", None) or text.num_hidden_layers,
        hidden=text.hidden_size,
    )
    check_counts(spec, "vocabulary", "max_positions", "layers", "hidden")
    return spec


def check_counts(spec: object, *names: str) -> None:
    for name in names:
        if getattr(spec, name) < 1:
            raise ValueError(f"its count of {name} is {getattr(spec, name)}")


class Reader:
    """Stands in for a config. An option that a later transformers adds is then noticed, and not ignored."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self._read = {*_HARMLESS, "vocab_size"}
        self.skip("max_position_embeddings", "num_hidden_layers", "hidden_size")  # by `model_spec`

    def __getattr__(self, name: str) -> Any:
        self.skip(name)
        return getattr(self.config, name)

    def skip(self, *names: str) -> None:
        self._read.update(names, (self.config.attribute_map.get(name, name) for name in names))

    def unread(self) -> Mapping[str, Any]:
        """Those that are set to something other than their default."""
        given, usual = self.config.to_dict(), type(self.config)()
        defaults = {field.name: getattr(usual, field.name, None) for field in dataclasses.fields(self.config)}
        return {
            name: given[name]
            for name, default in (defaults | _UNDECLARED_DEFAULTS).items()
            if name not in self._read and not name.endswith(_HARMLESS_ENDINGS)
            if given.get(name, default) != default and (given[name] or default)
        }
