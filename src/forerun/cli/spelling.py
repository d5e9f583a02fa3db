"""The library's messages spell an option as Python does. On the command line it is a flag."""

import dataclasses
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from forerun.cli.options import ModelFlags, SamplingFlags

_NAMES = [field.name for group in (ModelFlags, SamplingFlags) for field in dataclasses.fields(group)]
_NAMES += ["tool_call_format", "api_key", "upstream_key", "keep_alive", "max_models", "max_queue", "default_model"]
# A name that is also a word counts only with a value. None counts within a path, or within quotes.
_OPTION = re.compile(
    rf"(?<!\S)(?:(?P<name>{'|'.join(_NAMES)})=(?P<quote>'?)(?P<value>[^\s']*[^\s',;])(?P=quote)"
    rf"|(?P<bare>{'|'.join(name for name in _NAMES if '_' in name)})s?(?=[,;]?(?:\s|$)))"
)


def with_flags(message: str) -> str:
    def flag(found: re.Match[str]) -> str:
        value = None if found["value"] == "True" else found["value"]
        return " ".join(filter(None, ("--" + (found["name"] or found["bare"]).replace("_", "-"), value)))

    return _OPTION.sub(flag, message)


@contextmanager
def notices_with_flags() -> Iterator[None]:
    def respell(record: logging.LogRecord) -> bool:
        record.msg = with_flags(record.msg)
        return True

    (logger := logging.getLogger("forerun")).addFilter(respell)
    try:
        yield
    finally:
        logger.removeFilter(respell)
