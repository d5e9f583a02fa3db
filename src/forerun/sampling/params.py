"""What a request asks for."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forerun.errors import OptionError, check_flag, check_integer, check_number
from forerun.structured.checks import check_pattern, check_schema

MAX_LOGPROBS = 20
VERIFY_RULES = ("match", "rejection", "rejection-replacement")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. The names are vLLM's; `None` takes the model's generation config.

    docs/library.md describes each field.
    """

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prediction: str | None = None
    json_schema: Any = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    cache_salt: str | None = None
    speculate: bool = True

    def __post_init__(self) -> None:
        check_integer("n", self.n, 1, 4096)
        check_flag("ignore_eos", self.ignore_eos)
        check_flag("speculate", self.speculate)
        if not isinstance(self.prediction, str | None):
            raise OptionError(f"prediction must be text, not {type(self.prediction).__name__}")
        for name, check in _CHECKS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(name, value))
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise OptionError(f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})")
        if len(forms := [name for name in ("json_schema", "regex", "choice") if getattr(self, name) is not None]) > 1:
            raise OptionError(f"give only one of {' and '.join(forms)}")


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
    return tuple(check_integer(f"each of {name}", token, 0) for token in value)


def _check_bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise OptionError(f"{name} must map token ids to numbers, not {value!r}")
    checked = {}
    for key, bias in value.items():
        token = (
            int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        )  # JSON's keys are strings
        checked[check_integer(f"each key of {name}", token, 0)] = (
            -math.inf if bias == -math.inf else check_number(f"each value of {name}", bias, -100, 100)
        )
    return checked


_CHECKS: dict[str, Any] = {
    "max_tokens": lambda name, value: check_integer(name, value, 1),
    "min_tokens": lambda name, value: check_integer(name, value, 0),
    "temperature": lambda name, value: check_number(name, value, 0, 1000),
    "top_k": lambda name, value: check_integer(name, value, -1, 2**31 - 1),
    "top_p": lambda name, value: check_number(name, value, 0, 1, above=True),
    "min_p": lambda name, value: check_number(name, value, 0, 1),
    "seed": check_integer,
    "stop": _check_stop,
    "stop_token_ids": _check_ids,
    "repetition_penalty": lambda name, value: check_number(name, value, 0.001, 1000),
    "presence_penalty": lambda name, value: check_number(name, value, -2, 2),
    "frequency_penalty": lambda name, value: check_number(name, value, -2, 2),
    "logit_bias": _check_bias,
    "logprobs": lambda name, value: check_integer(name, value, 0, MAX_LOGPROBS),
    "json_schema": check_schema,
    "regex": check_pattern,
    "choice": _check_choices,
    "cache_salt": check_pattern,
}
