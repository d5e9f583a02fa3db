"""What a model brings to each request: its defaults, and its vocabulary in the forms that masks need."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from forerun.errors import ModelError, OptionError
from forerun.loader import Checkpoint, Preset
from forerun.sampling import SamplingParams
from forerun.sampling.params import PRESET_FIELDS
from forerun.structured.allowance import uncounted
from forerun.structured.grammar import Vocabulary
from forerun.text.repairs import INSTRUCTING
from forerun.text.token_bytes import TokenBytes
from forerun.utils.log import notice

# The generation config's name for each parameter that it can give.
_CONFIG_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "stop": "stop_strings",
}
# Settings that Forerun has no counterpart for, each with the value at which it does nothing.
_UNSUPPORTED = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": None,
    "typical_p": 1,
}


class ModelDefaults:
    """What the model's generation config and its presets say about all that a request leaves unset."""

    def __init__(self, model: Checkpoint) -> None:
        self._model, config = model, model.generation_config
        ends = model.end_tokens
        given: dict[str, Any] = {name: config.get(theirs) for name, theirs in _CONFIG_NAMES.items()}
        try:
            # As in transformers, an id beyond the vocabulary does nothing.
            banned = [token for token in config.get("suppress_tokens") or () if token < model.spec.vocabulary]
            self._params = SamplingParams(stop_token_ids=ends, logit_bias=dict.fromkeys(banned, -math.inf), **given)
        except (OptionError, TypeError) as error:
            raise ModelError(f"the generation config of {model.name} is invalid: {error}") from error
        self._samples = bool(config.get("do_sample"))
        self.end_tokens = frozenset(ends)
        if unsupported := [name for name, idle in _UNSUPPORTED.items() if config.get(name) not in (None, idle, [])]:
            notice(f"the generation config of {model.name} sets {', '.join(unsupported)}, which Forerun does not apply")
        self.system: str | None = None
        self.reasoning_effort: str | None = None
        self.examples: list[dict[str, Any]] = []
        self.apply(model.preset)

    def apply(self, preset: Preset) -> None:
        """Over what it has so far."""
        self._params = replace(self._params, **_giving_way(vars(self._params), preset.sampling) | dict(preset.sampling))
        self._samples |= "temperature" in preset.sampling or _has_filter(SamplingParams(**preset.sampling))
        self.system = self.system if preset.system is None else preset.system
        self.reasoning_effort = preset.reasoning_effort or self.reasoning_effort
        self.examples += preset.messages

    @property
    def thinking_token_budget(self) -> int | None:
        return self._params.thinking_token_budget

    def conversation(self, messages: list[Any], is_whole: bool) -> list[Any]:
        """After the default system message, unless it begins with its own. Only a whole one gets the examples."""
        own = list(itertools.takewhile(lambda one: one.get("role") in INSTRUCTING, messages))
        system = own or ([{"role": "system", "content": self.system}] if self.system else [])
        return [*system, *(self.examples if is_whole else ()), *messages[len(own) :]]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        with uncounted():
            return Vocabulary(self._model.tokenizer, self._model.spec.vocabulary, self.end_tokens)

    @cached_property
    def token_bytes(self) -> TokenBytes:
        with uncounted():
            return TokenBytes(self._model)

    def fill(self, params: SamplingParams) -> SamplingParams:
        """But for the thinking budget, which only a chat gets."""
        names = (name for name in PRESET_FIELDS if getattr(params, name) is None and name != "thinking_token_budget")
        unset: dict[str, Any] = {name: getattr(self._params, name) for name in names}
        if "temperature" in unset:
            samples = self._samples or _has_filter(params)
            unset["temperature"] = (1.0 if unset["temperature"] is None else unset["temperature"]) if samples else 0.0
        if self._params.logit_bias:
            unset["logit_bias"] = {**self._params.logit_bias, **(params.logit_bias or {})}
        return replace(params, **unset | _giving_way(unset, vars(params)))


def _has_filter(params: SamplingParams) -> bool:
    """A filter would do nothing under greedy decoding, so setting one asks for sampling."""
    return (params.top_k or 0) > 0 or (params.top_p or 1) < 1 or bool(params.min_p)


def _giving_way(defaults: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """The changes to a default length that another length asks for."""
    if asked.get("max_tokens") and defaults.get("min_tokens"):
        return {"min_tokens": min(defaults["min_tokens"], asked["max_tokens"])}
    if asked.get("min_tokens") and defaults.get("max_tokens"):
        return {"max_tokens": max(defaults["max_tokens"], asked["min_tokens"])}
    return {}
