"""`thinking_token_budget`: once a reply's thoughts have had their tokens, only the marker that ends one may follow."""

import codecs
import itertools
from collections.abc import Callable
from typing import NamedTuple

from forerun.utils.markdown import LINE, Markers, Place, advance

_LONGEST_CHARACTER = 4  # bytes


class Thought(NamedTuple):
    """Where a reply stands. It is a value, so each branch of a draft has its own."""

    is_open: bool
    tokens: int = 0  # of all its thoughts
    tail: bytes = b""  # the end of the open thought
    held: str = ""  # the bytes that may start a marker, as Latin-1
    place: Place | None = None  # before those. None until the first thought has begun


class ThinkingBudget:
    """It reads bytes, since a model can spell a marker in several ways. It finds the markers that the reader does."""

    def __init__(
        self,
        tokens: int,
        start: str,
        end: str,
        closing: list[int],
        bytes_of: Callable[[int], bytes],
        has_begun: bool,
        in_thought: Markers,
        after_thought: Markers | None,
    ) -> None:
        """`closing` are the tokens that it forces, which spell `end`. The markers are spelt with `as_bytes`."""
        self.first = Thought(has_begun, place=LINE if has_begun else None)
        self._tokens, self._start, self._end = tokens, as_bytes(start), as_bytes(end)
        self._closing, self._bytes_of = closing, bytes_of
        self._written = list(itertools.accumulate(map(bytes_of, closing), initial=b""))
        self._markers = {True: in_thought, False: after_thought}

    def after(self, thought: Thought | None, token: int) -> Thought | None:
        """None once no more reasoning can follow."""
        if thought is None:
            return None
        is_open, tokens, place, data = thought.is_open, thought.tokens, thought.place, self._bytes_of(token)
        text, tail = thought.held + data.decode("latin-1"), thought.tail + data
        tokens += is_open
        if place is None:
            if not (text := text.lstrip(" \t\r\n")).startswith(self._start):
                return Thought(False, held=text) if self._start.startswith(text) else None
            is_open, place, text = True, LINE, text.removeprefix(self._start)
            tail = text.encode("latin-1")
        while markers := self._markers[is_open]:
            at, marker = markers.find(place, text)
            if marker is None:
                kept = tail[-max(len(self._written[-1]), _LONGEST_CHARACTER) :] if is_open else b""
                return Thought(is_open, tokens, kept, text[at:], advance(place, text[:at]))
            if marker not in (self._start, self._end):  # a call
                return None
            is_open, place, text = marker == self._start, LINE, text[at + len(marker) :]
            tail = text.encode("latin-1")
        return None

    def forced(self, thought: Thought | None) -> int | None:
        """A character that has been started is finished first, if three more tokens do that."""
        if thought is None or not thought.is_open or thought.tokens < self._tokens:
            return None
        is_started = codecs.utf_8_decode(thought.tail, "ignore", False)[1] < len(thought.tail)
        if is_started and thought.tokens < self._tokens + _LONGEST_CHARACTER - 1:
            return None
        return self._closing[max(at for at, text in enumerate(self._written[:-1]) if thought.tail.endswith(text))]


def as_bytes(text: str) -> str:
    """A character for each of its bytes."""
    return text.encode().decode("latin-1")
