"""What a reply may consist of, and the markers that divide it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from forerun.replies.arguments import Arguments
from forerun.replies.dialect import Thinking
from forerun.replies.forms import NAME, CallForm, ReasoningForm
from forerun.replies.lark import MARKUP
from forerun.replies.notation import GEMMA_QUOTE
from forerun.utils.markdown import Markers

Calls = Literal["none", "auto", "required"]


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

    @property
    def openers(self) -> list[str]:
        """Those after which a call follows, in the midst of a text."""
        return list(filter(None, self.form.openers)) if self.form and self.calls != "none" else []

    @property
    def bare_heads(self) -> dict[str, str]:
        """The heads that start a call without an opener, each with its function's name."""
        is_allowed = self.form is not None and self.form.may_lack_opener and self.calls != "none"
        return {head.strip(): name for head, name in self.heads.items()} if is_allowed else {}

    @property
    def closer(self) -> str:
        """If it is a tag, as in "within <tool_call></tool_call>", which speaks of calls and makes none."""
        return self.form.closer if self.form and MARKUP.fullmatch(self.form.closer) else ""

    def in_thought(self, spell: Callable[[str], str] = str) -> Markers:
        """The markers that end a thought. A model may start a call without closing the thought."""
        assert self.thought
        if self.form and self.form.is_quotable:
            return self._of_calls(spell, self.thought.end)
        return Markers([spell(self.thought.end)])

    def in_content(self) -> Markers:
        """The markers that start a call."""
        return self._of_calls(str) if self.form and self.form.is_quotable else Markers(self.openers)

    def after_thought(self, spell: Callable[[str], str] = str) -> Markers | None:
        """The markers of a further thought, in the answer. None if a grammar rules those out."""
        if self.thought is None or self.needs_grammar:
            return None
        both = [spell(self.thought.start), spell(self.thought.end)]
        return Markers(both) if self.answer_starts else Markers(unless_mentioned=both)

    def _of_calls(self, spell: Callable[[str], str], *anywhere: str) -> Markers:
        ends, heads, openers = ([*map(spell, markers)] for markers in (anywhere, self.bare_heads, self.openers))
        return Markers(ends, heads, openers, spell(self.closer))
