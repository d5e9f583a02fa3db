"""Finds out from a chat template how its model marks reasoning and function calls."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from forerun.errors import ForerunError
from forerun.loader import Checkpoint
from forerun.text.conversations import render_conversation
from forerun.text.templates import template_source

THINK, END_THINK = "<think>", "</think>"


class CallForm(NamedTuple):
    """A call is `opener`, `head`, the arguments, "}", and `closer`, with `padding` inside the outer two."""

    opener: str
    closer: str
    padding: str
    key: str
    separator: str  # between two calls

    def head(self, name: str) -> str:
        return f'{self.padding}{{"name": "{name}", "{self.key}": '

    @property
    def tail(self) -> str:
        return "}" + self.padding + self.closer

    def write(self, name: str, arguments: Any) -> str:
        return (
            self.opener
            + self.head(name)
            + (arguments if isinstance(arguments, str) else json.dumps(arguments))
            + self.tail
        )


CALL_FORMS = {
    "hermes": CallForm("<tool_call>", "</tool_call>", "\n", "arguments", "\n"),
    "llama3": CallForm("", "", "", "parameters", "; "),
}
_SIGNS = {"hermes": r"""<tool_call>\s*\{\s*["'](name|arguments)""", "llama3": r'\{"name": [^{}]*"parameters": '}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}}},
    }
]
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "g", "arguments": {"x": "y"}}}


def call_form_of(model: Checkpoint, name: str) -> CallForm | None:
    if name != "auto":
        return CALL_FORMS[name]
    question = {"role": "user", "content": "Call it."}
    result = {"role": "tool", "content": "1", "tool_call_id": _CALL["id"]}
    # A template that does not write earlier calls still shows their form in its instructions.
    for conversation in ([question, {"role": "assistant", "tool_calls": [_CALL]}, result], [question]):
        with suppress(ForerunError):
            text = render_conversation(model, conversation, {}, _TOOLS).text
            text = re.sub(r'\{"name": "f"', "", text)  # the list of tools looks like a Llama 3 call
            return next((CALL_FORMS[form] for form, sign in _SIGNS.items() if re.search(sign, text)), None)
    return None


def takes_several_calls(model: Checkpoint) -> bool:
    """Llama 3's template refuses a message with two calls, so a reply with two could not be sent back."""
    conversation = [{"role": "user", "content": "Call it."}, {"role": "assistant", "tool_calls": [_CALL, _CALL]}]
    try:
        render_conversation(model, conversation, {}, _TOOLS)
    except ForerunError:
        return "tool_calls" not in template_source(model)  # the server then writes them into the content
    return True


def thinks(model: Checkpoint) -> bool:
    """Qwen's templates that do not think still tidy up reasoning, which does no harm: thinking is then optional."""
    return THINK in (source := template_source(model)) or END_THINK in source


def thinking_after(prompt: str, continued: str | None = None) -> str:
    """Whether a model that thinks has "begun" to at the end of this prompt, "may" do so, or is "done".

    `continued` is the start of the reply, if the prompt ends with one.
    """
    if continued:
        return "begun" if prompt.rfind(THINK) > prompt.rfind(END_THINK) and THINK in continued else "done"
    end = prompt.rstrip()
    return "begun" if end.endswith(THINK) else "done" if end.endswith(END_THINK) else "may"
