"""An option is declared once, as a field of a dataclass. Flags and the server's fields are made from it."""

import dataclasses
from collections.abc import Callable
from typing import Any

Check = Callable[..., Any]  # given an option's name and value, it returns the value in its plainest form


def option(default: Any, help: str, check: Check | None = None, **limits: Any) -> Any:
    """`check` gets the `limits` too. It is not asked about None, if that is the default."""
    return dataclasses.field(default=default, metadata={"help": help, "check": check, "limits": limits})


def check_options(options: Any) -> None:
    """For the `__post_init__` of a frozen dataclass."""
    for field in dataclasses.fields(options):
        value, check = getattr(options, field.name), field.metadata.get("check")
        if check and not (value is None and field.default is None):
            object.__setattr__(options, field.name, check(field.name, value, **field.metadata["limits"]))
