"""Reads a text that is still growing. A method that needs more of it yields, so no result depends on how it is cut."""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from forerun.replies.forms import ID
from forerun.utils.markdown import Markers, Place, advance

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]


class Scanner:
    def __init__(self) -> None:
        self.held = ""
        self.is_final = False
        self.taken = 0  # characters

    def take(self, count: int) -> str:
        text, self.held = self.held[:count], self.held[count:]
        self.taken += len(text)
        return text

    def peek(self, spellings: Collection[str]) -> Reading[str | None]:
        """The longest of them that comes next."""
        while not self.is_final and any(len(one) > len(self.held) and _agree(one, self.held) for one in spellings):
            yield
        whole = (one for one in spellings if len(one) <= len(self.held) and _agree(one, self.held))
        return max(whole, key=len, default=None)

    def skip(self, spellings: Collection[str]) -> Reading[str | None]:
        found = yield from self.peek(spellings)
        self.take(len(found or ""))
        return found

    def next_character(self) -> Reading[str]:
        """Empty at the end."""
        while not (self.held or self.is_final):
            yield
        return self.held[:1]

    def skip_line_ends(self) -> Reading[None]:
        while (yield from self.next_character()) == "\n":
            self.take(1)

    def match(self, pattern: re.Pattern[str]) -> Reading[str | None]:
        """The pattern must look ahead far enough to know that it has ended."""
        while not (found := pattern.match(self.held)) and not self.is_final:
            yield
        return self.take(found.end()) if found else None

    def until(self, markers: Collection[str], emit: Callable[[str], object], trim: str = "") -> Reading[bool]:
        """Emits all before the first marker, less any of the `trim` characters at its end. Then takes the marker."""
        while True:
            text = self.held
            at = min((at for marker in markers if (at := text.find(marker)) >= 0), default=None)
            if at is not None:
                emit(self.take(at).rstrip(trim))
                yield from self.skip(markers)
                return True
            if self.is_final:
                emit(self.take(len(text)))
                return False
            starts = range(max(len(text) - max(map(len, markers), default=0), 0), len(text))
            at = next((at for at in starts if any(one.startswith(text[at:]) for one in markers)), len(text))
            emit(self.take(len(text[:at].rstrip(trim))))
            yield

    def prose(self, markers: Markers, place: Place, emit: Callable[[str], object], trim: str) -> Reading[str | None]:
        """As `until`, from that place in Markdown. It gives the marker, and leaves that to be taken."""
        while True:
            at, marker = markers.find(place, self.held, self.is_final)
            if marker or self.is_final:
                emit(self.take(at).rstrip(trim if marker else ""))
                return marker
            emit(text := self.take(len(self.held[:at].rstrip(trim))))
            place = advance(place, text)
            yield


def _agree(spelling: str, text: str) -> bool:
    """As far as both go."""
    if ID not in spelling:
        return spelling.startswith(text[: len(spelling)])
    return all(wanted in (given, ID[0]) for wanted, given in zip(spelling, text, strict=False))
