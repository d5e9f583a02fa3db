"""Finds out from a chat template which forms its model uses."""

import re
from contextlib import suppress
from typing import Any, Literal

from forerun.errors import ForerunError
from forerun.loader import Checkpoint
from forerun.replies.forms import CALL_FORMS, REASONING_FORMS, CallForm, ReasoningForm
from forerun.text.conversations import render_conversation
from forerun.text.probes import ChatTemplate
from forerun.text.templates import template_source

Thinking = Literal["may", "begun", "done"]

_PARAMETERS = {"type": "object", "properties": {}}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": _PARAMETERS}}]
_CALL: Any = {"id": "abcdefghi", "type": "function", "function": {"name": "g", "arguments": {"x": 1}}}
_QUESTION = {"role": "user", "content": "Call it."}


def call_form_of(model: Checkpoint, name: str = "auto") -> CallForm | None:
    """The form that spells a call as the template does. Failing that, the one whose sign is in the prompt."""
    if name != "auto":
        return CALL_FORMS[name]
    result = {"role": "tool", "content": "1", "tool_call_id": _CALL["id"]}
    text = _rendered(model, [_QUESTION, {"role": "assistant", "tool_calls": [_CALL]}, result])
    text = text or _rendered(model, [_QUESTION])
    forms = CALL_FORMS.values()
    written = (form for form in forms if form.write([("g", {"x": 1})], _CALL["id"]) in text)
    return next(written, None) or next((form for form in forms if form.sign and re.search(form.sign, text)), None)


def takes_several_calls(model: Checkpoint) -> bool:
    """Llama 3's template refuses a message with two calls, so its model has never seen one."""
    with suppress(ForerunError):
        return not writes_calls(model) or any(ChatTemplate(model, None, tools).takes("UMTT") for tools in (True, False))
    return False


def writes_calls(model: Checkpoint) -> bool:
    """SmolLM3's template, for one, expects earlier calls within the content."""
    return "tool_calls" in template_source(model)


def reasoning_form_of(model: Checkpoint) -> ReasoningForm | None:
    """Qwen's templates that do not think still tidy up reasoning, which does no harm: thinking is then optional."""
    source = template_source(model)
    return next((form for form in REASONING_FORMS.values() if form.start.strip() in source or form.end in source), None)


def thinking_after(form: ReasoningForm | None, prompt: str, continued: str | None = None) -> Thinking:
    """Whether the model has "begun" to think at the end of this prompt, "may" do so, or is "done".

    `continued` is the start of the reply, if the prompt ends with one.
    """
    if form is None:
        return "done"
    if continued:
        return "begun" if prompt.rfind(form.start) > prompt.rfind(form.end) and form.start in continued else "done"
    end = prompt.rstrip()
    if end.endswith(form.start.rstrip()):
        return "begun"
    # gpt-oss ends each message in the way that it ends a thought.
    return "done" if end.endswith(form.end) and not form.answer_starts else "may"


def _rendered(model: Checkpoint, conversation: list[Any]) -> str:
    """Empty if the template refuses it. DeepSeek's writes calls, and leaves the list of tools to the system message."""
    for tools in (_TOOLS, None):
        with suppress(ForerunError):
            return render_conversation(model, conversation, {}, tools).text
    return ""
