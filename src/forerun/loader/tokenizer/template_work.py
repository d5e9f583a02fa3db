"""Counts the work and the memory of one rendering of a chat template, which may come from anyone.

Work is counted in steps of some 20 ns. An operation whose result may be far larger than its operands is charged before
it runs, since nothing can interrupt it.
"""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from jinja2 import TemplateError
from jinja2.runtime import LoopContext

_Value = TypeVar("_Value")

# Each allowance is a fixed part, and a part for each character of the template's input.
_STEPS, _STEPS_PER_CHARACTER, _MOST_STEPS = 10_000_000, 200, 45_000_000  # the last is 1 to 2 seconds
_BYTES, _BYTES_PER_CHARACTER = 32_000_000, 32
_OUTPUT, _OUTPUT_PER_CHARACTER = 1_000_000, 16

SMALL = 256  # bytes. The steps that make a smaller value pay for its memory too
COPIED_PER_STEP = 256  # bytes
_SCANNED_PER_STEP = 8  # characters
_VALUE_CHARACTERS = 16  # what a value counts for, beside its text
_MOST_BITS = 4096
_WIDEST = 10_000

_KEPT = {str, int, bool, list, dict, LoopContext}  # the usual types, and the one iterator that is in use
_COLLECTIONS: tuple[type[Any], ...] = (list, tuple, set, range, type({}.keys()), type({}.values()), type({}.items()))
_SIZED: tuple[type[Any], ...] = (str, bytes, dict, *_COLLECTIONS)

# Filters, tests, methods and functions, by what they cost. Any other is taken to be quadratic.
_PER_ITEM = {"copy", "dictsort", "list", "map", "reject", "rejectattr", "reverse", "select", "selectattr"}
_LINEAR = {
    *("!=", "<", "<=", "==", ">", ">=", "eq", "equalto", "ge", "gt", "le", "lt", "ne", "max", "min", "changed"),
    *("capitalize", "casefold", "lower", "upper", "removeprefix", "removesuffix", "truncate", "e", "escape", "safe"),
    *("isalnum", "isalpha", "isascii", "isdecimal", "isdigit", "islower", "isnumeric", "isspace", "isupper"),
    *("count", "find", "get", "in", "index", "float", "int", "string", "abs", "cycle", "raise_exception", "range"),
}
_LINEAR_IN_PYTHON = frozenset({"groupby", "sort", "title", "wordcount"})
_STRIPS = frozenset({"lstrip", "rfind", "rindex", "rstrip", "strip", "trim"})
_SPLITS = frozenset({"partition", "rpartition", "rsplit", "split", "splitlines"})
_PADS = frozenset({"batch", "center", "ljust", "rjust", "round", "slice", "to_bytes", "zfill"})
_FORMATS = frozenset({"%", "format", "format_map", "strftime_now"})
_FIELD = re.compile(r"[{\]][^{}:\]]*:([^}]*)")
_STAR = re.compile(r"[%).][-+ #0]*\*")
_DIGITS = re.compile(r"\d+")


class TemplateLimitError(TemplateError):
    """Its message follows the template's name."""


class Work:
    def __init__(self, given: Any) -> None:
        """`given` is the template's input. It is measured only if the fixed allowances run out."""
        self._given, self._characters = given, 0
        self.steps_left, self._most_bytes = _STEPS, _BYTES
        self._held: dict[int, Any] = {}  # the large values that the template has made, by id
        self._bytes, self._next_sweep = 0, _BYTES // 8

    def spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            self._allow_for_input()
            if self.steps_left < 0:
                raise TemplateLimitError("takes too long")

    def reserve(self, size: int) -> None:
        """Before a value of about that many bytes is made."""
        if self._bytes + size > self._most_bytes:
            self._allow_for_input()
            self._sweep()
            if self._bytes + size > self._most_bytes:
                raise TemplateLimitError("takes too much memory")

    def made(self, value: _Value) -> _Value:
        if (size := sys.getsizeof(value)) >= SMALL and id(value) not in self._held:
            if isinstance(value, int):
                self.check_bits(value.bit_length())
            self.spend(size // COPIED_PER_STEP * (1 if isinstance(value, str) else 4))
            if self._bytes > self._next_sweep:
                self._sweep()
            self.reserve(size)
            self._held[id(value)] = value
            self._bytes += size
        return value

    def check_bits(self, bits: int) -> None:
        if bits > _MOST_BITS:
            raise TemplateLimitError("makes too large a number")

    def check_output(self, length: int) -> None:
        if length > _OUTPUT:
            self._allow_for_input()
            if length > _OUTPUT + _OUTPUT_PER_CHARACTER * self._characters:
                raise TemplateLimitError("writes too long a prompt")

    def size(self, value: Any, indent: int = 0) -> int:
        """About its length as text. A part counts each time that it occurs, as it does in printing and comparing."""
        if type(value) is str:
            return len(value)
        size = _size(value, self.spend, indent)
        self.reserve(size)
        return size

    def run(self, name: str, function: Callable[..., Any], operands: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """Calls `function()`. The operands start with a filter's value or a method's owner."""
        self._charge(name, operands[0] if operands else None, [*operands[1:], *named.values()])
        result = self.made(function())
        if name in _SPLITS:
            for piece in result:
                self.made(piece)
        return result

    def _charge(self, name: str, subject: Any, others: list[Any]) -> None:
        if name in _PER_ITEM and not (name == "dictsort" and others):
            count = _count(subject)
            self.spend(count * (2 if name == "list" else 16 + sum(map(self.size, others))))
            self.spend(self.size(list(subject)) // _SCANNED_PER_STEP if name == "dictsort" and count else 0)
            self.reserve(count * 64)
            return
        given = sum(map(self.size, others))
        if name in ("startswith", "endswith"):
            self.spend(given // _SCANNED_PER_STEP)
            return
        width = max((abs(one) for one in (subject, *others) if isinstance(one, int)), default=0)
        if name == "tojson":  # its arguments may indent each line, or separate each item
            self.spend(self.size(subject, given + width if any(others) else 0) // _SCANNED_PER_STEP)
            return
        size = self.size(subject)
        self.spend((size + given) // _SCANNED_PER_STEP)
        if name in _LINEAR:
            return
        if name in _LINEAR_IN_PYTHON:
            self.spend(size * (4 + given))
        elif name in _STRIPS or name in _SPLITS:
            self.spend(size * given // COPIED_PER_STEP)
            if name in _SPLITS:
                is_plain = others and isinstance(subject, str) and isinstance(others[0], str)
                pieces = subject.count(others[0]) if is_plain else size // 2
                self.spend(8 * pieces)
                self.reserve(size + 64 * pieces)
        elif name == "replace":
            is_plain = others and all(isinstance(one, str) for one in (subject, *others))
            self.reserve(size + given * (max(map(subject.count, others)) if is_plain else size))
        elif name == "join":  # the filter has the items first, and the method has the separator first
            count, other = _count(subject), sum(map(_count, others))
            self.spend(4 * (count + other) if isinstance(subject, str | bytes) else count * (4 + given))
            self.reserve(size + given + count * other + (0 if isinstance(subject, str | bytes) else count * given))
        elif name in _PADS:
            self._check_width(width)
            self.spend(size + 16 * width)
        elif name in _FORMATS:
            self._charge_format(name, subject, given)
        elif name == "indent":
            lines = len(subject.splitlines()) if isinstance(subject, str) else size
            self.spend(8 * lines)
            self.reserve(size + lines * (given + width + 4))
        else:
            self.spend((size + given) * (size + given + width))

    def _charge_format(self, name: str, form: Any, given: int) -> None:
        text = str(form)
        fields = text.count("%") + text.count("{")
        specs, after_percent = " ".join(_FIELD.findall(text)), "".join(text.partition("%")[1:])
        if "{" in specs or _STAR.search(after_percent):
            raise TemplateLimitError(f"takes a width from the arguments of {name}")
        width = max((float(digits) for digits in _DIGITS.findall(f"{specs} {after_percent}")), default=0)
        self._check_width(width)
        self.spend(64 * fields + len(text))
        self.reserve(len(text) + fields * (given + int(width)))

    def _check_width(self, width: float) -> None:
        if width > _WIDEST:
            raise TemplateLimitError(f"pads a value to a width over {_WIDEST}")

    def _allow_for_input(self) -> None:
        if not self._characters:
            self._characters = _size(self._given, lambda steps: None)
            self.steps_left += min(_STEPS_PER_CHARACTER * self._characters, _MOST_STEPS - _STEPS)
            self._most_bytes += _BYTES_PER_CHARACTER * self._characters

    def _sweep(self) -> None:
        """Forgets the values that only this holds. The newest go first, since they may hold older ones."""
        self.spend(8 * len(self._held))
        for key in reversed(list(self._held)):
            if sys.getrefcount(self._held[key]) <= _UNSHARED:
                self._bytes -= sys.getsizeof(self._held.pop(key))
        self._next_sweep = 2 * self._bytes + _BYTES // 8


_ALONE = {0: object()}
_UNSHARED = sys.getrefcount(_ALONE[0])


def listed(value: Any) -> Any:
    """An iterator's items, so that they can be measured. The filter that made it has paid for them."""
    return list(value) if type(value) not in _KEPT and isinstance(value, Iterator) else value


def _count(value: Any) -> int:
    return len(value) if isinstance(value, _SIZED) else 0


def _size(value: Any, spend: Callable[[int], None], indent: int = 0) -> int:
    """A level at a time, each paid for before it is made."""
    size, depth, level = 0, 0, [value]
    while level:
        size += len(level) * (_VALUE_CHARACTERS + depth * indent)
        below: list[Any] = []
        for one in level:
            if isinstance(one, str | bytes):
                size += len(one)
            elif isinstance(one, dict):
                spend(16 * len(one))
                below += one
                below += one.values()
            elif isinstance(one, _COLLECTIONS):
                spend(8 * len(one))
                below += one
            elif isinstance(one, int):
                size += one.bit_length() // 3
        level, depth = below, depth + 1
    return size
