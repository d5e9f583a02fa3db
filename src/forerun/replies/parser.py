"""Sorts a reply's text into reasoning, content and calls. The result does not depend on how the text is cut up."""

import functools
from typing import Literal, NamedTuple

from forerun.replies.forms import CallForm, ReasoningForm
from forerun.replies.reply_format import ReplyFormat
from forerun.replies.scanner import Reading, Scanner
from forerun.replies.to_json import ArgumentsReader
from forerun.utils.markdown import LINE, TEXT, Markers, Place

Field = Literal["reasoning", "content", "name", "arguments"]

_BLANKS = " \t\r\n"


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
        thought, place = reply_format.thought, LINE
        marker = (yield from self._thought()) if thought and (yield from self._begins_with(thought)) else None
        if (form := reply_format.form) and reply_format.calls != "none" and not marker:
            bare = self._heads if "" in form.openers else ()
            found = yield from text.peek([*reply_format.openers, *bare, *reply_format.answer_starts])
            if found and found not in reply_format.answer_starts:
                marker = found
        again = reply_format.after_thought() if self.thought_end else None
        while True:
            if marker and form:
                place = yield from self._block(form, marker)
            elif marker:  # the model has opened or closed another thought
                text.take(len(marker))
                yield from self._thought() if thought and marker == thought.start else text.skip_line_ends()
            yield from text.skip(reply_format.answer_starts if not self._has_called else ())
            # Beside a schema or a pattern, a call can only come first.
            markers = again or (reply_format.in_content() if not reply_format.answer or self._has_called else Markers())
            trim = "\n" if reply_format.openers else ""
            if not (marker := (yield from text.prose(markers, place, functools.partial(self._emit, "content"), trim))):
                return

    def _begins_with(self, form: ReasoningForm) -> Reading[bool]:
        text = self._text
        if self._format.thinking == "begun":
            return True
        while not text.held.lstrip(_BLANKS) and not text.is_final:
            yield
        return bool((yield from text.skip([text.held.removesuffix(text.held.lstrip(_BLANKS)) + form.start])))

    def _thought(self) -> Reading[str | None]:
        """Gives the marker of a call, if that is what ends it."""
        text, form = self._text, self._format.thought
        assert form
        yield from text.skip_line_ends()
        marker = yield from text.prose(
            self._format.in_thought(), LINE, functools.partial(self._emit, "reasoning"), "\n"
        )
        text.take(len(form.end) if marker == form.end else 0)
        if marker and not self._has_answered:
            self.thought_end = text.taken
        if marker != form.end:
            return marker
        yield from text.skip_line_ends()
        return None

    def _block(self, form: CallForm, marker: str) -> Reading[Place]:
        """The grammar has enforced its shape, so whatever is missing was cut off. It gives where the text goes on."""
        text, self._has_called, self.is_in_call = self._text, True, True
        arguments = ArgumentsReader(text, functools.partial(self._emit, "arguments"))
        heads, tails, closers = self._heads, form.tails, [form.closer] if form.closer or form.separator is None else []
        if marker in (bare := self._format.bare_heads):
            heads = {head.lstrip(): name for head, name in heads.items() if name == bare[marker]}
            tails, closers = tuple(tail.rstrip() for tail in tails), [f"\n{form.closer}", ""]
        else:
            yield from text.skip(self._format.openers)
        ends = [tail + closer for tail in tails for closer in closers or [""]]
        yield from text.skip(form.leads)
        while head := (yield from text.skip(heads)):
            self.is_in_call = True
            self._emit("name", name := heads[head])
            if not (yield from arguments.read(form.arguments, self._format.functions[name].alternatives, ends)):
                break
            self.is_in_call = False
            yield from text.skip(tails)
            if (yield from text.skip(closers)) is not None:
                place = LINE if (yield from text.next_character()) == "\n" else TEXT
                yield from text.skip_line_ends()
                return place
            yield from text.skip([form.separator or ""])
        while True:
            yield
