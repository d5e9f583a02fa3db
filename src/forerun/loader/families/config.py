"""Reads a native family's config.json, and keeps track of the options that nobody has read."""

import re
from collections.abc import Mapping
from typing import Any

from forerun.loader.families.rope import short_positions, stretched_positions
from forerun.loader.spec import ModelSpec

_UNLIMITED_POSITIONS = 2**17  # for a model that names no limit
_LENGTH_NAMES = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length", "max_target_positions")

# The options that may be null, with their types. Any other has the type of its default.
_NULLABLE: dict[str, type] = {
    **dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size", "q_lora_rank"), int),
    **dict.fromkeys(("head_dim", "num_key_value_heads", "sliding_window", "n_inner"), int),
    **dict.fromkeys(("layer_types", "mlp_only_layers", "no_rope_layers", "full_attn_idxs", "mlp_layer_types"), list),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "block_ffn_dim_multiplier"), float),
    **dict.fromkeys(("rope_parameters", "per_layer_config"), dict),
    **dict.fromkeys(("tie_word_embeddings", "is_causal"), bool),
}
# Far above any real model's. Reading a config takes time and memory in proportion to these, before any weight does.
_MOST = {
    re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers"): 2**12,
    re.compile(r"(num|n)_(\w+_)?(heads?|labels)|(\w+_)?(head|rotary)_(dim|size)"): 2**16,
    re.compile(r"(num|n)_(\w+_)?experts|hidden_size|n_embd|d_model"): 2**20,
    re.compile(r"sliding_window"): 2**31 - 1,
    re.compile(r"\w+_(size|dim|rank)|n_inner"): 2**48,
}
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


class Config:
    """Each option is an attribute. One that is set and never read is then noticed, and not ignored."""

    def __init__(self, model_type: str, fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        """`defaults` has every option that bears on what the family computes. As in transformers, no other counts."""
        check_sizes(fields)
        self.model_type, self._defaults = model_type, defaults
        self._values = {name: _checked(name, fields.get(name, usual), usual) for name, usual in defaults.items()}
        self._read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(f"a {self.model_type} config has no option {name}")
        self._read.add(name)
        return self._values[name]

    def replace(self, **values: Any) -> None:
        """For options that follow from others."""
        self._values |= values
        self._read.update(values)

    def ignore(self, *names: str) -> None:
        """For options that change nothing, given the others."""
        self._read.update(names)

    def unread(self) -> dict[str, Any]:
        """Those that are set to something other than their default."""
        return {
            name: value
            for name, value in self._values.items()
            if name not in self._read and value != self._defaults[name] and (value or self._defaults[name])
        }


def check_sizes(fields: Mapping[str, Any]) -> None:
    """Of any family, and of the configs within it."""
    pending: list[Any] = [fields]
    while pending:
        for name, value in pending.pop().items():
            if isinstance(value, dict):
                pending.append(value)
            elif isinstance(value, int | float) and value > min(_MOST.values()):
                most = next((most for names, most in _MOST.items() if names.fullmatch(f"{name!s:.80}")), value)
                if value > most:
                    raise ValueError(f"{name} is {value!r:.60}, and may be at most {most}")


def _checked(name: str, value: Any, default: Any) -> Any:
    if name == "use_bidirectional_attention":  # a flag in one family, and a word in another
        return value
    kind = _NULLABLE.get(name, type(default))
    if kind is int and isinstance(value, float) and value.is_integer():  # some tools write 12 as 12.0
        return int(value)
    if type(value) is kind or (kind, type(value)) == (float, int) or (value is None and name in _NULLABLE):
        return value
    raise ValueError(f"{name} is {value!r:.60}, and must be {_KINDS[kind]}")


def model_spec(family: str, text: Any) -> ModelSpec:
    """`text` is a `Config`, or transformers' config of the text model."""
    lengths = (getattr(text, name, None) for name in _LENGTH_NAMES)
    positions = next((length for length in lengths if length is not None and length != -1), _UNLIMITED_POSITIONS)
    spec = ModelSpec(
        family=family,
        vocabulary=text.vocab_size,
        max_positions=positions,
        stretched_positions=stretched_positions(text, positions),
        short_positions=short_positions(text, positions),
        layers=getattr(text, "decoder_layers", None) or text.num_hidden_layers,
        hidden=text.hidden_size,
    )
    check_counts(spec, "vocabulary", "max_positions", "layers", "hidden")
    return spec


def check_counts(spec: object, *names: str) -> None:
    for name in names:
        if getattr(spec, name) < 1:
            raise ValueError(f"its count of {name} is {getattr(spec, name)}")
