"""Finds stop strings in a growing text, at a cost that follows the new text alone."""

import bisect
from collections.abc import Iterable


class StopStrings:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(sorted(stops))
        self._tail = ""  # the longest end of the text that begins a stop string
        self.length = 0  # of the whole text

    @property
    def certain(self) -> int:
        """How much of the text can be part of no later match."""
        return self.length - len(self._tail)

    def add(self, new: str) -> list[tuple[int, int]]:
        """The start and the end, in the whole text, of each match that ends within the new part."""
        text, offset, stops = self._tail + new, self.certain, self._stops
        matches = [
            (offset + end - len(stop), offset + end)
            for end in range(len(self._tail) + 1, len(text) + 1)
            if text.endswith(stops, 0, end)
            for stop in stops
            if text.endswith(stop, 0, end)
        ]
        # A start that is ignored is never looked at again.
        start = 0
        while start < len(text) and not self._begins_a_stop(text[start:]):
            start += 1
        self._tail, self.length = text[start:], self.length + len(new)
        return matches

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect.bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)


class Stops:
    """Stop strings act on a reply's text. They also act on the special tokens that it hides, if they spell one out."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._shown, self._spelt = StopStrings(stops), StopStrings(stops)
        # For each hidden token, its start and end in the text that spells them out, and its place in the shown text.
        self._hidden: list[tuple[int, int, int]] = []

    @property
    def certain(self) -> int:
        return min(self._shown.certain, self._in_shown(self._spelt.certain))

    def add(self, text: str) -> int | None:
        """Where the reply ends, if this text completes a stop string."""
        return min([*(start for start, _ in self._shown.add(text)), *self._spell(text)], default=None)

    def add_hidden(self, spelling: str) -> int | None:
        self._hidden.append((self._spelt.length, self._spelt.length + len(spelling), self._shown.length))
        return min(self._spell(spelling), default=None)

    def _spell(self, text: str) -> list[int]:
        return [self._in_shown(start) for start, end in self._spelt.add(text) if self._names_a_token(start, end)]

    def _names_a_token(self, start: int, end: int) -> bool:
        """It must have a token's first two characters, so "<|" stops at <|im_start|>, and "start" does not."""
        at = bisect.bisect_left(self._hidden, (start,))
        return at < len(self._hidden) and min(self._hidden[at][0] + 2, self._hidden[at][1]) <= end

    def _in_shown(self, place: int) -> int:
        if not (count := bisect.bisect_left(self._hidden, (place + 1,))):
            return place
        _, end, shown = self._hidden[count - 1]
        return shown + max(place - end, 0)
