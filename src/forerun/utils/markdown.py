"""Tells a marker that a model uses, such as <tool_call>, from one that it shows in Markdown's code or speaks of.

It is a finite automaton, so that the reader, the thinking budget and the grammar can all follow the same one.
"""

import functools
import re
from collections.abc import Collection
from typing import NamedTuple

# The characters that act alike. The first of each stands for it, and "x" for all the others.
CLASSES = ("`", "~", "\n", " \t\r", "->*+.0123456789", "\"'(", "<[")
MENTION = r"""[ ][^ \t\r\n\[{<`~]|[.,;:?!)'"]"""  # how a sentence goes on, and no call does

_CLASS_OF = {character: group[0] for group in CLASSES for character in group}
_MENTION = re.compile(MENTION)


class Place(NamedTuple):
    """Where a text stands.

    In prose it is at the start of a `line` (after any indent, quote or bullet), in a `gap` between words, or in other
    `text`. Code starts with an `opening` run. A `span` ends with its line at the latest, so that a stray backtick hides
    no call, but one of `tags` may go on to a blank line. A `fence` has its `info` on its first line, or a `word` if it
    opens within a line. It ends with a run at the end of a line. Models nest fences of one length when they show a
    Markdown file, so a run and a word that end a line of a fence open an `inner` one.
    """

    kind: str
    run: str = ""  # that opened the code, at most four long
    closing: str = ""  # the run so far that may close it, with one space if any follow, or a line end

    @property
    def is_code(self) -> bool:
        is_closed = self.closing.rstrip() == self.run and self.kind != "inner"
        return not is_closed and self.run not in ("~", "~~")


LINE, GAP, TEXT = Place("line"), Place("gap"), Place("text")


def advance(place: Place, text: str) -> Place:
    for character in text:
        place = step(place, _CLASS_OF.get(character, "x"))
    return place


@functools.cache
def step(place: Place, character: str) -> Place:
    """`character` stands for its class."""
    kind, run, closing = place
    if kind in ("fence", "inner"):
        return _in_fence(kind, run, closing, character)
    if kind == "inner word":
        if character in "x-\n":
            return Place("inner", run) if character == "\n" else place
        return _in_fence("fence", run, "", character)
    if kind in ("span", "tags"):
        if character == "`":
            return Place(kind, run, (closing.strip() + "`")[:2])
        if closing == run or (character == "\n" and (kind == "span" or closing == "\n")):
            return step(TEXT, character)
        return Place(kind, run, "\n" if character == "\n" else "")
    if run:
        return _in_opening(kind, run, character)
    if character == "\n" or (kind == "line" and character in " -"):
        return LINE
    if character == "`" or (kind == "line" and character == "~"):
        return Place("opening" if kind == "line" else "opening within", character)
    return GAP if character in ' "' else TEXT


def _in_opening(kind: str, run: str, character: str) -> Place:
    if kind.startswith("opening") and character == run[0]:
        return Place(kind, (run + character)[: 4 if (kind, character) == ("opening", "`") else 3])
    if run[0] == "~":
        return _in_fence("fence", run, "", character) if len(run) == 3 else step(TEXT, character)
    if len(run) >= 3 and kind in ("opening", "info"):
        if character == "`":  # the line has a span, and opens no fence
            return Place("span", "``", "`")
        return Place("fence" if character in "\n<" else "info", run)
    if len(run) == 3 and character in "x\n":
        return Place("word" if character == "x" else "fence", run)
    return step(Place("tags" if character == "<" else "span", run[:2]), character)


def _in_fence(kind: str, run: str, closing: str, character: str) -> Place:
    if character == run[0]:
        return Place(kind, run, character if closing.endswith(" ") else (closing + character)[: len(run)])
    if closing.rstrip() == run and character == " ":
        return Place(kind, run, f"{run} ")
    if closing.rstrip() == run and character == "\n":
        return LINE if kind == "fence" else Place("fence", run)
    if (kind, run, closing, character) == ("fence", "```", "```", "x"):
        return Place("inner word", run)
    return Place(kind, run)


class Markers:
    def __init__(
        self,
        anywhere: Collection[str] = (),
        in_prose: Collection[str] = (),
        unless_mentioned: Collection[str] = (),
        closer: str = "",
    ) -> None:
        """The last kind are in prose too. A mention stands in a gap, and a sentence or `closer` follows it."""
        self._anywhere, self._mentioned, self._closer = anywhere, unless_mentioned, closer
        self._all = sorted({*anywhere, *in_prose, *unless_mentioned}, key=len, reverse=True)
        self._starts = re.compile("|".join({re.escape(marker[0]) for marker in self._all}) or "(?!)")

    def find(self, place: Place, text: str, is_final: bool = False) -> tuple[int, str | None]:
        """Where the first marker is, and which. With None, how much of the text is sure to hold none."""
        passed = 0
        for start in self._starts.finditer(text):
            at = start.start()
            place, passed = advance(place, text[passed:at]), at
            for marker in self._anywhere if place.is_code else self._all:
                if not text.startswith(marker, at):
                    if not is_final and len(text) - at < len(marker) and marker.startswith(text[at:]):
                        return at, None
                    continue
                if place != GAP or marker not in self._mentioned:
                    return at, marker
                after = text[at + len(marker) : at + len(marker) + len(self._closer) + 2]
                if not (_MENTION.match(after) or (self._closer and after.startswith(self._closer))):
                    is_open = not is_final and (after == " " or self._closer.startswith(after))
                    return at, None if is_open else marker
        return len(text), None
