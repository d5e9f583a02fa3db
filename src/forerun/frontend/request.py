"""Makes a sequence from a prompt and its parameters, and a completion from the finished sequence."""

import bisect
import secrets
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from forerun.errors import ModelError, OptionError, PromptLengthError
from forerun.loader import Checkpoint
from forerun.outputs import Chunk, Completion
from forerun.sampling import SamplingParams
from forerun.sequence import Sequence
from forerun.structured.grammar import Grammar, Vocabulary, choice_rule, regex_rule
from forerun.structured.rules import checked_rule, schema_rule
from forerun.structured.sandbox import Sandbox
from forerun.text import Detokenizer, encode_prediction
from forerun.text.prompts import ChatPrompt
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
    "suppress_tokens": None,
    "typical_p": 1,
}


class ModelDefaults:
    """What the model's generation config says about parameters that a request leaves unset."""

    def __init__(self, model: Checkpoint) -> None:
        self._model, config = model, model.generation_config
        ends = model.end_tokens
        given: dict[str, Any] = {name: config.get(theirs) for name, theirs in _CONFIG_NAMES.items()}
        try:
            self._params = SamplingParams(stop_token_ids=ends, **given)
        except OptionError as error:
            raise ModelError(f"the generation config of {model.name} is invalid: {error}") from error
        self._samples = bool(config.get("do_sample"))
        self.end_tokens = frozenset(ends)
        if unsupported := [name for name, idle in _UNSUPPORTED.items() if config.get(name) not in (None, idle, [])]:
            notice(f"the generation config of {model.name} sets {', '.join(unsupported)}, which Forerun does not apply")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._model.tokenizer, self._model.spec.vocabulary, self.end_tokens)

    def fill(self, params: SamplingParams) -> SamplingParams:
        unset: dict[str, Any] = {
            name: getattr(self._params, name) for name in _CONFIG_NAMES if getattr(params, name) is None
        }
        if "temperature" in unset:
            # A filter would do nothing under greedy decoding, so setting one asks for sampling.
            samples = self._samples or (params.top_k or 0) > 0 or (params.top_p or 1) < 1 or bool(params.min_p)
            unset["temperature"] = (1.0 if unset["temperature"] is None else unset["temperature"]) if samples else 0.0
        # A default gives way to the length that the request asks for.
        if params.max_tokens is not None and unset.get("min_tokens"):
            unset["min_tokens"] = min(unset["min_tokens"], params.max_tokens)
        if params.min_tokens is not None and unset.get("max_tokens"):
            unset["max_tokens"] = max(unset["max_tokens"], params.min_tokens)
        return replace(params, **unset)


class RequestOptions(NamedTuple):
    """What the server asks of a reply, beyond its parameters."""

    lark: str | None = None  # a grammar, in place of the parameters' own
    hidden: Collection[int] | None = None  # the tokens that have no text, if not just the special ones
    scores_prompt: bool = False


class RequestState:
    """One reply in the making."""

    def __init__(
        self, model: Checkpoint, prompt: list[int], params: SamplingParams, options: RequestOptions, **arguments: Any
    ) -> None:
        self.detokenizer = text = Detokenizer(
            model.tokenizer, prompt, params.stop or (), params.min_tokens or 0, options.hidden
        )
        self.seq = Sequence(prompt, params, should_stop=text.push, scores_prompt=options.scores_prompt, **arguments)

    def chunk(self, sent_tokens: int, sent_text: int, completion: Completion | None = None) -> Chunk:
        """What is new since that many generated tokens and characters were sent."""
        text = self.detokenizer.text if completion else self.detokenizer.certain_text
        ends = self.detokenizer.token_ends
        pieces, at = [], sent_text
        for token in range(bisect.bisect(ends, sent_text), len(ends)):
            end = len(text) if token == len(ends) - 1 else min(ends[token], len(text))
            if end > at:
                pieces.append((text[at:end], self.seq.sources[token]))
                at = end
        if at < len(text):  # the reply ended within a character
            pieces.append((text[at:], None))
        tokens = self.seq.tokens[self.seq.prompt_length + sent_tokens :]
        return Chunk(text=text[sent_text:], token_ids=tokens, pieces=pieces, completion=completion)

    def completion(self) -> Completion:
        seq = self.seq
        if seq.error:
            raise seq.error
        assert seq.finish_reason
        has_logprobs = seq.params.logprobs is not None
        return Completion(
            text=self.detokenizer.text,
            token_ids=seq.tokens[seq.prompt_length :],
            prompt_token_ids=seq.tokens[: seq.prompt_length],
            token_logprobs=seq.token_logprobs if has_logprobs else None,
            top_logprobs=seq.top_logprobs if has_logprobs else None,
            finish_reason=seq.finish_reason,
            stats=seq.stats,
        )


def answer_rule(params: SamplingParams, sandbox: Sandbox, strict: bool = True) -> str | None:
    """What the parameters say the reply must look like, as the right side of a Lark rule."""
    if params.json_schema is not None:
        return schema_rule("the schema", params.json_schema, sandbox, strict=strict)
    if params.regex is not None:
        return checked_rule("the pattern", regex_rule(params.regex), sandbox)
    return checked_rule("the list of choices", choice_rule(params.choice), sandbox) if params.choice else None


def make_choices(
    model: Checkpoint,
    defaults: ModelDefaults,
    max_length: int,
    prompt: list[int],
    params: object,
    verify: str,
    options: RequestOptions,
) -> list[RequestState]:
    if not isinstance(params, SamplingParams):
        raise OptionError(f"params must be a SamplingParams, not {type(params).__name__}")
    if len(prompt) >= max_length:
        remedy = "shorten it" + (
            ", or raise max_model_len or kv_cache_gb" if max_length < model.spec.max_positions else ""
        )
        raise PromptLengthError(
            f"the prompt has {len(prompt)} tokens and leaves no room within the limit of {max_length}; {remedy}"
        )
    for name in ("stop_token_ids", "logit_bias"):
        if (token := max(getattr(params, name) or [0])) >= model.spec.vocabulary:
            raise OptionError(f"{name} has token id {token}; this model's run from 0 to {model.spec.vocabulary - 1}")
    params = defaults.fill(params)
    end_tokens = frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else defaults.end_tokens)
    seed = secrets.randbits(128) if params.seed is None else params.seed
    prediction = encode_prediction(model, params.prediction)
    return [
        RequestState(
            model,
            prompt,
            params,
            options,
            max_length=max_length,
            end_tokens=end_tokens,
            seed=seed,
            choice=choice,
            verify=verify,
            prediction=prediction,
            grammar=grammar,
            chat=prompt.chat if isinstance(prompt, ChatPrompt) else None,
        )
        for choice, grammar in enumerate(_grammars(defaults, params, options.lark))
    ]


def _grammars(defaults: ModelDefaults, params: SamplingParams, lark: str | None) -> list[Grammar] | list[None]:
    """One for each choice."""
    if lark is None and (rule := answer_rule(params, Sandbox(params.cache_salt))):
        lark = f"start: {rule}"
    if lark is None:
        return [None] * params.n
    if params.ignore_eos:
        raise OptionError("ignore_eos cannot go with a schema, a pattern or tools, which say where a reply ends")
    return defaults.vocabulary.compile(lark, params.n, params.stop_token_ids or (), params.cache_salt)
