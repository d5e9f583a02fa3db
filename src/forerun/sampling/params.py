"""What a request asks for."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forerun.errors import OptionError, check_flag, check_integer, check_number
from forerun.structured.checks import check_pattern, check_schema
from forerun.utils.options import check_options, option

MAX_LOGPROBS = 20
VERIFY_RULES = ("match", "rejection", "rejection-replacement")
STRUCTURES = ("json_schema", "regex", "choice", "grammar")  # a request has at most one
# Those for which a model can have a default.
PRESET_FIELDS = (
    *("max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "thinking_token_budget"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "repeat_last_n"),
)


def _check_stop(name: str, value: object) -> tuple[str, ...]:
    strings = (value,) if isinstance(value, str) else tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(string, str) and string for string in strings):
        raise OptionError(f"{name} must be a string or a list of strings, none of them empty, not {value!r}")
    return tuple(map(str, strings))


def _check_choices(name: str, value: object) -> tuple[str, ...]:
    texts = () if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not texts:
        raise OptionError(f"{name} must be a list of one or more strings, not {value!r}")
    check_pattern(name, "".join(check_pattern(f"each {name}", text) for text in texts))
    return texts


def _check_ids(name: str, value: object) -> tuple[int, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise OptionError(f"{name} must be a list of token ids, not {value!r}")
    tokens = tuple(value)
    return tokens if _are_ids(tokens) else tuple(check_integer(f"each of {name}", token, 0) for token in tokens)


def _are_ids(tokens: Collection[Any]) -> bool:
    """As a check leaves them. Each `replace` checks them again, and they may be a whole vocabulary."""
    return set(map(type, tokens)) == {int} and min(tokens) >= 0


def _check_bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise OptionError(f"{name} must map token ids to numbers, not {value!r}")
    if _are_ids(value) and all(
        type(bias) is float and (abs(bias) <= 100 or bias == -math.inf) for bias in value.values()
    ):
        return dict(value)
    checked = {}
    for key, bias in value.items():
        token = (
            int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        )  # JSON's keys are strings
        checked[check_integer(f"each key of {name}", token, 0)] = (
            -math.inf if bias == -math.inf else check_number(f"each value of {name}", bias, -100, 100)
        )
    return checked


def _check_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise OptionError(f"{name} must be text, not {type(value).__name__}")
    return value


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. The names are vLLM's; `None` takes the model's generation config."""

    n: int = option(1, "How many replies.", check_integer, least=1, most=4096)
    max_tokens: int | None = option(None, "The most tokens in a reply.", check_integer, least=1)
    min_tokens: int | None = option(None, "No stop before this many tokens.", check_integer, least=0)
    temperature: float | None = option(
        None, "0 is greedy. By default, the model's own setting.", check_number, least=0, most=1000
    )
    top_k: int | None = option(None, "Sample from this many likeliest tokens.", check_integer, least=-1, most=2**31 - 1)
    top_p: float | None = option(
        None, "Sample from the likeliest tokens with this much probability.", check_number, least=0, most=1, above=True
    )
    min_p: float | None = option(
        None, "Drop tokens below this share of the best one's probability.", check_number, least=0, most=1
    )
    seed: int | None = option(None, "The same seed gives the same text, with any drafter.", check_integer)
    stop: str | Sequence[str] | None = option(None, "End the reply before this text.", _check_stop)
    stop_token_ids: Sequence[int] | None = option(None, "End the reply at this token.", _check_ids)
    ignore_eos: bool = option(False, "Go on past the model's end token.", check_flag)
    repetition_penalty: float | None = option(
        None, "Above 1, discourages tokens seen so far.", check_number, least=0.001, most=1000
    )
    presence_penalty: float | None = option(
        None, "Lowers the logit of each token in the reply.", check_number, least=-2, most=2
    )
    frequency_penalty: float | None = option(
        None, "The same, once for each time it occurs.", check_number, least=-2, most=2
    )
    repeat_last_n: int | None = option(
        None,
        "The penalties look at only this many last tokens. -1 is no limit.",
        check_integer,
        least=-1,
        most=2**31 - 1,
    )
    logit_bias: Mapping[int, float] | None = option(None, "Add to a token's logit.", _check_bias)
    logprobs: int | None = option(
        None, "Give each token's logprob, and those of this many more.", check_integer, least=0, most=MAX_LOGPROBS
    )
    prediction: str | None = option(None, "Text that the reply is expected to resemble.", _check_text)
    json_schema: Any = option(None, "A JSON Schema that the reply must fit.", check_schema)
    regex: str | None = option(None, "A pattern that the whole reply must match.", check_pattern)
    choice: Sequence[str] | None = option(None, "A text that the reply may be.", _check_choices)
    grammar: str | None = option(None, "A grammar in GBNF that the whole reply must fit.", check_pattern)
    thinking_token_budget: int | None = option(
        None, "End the model's reasoning after this many tokens. -1 is no limit.", check_integer, least=-1
    )
    cache_salt: str | None = option(None, "Keeps this text apart from other salts' and the corpus.", check_pattern)
    speculate: bool = option(True, "Whether to use the drafter.", check_flag)

    def __post_init__(self) -> None:
        check_options(self)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise OptionError(f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})")
        if len(forms := [name for name in STRUCTURES if getattr(self, name) is not None]) > 1:
            raise OptionError(f"give only one of {' and '.join(forms)}")
