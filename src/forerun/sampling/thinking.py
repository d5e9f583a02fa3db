"""`thinking_token_budget`: once a thought has had its tokens, only the marker that ends it may follow."""

import codecs
import itertools
from collections.abc import Callable
from typing import NamedTuple


class Thought(NamedTuple):
    """Where a reply stands. It is a value, so each branch of a draft has its own."""

    has_begun: bool
    tokens: int = 0
    tail: bytes = b""  # the end of the text, or all of it before the thought has begun


class ThinkingBudget:
    """It reads bytes, since a model can spell a marker in several ways."""

    def __init__(
        self, tokens: int, start: str, end: str, closing: list[int], bytes_of: Callable[[int], bytes], has_begun: bool
    ) -> None:
        """`closing` are the tokens that it forces, which spell `end`."""
        self.first = Thought(has_begun)
        self._tokens, self._start, self._end = tokens, start.encode(), end.encode()
        self._closing, self._bytes_of = closing, bytes_of
        self._written = list(itertools.accumulate(map(bytes_of, closing), initial=b""))

    def after(self, thought: Thought | None, token: int) -> Thought | None:
        """None once the answer has begun."""
        if thought is None:
            return None
        tail = thought.tail + self._bytes_of(token)
        if thought.has_begun:
            return None if self._end in tail else Thought(True, thought.tokens + 1, tail[-len(self._written[-1]) :])
        if (tail := tail.lstrip()).startswith(self._start):
            return Thought(True, 0, tail.removeprefix(self._start))
        return Thought(False, 0, tail) if self._start.startswith(tail) else None

    def forced(self, thought: Thought | None) -> int | None:
        """A character that has been started is finished first."""
        if thought is None or not thought.has_begun or thought.tokens < self._tokens:
            return None
        if codecs.utf_8_decode(thought.tail, "ignore", False)[1] < len(thought.tail):
            return None
        return self._closing[max(at for at, text in enumerate(self._written[:-1]) if thought.tail.endswith(text))]
