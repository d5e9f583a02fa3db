"""Sorts a reply's text into reasoning, content and calls. The result does not depend on how the text is cut up."""

from collections.abc import Callable
from typing import NamedTuple

from forerun.server.replies.dialect import END_THINK, THINK
from forerun.server.replies.reply_format import ReplyFormat


class Part(NamedTuple):
    field: str  # "reasoning", "content", "name", which starts a call, or "arguments"
    text: str


class ReplyParser:
    """Each state takes what it can from the held text, and returns the next state, or None to wait for more."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._form = form = reply_format.form
        self._heads = (
            {form.head(name): name for name in reply_format.functions} if form and reply_format.calls != "none" else {}
        )
        self._is_free_text = reply_format.answer is None
        self._state = {"may": self._start, "begun": self._reasoning, "done": self._answer}[reply_format.thinking]
        self._held = ""
        self._parts: list[Part] = []
        self._is_final = False
        self._follows_marker = reply_format.thinking == "begun"  # the line ends next to a marker belong to it
        self._depth, self._in_string, self._is_escaped = 0, False, False
        self.is_in_call = False

    def feed(self, text: str, is_final: bool = False) -> list[Part]:
        self._held, self._is_final, self._parts = self._held + text, is_final, []
        while state := self._state():
            self._state = state
        return self._parts

    def _start(self) -> "State | None":
        text = self._held.lstrip()
        if text.startswith(THINK):
            self._held, self._follows_marker = text.removeprefix(THINK), True
            return self._reasoning
        return None if THINK.startswith(text) and not self._is_final else self._answer

    def _reasoning(self) -> "State | None":
        return self._answer if self._emit_until("reasoning", END_THINK) else None

    def _answer(self) -> "State | None":
        """A call that has no opener can only come first, and so can one beside a schema or a pattern."""
        self._drop_line_ends()
        if not self._form or not self._heads:
            return self._content
        if self._form.opener and self._is_free_text:
            return self._text_and_calls
        starts = [self._form.opener + head for head in self._heads]
        if self._held.startswith(tuple(starts)):
            return self._text_and_calls if self._form.opener else self._head
        return None if any(start.startswith(self._held) for start in starts) and not self._is_final else self._content

    def _content(self) -> None:
        self._drop_line_ends()
        self._emit("content", len(self._held))

    def _text_and_calls(self) -> "State | None":
        assert self._form
        if not self._emit_until("content", self._form.opener):
            return None
        self.is_in_call = True
        return self._head

    def _head(self) -> "State | None":
        assert self._form
        for head, name in self._heads.items():
            if (text := self._held.removeprefix("" if self._form.opener else self._form.separator)).startswith(head):
                self._held, self.is_in_call = text.removeprefix(head), True
                self._parts.append(Part("name", name))
                return self._arguments
        return None

    def _arguments(self) -> "State | None":
        for at, character in enumerate(self._held):
            if self._in_string:
                self._in_string = self._is_escaped or character != '"'
                self._is_escaped = not self._is_escaped and character == "\\"
            else:
                self._in_string = character == '"'
                self._depth += (character in "{[") - (character in "}]")
                if character == "}" and self._depth == 0:
                    self._emit("arguments", at + 1)
                    self.is_in_call = False
                    return self._tail
        self._emit("arguments", len(self._held))
        return None

    def _tail(self) -> "State | None":
        assert self._form
        if not self._held.startswith(self._form.tail):
            return None
        self._held, self._follows_marker = self._held.removeprefix(self._form.tail), True
        return self._text_and_calls if self._form.opener else self._head

    def _emit_until(self, field: str, marker: str) -> bool:
        """Returns whether the marker was reached. What might be the start of it is held back."""
        self._drop_line_ends()
        text, at = self._held, self._held.find(marker)
        if at >= 0:
            self._emit(field, len(text[:at].rstrip("\n")))
            self._held, self._follows_marker = text[at + len(marker) :], True
            return True
        at = next(at for at in range(max(len(text) - len(marker), 0), len(text) + 1) if marker.startswith(text[at:]))
        self._emit(field, len(text) if self._is_final else len(text[:at].rstrip("\n")))
        return False

    def _drop_line_ends(self) -> None:
        if self._follows_marker:
            self._held = self._held.lstrip("\n")
            self._follows_marker = not self._held

    def _emit(self, field: str, length: int) -> None:
        if length:
            self._parts.append(Part(field, self._held[:length]))
            self._held = self._held[length:]


State = Callable[[], "State | None"]
