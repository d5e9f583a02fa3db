"""The grammar that holds a reply to its format. Each rule stands for the whole reply up to some point."""

import re

from forerun.replies.forms import NAME, CallForm, ReasoningForm
from forerun.replies.lark import ANY, MARKUP, Lark
from forerun.replies.prose import Prose
from forerun.replies.reply_format import ReplyFormat
from forerun.structured.grammar import Vocabulary, text_rule

_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] ?|.', re.DOTALL)
_NOTHING = '""'


def lark_of(reply_format: ReplyFormat, vocabulary: Vocabulary) -> str:
    return _Grammar(reply_format, Lark(vocabulary)).text()


class _Grammar:
    def __init__(self, reply_format: ReplyFormat, lark: Lark) -> None:
        self._format, self._lark = reply_format, lark
        self._header = lark.one_of(reply_format.answer_starts)
        self._ends: list[str] = []  # the ways for a reply to end
        self._opened: list[str] = []  # to reach a block of calls
        self._bare: list[str] = []  # and to reach the name of a function, with no opener
        self._called = lark.name()  # after a block

    def text(self) -> str:
        reply_format, lark = self._format, self._lark
        starts = [_NOTHING] if reply_format.thinking != "begun" or not reply_format.thought else []
        if reply_format.thought:
            starts.append(self._thought(reply_format.thought))
        start = lark.rule(" | ".join(starts))
        if reply_format.calls != "required":
            if reply_format.answer:
                self._ends.append(f"{start} {self._header} {lark.rule(reply_format.answer)}")
            else:
                self._content(lark.rule(f"{start} {self._header}"))
        if reply_format.form and reply_format.calls != "none":
            self._calls(reply_format.form, start)
        return "\n".join([f"start: {' | '.join(self._ends)}", *lark.lines])

    def _thought(self, thought: ReasoningForm) -> str:
        """Up to the answer."""
        reply_format, lark, form = self._format, self._lark, self._format.form
        start = _NOTHING
        if reply_format.thinking == "may":  # GLM-4.5 starts a line first
            start = lark.one_of([thought.start, ("" if self._header else "\n") + thought.start])
        if form and form.is_quotable:
            prose = self._prose(form, lark.rule(start), [], end=thought.end)
            ended, stopped = prose.until_marker("anywhere", thought.end), prose.until("anywhere")
            prose.finish()
        else:
            ended = f"{start} {lark.until(lark.without([thought.end]), thought.end)}"
            stopped = f"{start} {lark.without([thought.end, *(form.openers if form else ())])}"
        if reply_format.is_free:  # a model that has answered within its thought would ramble if it could not stop
            self._ends.append(stopped)
        return ended + ("" if self._header else " /\\n{1,2}/?")

    def _content(self, start: str) -> None:
        """Free text, and the calls within it."""
        reply_format, lark, form, thought = self._format, self._lark, self._format.form, self._format.thought
        unlike = [f"/\\s*/ {text_rule(thought.start)}"] if thought and reply_format.thinking == "may" else []
        if form and "" in form.openers and not self._header:
            unlike += map(text_rule, reply_format.heads)
        first = f"{ANY} & ~(({' | '.join(unlike)}) {ANY})" if unlike else ""
        if form and form.is_quotable:
            prose = self._prose(form, start, [thought.start, thought.end] if thought else [], first=first)
            if self._has_blocks(form) and reply_format.calls != "none":
                prose.resume(self._called)
            self._ends.append(prose.until("anywhere"))
            prose.finish()
        else:
            text = lark.without(form.openers if form else (), first or ANY)
            self._ends.append(f"{start} {text}")
            self._opened += [f"{start} {lark.until(text, opener)}" for opener in reply_format.openers]

    def _prose(self, form: CallForm, start: str, unsaid: list[str], end: str = "", first: str = "") -> Prose:
        reply_format, lark, thought = self._format, self._lark, self._format.thought
        openers = list(filter(None, form.openers))
        lead, _, after_name = form.heads[0].strip().partition(NAME)
        unsaid = [*unsaid, *(opener for opener in openers if opener not in reply_format.openers)]
        shown = sorted(reply_format.markers - set(MARKUP.findall(end)))
        prose = Prose(lark, start, shown, unsaid, first)
        own = {*openers, *(MARKUP.findall(thought.start + thought.end) if thought else ())}
        prose.allow_mentions(openers, reply_format.closer, [token for token in shown if token not in own])
        self._opened += [prose.until_marker("prose", opener) for opener in reply_format.openers]
        if reply_format.bare_heads:
            self._bare.append(before_name := lark.rule(prose.until_marker("prose", lead)))
            names = " | ".join(text_rule(name + after_name) for name in reply_format.functions)
            prose.resume(before_name, first=f"~({lark.terminal(names)} {ANY})")
        return prose

    def _has_blocks(self, form: CallForm) -> bool:
        return self._format.parallel and form.separator is None

    def _calls(self, form: CallForm, start: str) -> None:
        reply_format, lark = self._format, self._lark

        def spelt(head: str) -> str:
            if reply_format.answer and head.startswith("{"):  # in JSON's own lexemes, or no answer could start alike
                return " ".join(map(text_rule, _JSON_LEXEME.findall(head)))
            return lark.marker(head)

        arguments = {name: lark.rule(own.rule) for name, own in reply_format.functions.items()}
        calls = (
            f"({' | '.join(spelt(head.replace(NAME, name)) for head in form.heads)}) {rule}"
            for name, rule in arguments.items()
        )
        call = lark.rule(f"({' | '.join(calls)}) {lark.one_of(form.tails)}")
        has_more = reply_format.parallel and form.separator is not None
        more = f"({lark.marker(form.separator or '')} {call})*" if has_more else ""
        block = f"{lark.one_of(form.leads)} {call} {more} {lark.marker(form.closer)}"
        if not reply_format.is_free:
            self._opened.append(f"{start} {lark.one_of(form.openers)}")
            if self._has_blocks(form):
                self._opened.append(f"{self._called} {lark.marker(form.gap)} {lark.one_of(form.openers)}")
        elif "" in form.openers:
            self._opened.append(start)
        ways = [f"({' | '.join(self._opened)}) {block}"]
        if self._bare:
            rest = form.heads[0].partition(NAME)[2]
            named = " | ".join(f"{text_rule(name + rest)} {rule}" for name, rule in arguments.items())
            ending = lark.one_of(["\n" + form.closer, "\n", ""])
            ways.append(f"({' | '.join(self._bare)}) ({named}) {lark.marker(form.tails[0].rstrip())} {ending}")
        lark.lines.append(f"{self._called}: {' | '.join(ways)}")
        self._ends.append(self._called)
