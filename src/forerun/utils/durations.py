"""Lengths of time, as Ollama's `keep_alive` spells them."""

import math
import re

from forerun.errors import OptionError

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS)})")
_LONGEST = 10**9  # seconds


def check_duration(name: str, value: object) -> float:
    """In seconds, from a number or a text such as 1h30m. A negative one is for ever."""
    if isinstance(value, str) and re.fullmatch(rf"[+-]?{_NUMBER}", value):
        value = float(value)
    elif isinstance(value, str) and re.fullmatch(rf"[+-]?(?:{_PART.pattern}){{1,8}}", value):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(value))
        value = -seconds if value[0] == "-" else seconds
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        raise OptionError(f"{name} must be seconds, or a time such as 10m or 1h30m, or -1 for ever, not {value!r:.40}")
    return float(value) if 0 <= value < _LONGEST else math.inf
