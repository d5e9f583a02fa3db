"""Errors that a user can fix. Each message is one line, with the cause and the remedy."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any, cast


class ForerunError(Exception):
    """The base of every error that a user can fix."""

    # If some replies of a batch failed after they began: every `Completion` of that call, with None for those.
    completions: Sequence[Any] = ()


class OptionError(ForerunError, ValueError):
    """An argument is of the wrong type, out of range or not supported."""


class ConfigError(OptionError):
    """The user's file of defaults has a mistake. Its keys are spelt as they are there, and not as flags."""


class ToolError(OptionError):
    """A request's tools, or its choice among them, cannot be used."""

    def __init__(self, message: str, param: str = "tools") -> None:
        super().__init__(message)
        self.param = param


class PromptError(ForerunError, ValueError):
    """A prompt or conversation cannot be run."""


class PromptLengthError(PromptError):
    """A prompt leaves no room for a reply."""


class ImageError(PromptError):
    """A picture cannot be read, or the model cannot see it."""


class ModelError(ForerunError):
    """A model cannot be found, read or run."""


class HubUnreachableError(ModelError):
    """Files are missing, and the Hugging Face Hub does not answer."""


class UnfitForGpuError(ModelError):
    """A model does not run on the GPU, though it may on the CPU."""


class OutOfMemoryError(ModelError, MemoryError):
    """The host refused memory, or address space."""


class MissingPackageError(ForerunError, ImportError):
    """A feature needs a package that is not installed."""


class DrafterError(ForerunError):
    """A drafter does not fit the target, or broke its contract."""


class CorpusError(ForerunError):
    """A corpus file cannot be used."""


def one_line(error: BaseException) -> str:
    """Another library's message, made fit to quote."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 240 else text[:237] + "..."


def check_integer(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise OptionError(f"{name} must be an integer{_range(least, most)}, not {value!r}")
    return int(value)


def check_number(name: str, value: object, least: float, most: float, *, above: bool = False) -> float:
    """`above` leaves `least` itself out."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = cast(float, value)  # compared before it is converted, since a huge int would overflow
        if least <= number <= most and not (above and number == least):
            return float(number)
    bounds = f" above {least:g} and at most {most:g}" if above else _range(least, most)
    raise OptionError(f"{name} must be a number{bounds}, not {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{name} must be true or false, not {value!r}")
    return value


def check_version(what: object, found: object, known: int | str, kind: type[ForerunError] = OptionError) -> None:
    """Of a stored format. A tool that has rewritten 1 as "1" or 1.0 has not changed it."""
    number = str(found).removesuffix(".0")
    if number != str(known):
        is_later = number.isdecimal() and int(number) > int(known)
        remedy = "upgrade Forerun" if is_later else "no release wrote that, so it is damaged"
        raise kind(f"{what} has version {found!r} of the format, and this release reads {known}; {remedy}")


def _range(least: float, most: float) -> str:
    if most == math.inf:
        return "" if least == -math.inf else f" of at least {least}"
    return f" from {least} to {most}"
