"""What a reply may consist of, and the grammar that holds it to that."""

import re
from dataclasses import dataclass, field
from typing import Literal

from forerun.replies.arguments import Arguments
from forerun.replies.dialect import Thinking
from forerun.replies.forms import NAME, CallForm, ReasoningForm
from forerun.replies.lark import ANY, MARKUP, Lark
from forerun.replies.notation import GEMMA_QUOTE
from forerun.structured.grammar import Vocabulary, text_rule

Calls = Literal["none", "auto", "required"]

_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] ?|.', re.DOTALL)


@dataclass
class ReplyFormat:
    reasoning: ReasoningForm | None = None
    thinking: Thinking = "done"
    answer: str | None = None  # a Lark rule for the content; None is any text
    form: CallForm | None = None  # None unless the request has tools
    functions: dict[str, Arguments] = field(default_factory=dict)
    calls: Calls = "none"
    parallel: bool = True

    @property
    def thought(self) -> ReasoningForm | None:
        """None if the reply can have none."""
        return None if self.thinking == "done" else self.reasoning

    @property
    def answer_starts(self) -> tuple[str, ...]:
        return self.thought.answer_starts if self.thought else ()

    @property
    def heads(self) -> dict[str, str]:
        """Each spelling of the start of a call, with its function's name."""
        spellings = self.form.heads if self.form else ()
        return {head.replace(NAME, name): name for name in self.functions for head in spellings}

    @property
    def markers(self) -> set[str]:
        """The texts that the reader must see, even if they are special tokens."""
        texts = [self.thought.start, self.thought.end, *self.answer_starts] if self.thought else []
        if form := self.form:
            notation = form.arguments
            texts += [*form.openers, *form.heads, *form.tails, form.closer, form.separator or ""]
            texts += [notation.before, notation.between, *notation.after, GEMMA_QUOTE]
        return set(MARKUP.findall(" ".join(texts)))

    @property
    def is_free(self) -> bool:
        """Whether plain text of any kind will do for an answer."""
        return self.answer is None and self.calls != "required"

    @property
    def needs_grammar(self) -> bool:
        return bool(self.answer or self.form)


def lark_of(reply_format: ReplyFormat, vocabulary: Vocabulary) -> str:
    lark, form, thought = Lark(vocabulary), reply_format.form, reply_format.thought
    starts = [f"/\\s*/ {text_rule(thought.start)}"] if thought and reply_format.thinking == "may" else []
    if form and "" in form.openers and not reply_format.answer_starts:
        starts += map(text_rule, reply_format.heads)
    text = lark.without(form.openers if form else (), f"{ANY} & ~(({' | '.join(starts)}) {ANY})" if starts else ANY)
    header, replies = lark.one_of(reply_format.answer_starts), []
    if reply_format.calls != "required":
        replies.append(f"{header} {lark.rule(reply_format.answer or text)}")
    if form and reply_format.calls != "none":
        replies += _with_calls(lark, reply_format, form, header, text)
    whole = answer = f"({' | '.join(replies)})"
    if thought:
        gap = " /\\n{1,2}/?" * (not header)
        whole = f"{lark.until(lark.without([thought.end]), thought.end)}{gap} {answer}"
        if reply_format.is_free:  # a model that has answered within its thought would ramble if it could not stop
            whole += f" | {lark.without([thought.end, *(form.openers if form else ())])}"
        if reply_format.thinking == "may":  # GLM-4.5 starts a line first
            start = lark.one_of([thought.start, "\n" * (not header) + thought.start])
            whole = f"{start} ({whole}) | {answer}"
    return "\n".join([f"start: {whole}", *lark.lines])


def _with_calls(lark: Lark, reply_format: ReplyFormat, form: CallForm, header: str, text: str) -> list[str]:
    def spelt(head: str) -> str:
        if reply_format.answer and head.startswith("{"):  # in JSON's own lexemes, or no answer could start alike
            return " ".join(map(text_rule, _JSON_LEXEME.findall(head)))
        return lark.marker(head)

    calls = (
        f"({' | '.join(spelt(head.replace(NAME, name)) for head in form.heads)}) {lark.rule(arguments.rule)}"
        for name, arguments in reply_format.functions.items()
    )
    call = lark.rule(f"({' | '.join(calls)}) {lark.one_of(form.tails)}")
    more = f"({lark.marker(form.separator)} {call})*" if reply_format.parallel and form.separator is not None else ""
    block = lark.rule(f"{lark.one_of(form.leads)} {call} {more} {lark.marker(form.closer)}")
    has_blocks, opener = reply_format.parallel and form.separator is None, lark.one_of(form.openers)
    if not reply_format.is_free:
        return [f"{opener} {block}" + f" ({lark.marker(form.gap)} {opener} {block})*" * has_blocks]
    after_text = f"({' | '.join(lark.until(text, one) for one in form.openers if one)}) {block}"
    return [f"{header} ({after_text})+ {text}" if has_blocks else f"{header} {after_text}"] + [block] * (
        "" in form.openers
    )
