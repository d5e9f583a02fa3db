"""What a chat reply may consist of, and the grammar that holds it to that."""

from dataclasses import dataclass, field

from forerun.server.replies.dialect import END_THINK, THINK, CallForm
from forerun.structured.grammar import Vocabulary, text_rule

_ANY = "/(?s:.*)/"
_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before a call


@dataclass
class ReplyFormat:
    thinking: str = "done"  # see `thinking_after`
    answer: str | None = None  # a Lark rule for the content; None is any text
    form: CallForm | None = None  # None unless the request has tools
    functions: dict[str, str] = field(default_factory=dict)  # a Lark rule for the arguments of each
    calls: str = "none"  # "none", "auto" or "required"
    parallel: bool = True

    @property
    def markers(self) -> list[str]:
        """The texts that the reader must see, even if they are special tokens."""
        thinking = [] if self.thinking == "done" else [THINK, END_THINK]
        return thinking + ([self.form.opener, self.form.closer] if self.form and self.form.opener else [])

    @property
    def needs_grammar(self) -> bool:
        return bool(self.answer or self.form)


def lark_of(reply_format: ReplyFormat, vocabulary: Vocabulary) -> str:
    lark = _Lark(vocabulary)
    form, replies = reply_format.form, []
    # Free text never spells a marker, so the reader finds just those that the grammar saw.
    banned = [] if reply_format.thinking != "may" else [lark.terminal(f"/\\s*/ {text_rule(THINK)} {_ANY}")]
    if form and form.opener:
        banned.append(lark.containing(form.opener))
    elif form:
        banned += [lark.terminal(f"{text_rule(form.head(name))} {_ANY}") for name in reply_format.functions]
    text = lark.terminal(" & ".join([_ANY, *(f"~{name}" for name in banned)]))
    if reply_format.calls != "required":
        replies.append(lark.rule(reply_format.answer or text))
    if form and reply_format.calls != "none":
        replies.append(_calls(lark, reply_format, form, text))
    thought = ""
    if reply_format.thinking != "done":
        free = lark.terminal(f"{_ANY} & ~{lark.containing(END_THINK)}")
        thought = f"{lark.until(free, END_THINK)} /\\n{{1,2}}/?"
        thought = thought if reply_format.thinking == "begun" else f"({lark.marker(THINK)} {thought})?"
    return "\n".join([f"start: {thought} ({' | '.join(replies)})", *lark.lines])


def _calls(lark: "_Lark", reply_format: ReplyFormat, form: CallForm, text: str) -> str:
    # The head is cut into JSON's own lexemes, so that an answer which starts alike stays possible.
    start = " ".join(map(text_rule, filter(None, [form.padding, "{", '"name"', ": "])))
    middle = " ".join(map(text_rule, [", ", f'"{form.key}"', ": "]))
    calls = []
    for name, arguments in reply_format.functions.items():
        quoted = text_rule(f'"{name}"')
        head = f"{start} {quoted} {middle}" if reply_format.answer else text_rule(form.head(name))
        calls.append(f"{head} {lark.rule(arguments)}")
    body = lark.rule(f"({' | '.join(calls)}) {text_rule('}' + form.padding)} {lark.marker(form.closer)}")
    if form.opener and reply_format.calls == "auto" and not reply_format.answer:
        call = f"{lark.until(text, form.opener)} {body}"
        return f"({call})+ {text}" if reply_format.parallel else call
    opener = lark.marker(form.opener)
    tag = f"{lark.marker(_PYTHON_TAG)}?" if not form.opener and lark.is_special(_PYTHON_TAG) else ""
    more = f"({text_rule(form.separator)} {opener} {body})*" if reply_format.parallel else ""
    return f"{tag} {opener} {body} {more}"


class _Lark:
    """Gathers definitions. Each method gives what refers to its own."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.lines: list[str] = []

    def rule(self, body: str, attributes: str = "") -> str:
        self.lines.append(f"{(name := f'rule{len(self.lines)}')}{attributes}: {body}")
        return name

    def terminal(self, body: str) -> str:
        self.lines.append(f"{(name := f'TEXT{len(self.lines)}')}: {body}")
        return name

    def is_special(self, text: str) -> bool:
        return self._vocabulary.special_id(text) is not None

    def marker(self, text: str) -> str:
        token = self._vocabulary.special_id(text)
        return f"<[{token}]>" if token is not None else text_rule(text) if text else ""

    def containing(self, text: str) -> str:
        return self.terminal(f"{_ANY} {text_rule(text)} {_ANY}")

    def until(self, text: str, marker: str) -> str:
        """The terminal `text`, up to and with the first marker."""
        if self.is_special(marker):
            return f"{text} {self.marker(marker)}"
        return self.rule(f"{text} {text_rule(marker)}", "[lazy]")
