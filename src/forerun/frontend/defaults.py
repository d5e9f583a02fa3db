"""What a model brings to each request: its generation config, and its vocabulary in the forms that masks need."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

from forerun.errors import ModelError, OptionError
from forerun.loader import Checkpoint
from forerun.sampling import SamplingParams
from forerun.structured.grammar import Vocabulary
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
    """What the model's generation config says about parameters that a request leaves unset."""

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

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._model.tokenizer, self._model.spec.vocabulary, self.end_tokens)

    @cached_property
    def token_bytes(self) -> TokenBytes:
        return TokenBytes(self._model)

    def fill(self, params: SamplingParams) -> SamplingParams:
        unset: dict[str, Any] = {
            name: getattr(self._params, name) for name in _CONFIG_NAMES if getattr(params, name) is None
        }
        if "temperature" in unset:
            # A filter would do nothing under greedy decoding, so setting one asks for sampling.
            samples = self._samples or (params.top_k or 0) > 0 or (params.top_p or 1) < 1 or bool(params.min_p)
            unset["temperature"] = (1.0 if unset["temperature"] is None else unset["temperature"]) if samples else 0.0
        if self._params.logit_bias:
            unset["logit_bias"] = {**self._params.logit_bias, **(params.logit_bias or {})}
        # A default gives way to the length that the request asks for.
        if params.max_tokens is not None and unset.get("min_tokens"):
            unset["min_tokens"] = min(unset["min_tokens"], params.max_tokens)
        if params.min_tokens is not None and unset.get("max_tokens"):
            unset["max_tokens"] = max(unset["max_tokens"], params.min_tokens)
        return replace(params, **unset)
