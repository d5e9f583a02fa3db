"""Sorts a reply's text into reasoning, content and calls. The result does not depend on how the text is cut up."""

import functools
from typing import Literal, NamedTuple

from forerun.replies.forms import CallForm, ReasoningForm
from forerun.replies.reply_format import ReplyFormat
from forerun.replies.scanner import Reading, Scanner
from forerun.replies.to_json import ArgumentsReader

Field = Literal["reasoning", "content", "name", "arguments"]


class Part(NamedTuple):
    field: Field  # a name starts a call, and its arguments are JSON
    text: str


class ReplyParser:
    """The line ends next to a marker belong to it."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format, self._heads, self._text = reply_format, reply_format.heads, Scanner()
        self._parts: list[Part] = []
        self._reading = self._reply()
        self._reasoning: list[str] = []
        self._has_answered = self._has_called = self.is_in_call = False
        self.thought_end: int | None = None  # in characters

    def feed(self, text: str, is_final: bool = False) -> list[Part]:
        self._text.held, self._text.is_final, self._parts = self._text.held + text, is_final, []
        next(self._reading, None)
        return self._parts

    def answer_in_thought(self) -> list[Part]:
        """For a reply that the model has ended. If it has only a thought, then that is its answer too."""
        is_missing = self._format.is_free and not self._has_answered
        return [Part("content", text)] if is_missing and (text := "".join(self._reasoning).strip()) else []

    def _emit(self, field: Field, text: str) -> None:
        if text:
            self._parts.append(Part(field, text))
        if field == "reasoning":
            self._reasoning.append(text)
        elif text.strip():
            self._has_answered = True

    def _reply(self) -> Reading[None]:
        text, reply_format = self._text, self._format
        if reply_format.thought:
            yield from self._thought(reply_format.thought)
            while reply_format.answer_starts and (yield from text.peek([reply_format.thought.start])):
                yield from self._thought(reply_format.thought)  # gpt-oss may write several
        form = reply_format.form if reply_format.calls != "none" else None
        openers = list(filter(None, form.openers)) if form else []
        if form:
            bare = self._heads if "" in form.openers else ()
            found = yield from text.peek([*openers, *bare, *reply_format.answer_starts])
            if found and found not in reply_format.answer_starts:
                yield from text.skip(openers)
                yield from self._block(form)
        yield from text.skip(reply_format.answer_starts)
        # Beside a schema or a pattern, a call can only come first.
        is_free = reply_format.answer is None or self._has_called
        while (yield from text.until(openers * is_free, functools.partial(self._emit, "content"), "\n" * bool(form))):
            assert form
            yield from self._block(form)

    def _thought(self, form: ReasoningForm) -> Reading[None]:
        text = self._text
        if self._format.thinking == "may" or self.thought_end:
            while not text.held.strip() and not text.is_final:
                yield
            if not (yield from text.skip([text.held.removesuffix(text.held.lstrip()) + form.start])):
                return
        yield from text.skip_line_ends()
        if (yield from text.until([form.end], functools.partial(self._emit, "reasoning"), "\n")):
            self.thought_end = text.taken
        yield from text.skip_line_ends()

    def _block(self, form: CallForm) -> Reading[None]:
        """The grammar has enforced its shape, so whatever is missing was cut off."""
        text, self._has_called, self.is_in_call = self._text, True, True
        arguments = ArgumentsReader(text, functools.partial(self._emit, "arguments"))
        ends = [tail + form.closer for tail in form.tails]
        yield from text.skip(form.leads)
        while head := (yield from text.skip(self._heads)):
            self.is_in_call = True
            self._emit("name", name := self._heads[head])
            if not (yield from arguments.read(form.arguments, self._format.functions[name].alternatives, ends)):
                break
            self.is_in_call = False
            yield from text.skip(form.tails)
            if (yield from text.skip([form.closer] if form.closer or form.separator is None else [])) is not None:
                yield from text.skip_line_ends()
                return
            yield from text.skip([form.separator or ""])
        while True:
            yield
