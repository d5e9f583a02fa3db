"""Puts the reasoning and the calls of earlier replies where the model's template looks for them."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from forerun.errors import PromptError
from forerun.loader import Checkpoint
from forerun.replies.dialect import reasoning_form_of, writes_calls
from forerun.replies.forms import ID, CallForm, ReasoningForm
from forerun.text.conversations import with_parsed_arguments
from forerun.text.templates import template_source
from forerun.utils.jsonl import text_of

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # each template reads one, and each client sends one
_SHORT_IDS = re.compile(rf"id(?:'\])? ?\| ?length != {len(ID)}")


def for_template(model: Checkpoint, conversation: Any, form: CallForm | None = None, may_think: bool = True) -> Any:
    """With a `form`, calls are written into the content if need be. A malformed message is left for its check."""
    if not isinstance(conversation, list | tuple):
        return conversation
    reasoning, messages = reasoning_form_of(model), []
    has_short_ids, inline = bool(_SHORT_IDS.search(template_source(model))), None if writes_calls(model) else form
    wants_thought = may_think and "enable_thinking" in template_source(model)
    for number, message in enumerate(conversation, 1):
        if isinstance(message, Mapping) and isinstance(content := text_of(message.get("content") or ""), str):
            message = _with_short_ids(message) if has_short_ids else dict(message)
            calls = message.pop("tool_calls", None) if inline else None
            if inline and calls:
                written = inline.write(_functions_of(number, calls))
                message["content"] = content = "\n".join(filter(None, [content, written]))
            if inline and message.get("role") == "tool" and not content.startswith(inline.result.partition("{")[0]):
                message["content"] = inline.result.format(content)  # or the model takes it for the user's words
            if reasoning and message.get("role") == "assistant":
                thought = next(
                    (text for name in _REASONING_FIELDS if isinstance(text := message.get(name), str) and text), ""
                )
                if thought and thought.strip() == content.strip():  # it answered within its thought
                    thought, message = (
                        "",
                        {key: value for key, value in message.items() if key not in _REASONING_FIELDS},
                    )
                # SmolLM3 tends to make a call again if no thought stands before it, and even an empty one will do.
                if thought or (calls and wants_thought and reasoning.end not in content):
                    _place(message, thought, content, reasoning, is_inline=reasoning.is_inline or bool(calls))
        messages.append(message)
    return messages


def _functions_of(number: int, calls: Any) -> list[tuple[str, Any]]:
    """The name and arguments of each call, which may have them under `function` or at its top."""
    try:
        functions = [with_parsed_arguments({"function": call.get("function", call)})["function"] for call in calls]
        return [(one["name"], one.get("arguments", {})) for one in functions]
    except (AttributeError, KeyError, TypeError):
        raise PromptError(f"the tool_calls of message {number} must be a list of calls, each with a name") from None


def _place(message: dict[str, Any], thought: str, content: str, form: ReasoningForm, is_inline: bool) -> None:
    if is_inline:
        message["content"] = form.padding.join([form.start, thought, form.end, "", content])
        return
    if form.answer_starts and content and message.get("tool_calls"):  # gpt-oss's template has one place for both
        thought, message["content"] = f"{thought}\n\n{content}", ""
    message.update(dict.fromkeys(_REASONING_FIELDS, thought))


def _with_short_ids(message: Mapping[str, Any]) -> dict[str, Any]:
    """Mistral's templates take only ids of nine characters, and a client may send any."""

    def shortened(holder: Any, key: str) -> Any:
        given = holder.get(key) if isinstance(holder, Mapping) else None
        if not isinstance(given, str) or (len(given) == len(ID) and given.isalnum()):
            return holder
        return {**holder, key: hashlib.sha256(ascii(given).encode()).hexdigest()[: len(ID)]}

    changed = dict(shortened(message, "tool_call_id"))
    if isinstance(calls := message.get("tool_calls"), list | tuple):
        changed["tool_calls"] = [shortened(call, "id") for call in calls]
    return changed
