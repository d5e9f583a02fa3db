"""The ways in which models write a function's arguments."""

import json
from typing import Any, Literal, NamedTuple

GEMMA_QUOTE = '<|"|>'
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
# LFM2's template escapes nothing, so an apostrophe ends a string only before one of these.
AFTER_PYTHON_STRING = ",)]}:"


class Notation(NamedTuple):
    """An object is its members within `braces`. A member is `before`, the key, `between`, the value and `after`."""

    # A bare string has no quotes and runs up to `after`, so only the schema tells "1" from 1.
    strings: Literal["json", "python", "gemma", "bare"] = "json"
    braces: tuple[str, str] = ("{", "}")
    before: str = ""
    between: str = ": "
    after: tuple[str, ...] = ("",)  # the usual spelling first, and the shortest last
    separator: str = ", "
    quotes_keys: bool = False
    may_be_compact: bool = False  # JSON without its spaces
    nested: "Notation | None" = None  # of the arrays and objects within, if they differ

    @property
    def inner(self) -> "Notation":
        return self.nested or self

    def write(self, value: Any) -> str:
        if isinstance(value, dict):
            members = (
                f"{self.before}{self.write(key) if self.quotes_keys else key}{self.between}"
                f"{self.spellings(item)[0]}{self.after[0]}"
                for key, item in value.items()
            )
            return self.braces[0] + self.separator.join(members) + self.braces[1]
        if isinstance(value, list):
            return f"[{self.separator.join(map(self.write, value))}]"
        return self.spellings(value)[0]

    def spellings(self, value: Any) -> list[str]:
        """Of a member's value, with the usual one first."""
        if isinstance(value, dict | list):
            return [self.inner.write(value)]
        plain = json.dumps(value, ensure_ascii=False)
        if isinstance(value, str):
            own = {"python": [plain, repr(value)], "gemma": [GEMMA_QUOTE + value + GEMMA_QUOTE], "bare": [value]}
            return own.get(self.strings, [plain])
        if self.strings == "json" or repr(value) not in PYTHON_CONSTANTS:
            return [plain]
        return [repr(value), plain] if self.strings == "python" else [plain, repr(value)]


JSON = Notation(quotes_keys=True)
LOOSE_JSON = JSON._replace(may_be_compact=True)
GEMMA = Notation("gemma", between=":", separator=",")
PYTHON = Notation("python", ("(", ")"), between="=", nested=Notation("python", quotes_keys=True))


def tagged(before: str, between: str, *after: str) -> Notation:
    return Notation("bare", ("", ""), before, between, after, separator="", nested=LOOSE_JSON)
