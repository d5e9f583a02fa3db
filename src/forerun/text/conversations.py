"""Checks a conversation, and writes it out with the model's chat template."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from forerun.errors import OptionError, PromptError, one_line
from forerun.loader import Checkpoint
from forerun.sequence import Chat
from forerun.text.dropped import Message, arrangements, dropped_by
from forerun.text.special_tokens import MARK, as_text, message_as_text
from forerun.text.templates import template_source
from forerun.utils.jsonl import text_of
from forerun.utils.log import notice_once

Conversation = Sequence[Mapping[str, Any]]
Tools = Sequence[Any]  # OpenAI's descriptions of functions, or whatever else transformers takes

_TEXTS = {"tools", "documents"}  # a template's arguments that hold more of the prompt
_USERS_WORDS = "FORERUN-USER"
_TOOLS_REMEDY = "give it one that takes them, such as --chat-template chatml-tools for a ChatML model"


class Rendered(NamedTuple):
    chat: Chat
    preamble: str  # what any chat with the same system messages, tools and arguments has before the user's words

    @property
    def text(self) -> str:
        return self.chat.text


def render_conversation(
    model: Checkpoint, conversation: object, template_kwargs: Mapping[str, Any], tools: Tools | None = None
) -> Rendered:
    """For `encode_rendered`. Every message is in it, or the conversation is refused."""
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        raise PromptError("a conversation is a list of one or more messages, such as {'role': 'user', 'content': 'Hi'}")
    if not isinstance(tools, list | tuple | None):
        raise OptionError(f"tools must be a list, not {type(tools).__name__}")
    source = str(template_kwargs.get("chat_template") or template_source(model))
    messages = given = [_checked_message(number, message) for number, message in enumerate(conversation, 1)]
    if not source:
        raise PromptError(
            f"{model.name} has no chat template; give it raw text, with LLM.generate, --raw or /v1/completions"
        )
    defaults = {"add_generation_prompt": not template_kwargs.get("continue_final_message")}
    arguments: dict[str, Any] = {**defaults, **template_kwargs, "tokenize": False} | ({"tools": tools} if tools else {})
    if not model.parse_special:
        said = [name for name in arguments if name != "chat_template" and not name.endswith("_token")]
        try:
            messages = [message_as_text(model.tokenizer, source, message) for message in messages]
            arguments |= {name: as_text(model.tokenizer, source, arguments[name]) for name in said}
        except RecursionError:
            raise PromptError("the conversation is nested too deeply") from None

    def render(messages: list[Message], **changes: Any) -> str:
        return str(model.tokenizer.apply_chat_template(messages, **arguments | changes))

    as_given = messages
    messages, text = _whole(f"the chat template of {model.name}", render, messages, source)
    for name in sorted(name for name in _TEXTS if arguments.get(name)):
        without = None
        with suppress(Exception):  # a template that cannot do without them does not ignore them
            without = render(messages, **{name: None})
        if text == without:
            remedy = _TOOLS_REMEDY if name == "tools" else "put them in a message"
            raise OptionError(f"the chat template of {model.name} ignores {name}; {remedy}")
    if "tool_calls" not in source and any("tool_calls" in message for message in messages):
        raise OptionError(f"the chat template of {model.name} ignores tool_calls in messages; {_TOOLS_REMEDY}")
    preamble = _preamble(render, as_given, source)
    return Rendered(Chat(given, template_kwargs, preamble if any(map(arguments.get, _TEXTS)) else "", text), preamble)


def _preamble(render: Callable[..., str], messages: list[Message], source: str) -> str:
    """Only drafters and the cache read it, so a template that refuses this shorter conversation costs nothing but speed."""
    systems = itertools.takewhile(lambda message: message["role"] in ("system", "developer"), messages)
    with suppress(Exception):
        opening = [*systems, {"role": "user", "content": _USERS_WORDS}]
        return _whole("it", render, opening, source)[1].rpartition(_USERS_WORDS)[0]
    return ""


def _whole(
    template: str, render: Callable[[list[Message]], str], given: list[Message], source: str
) -> tuple[list[Message], str]:
    """The first arrangement of the messages that the template takes and leaves nothing out of, and its text."""
    refusal: PromptError | None = None
    for numbered, changes in arrangements(given, source):
        messages = [message for _, message in numbered]
        try:
            text = render(messages)
        except Exception as error:  # a template may raise anything
            cause = one_line(ValueError(str(error).replace(MARK, "")))
            refusal = refusal or PromptError(f"{template} refused the conversation: {cause}")
            continue
        dropped = [one for one in dropped_by(render, numbered) if one.part != "tool_calls" or "tool_calls" in source]
        if lost := next((one for one in dropped if one.part != "remark"), None):
            what = f"message {lost.number}, whose role is {lost.role!r}"
            what = f"a call in message {lost.number}" if lost.part == "tool_calls" else what
            refusal = PromptError(f"{template} leaves out {what}; change that message, or use another template")
            continue
        for change in changes:
            notice_once(f"{template} cannot take {change}")
        if dropped:  # the model's own words, which Llama 3 and others were trained not to see again
            notice_once(f"{template} leaves out what the assistant said beside a call")
        return messages, text
    assert refusal
    raise refusal


def _checked_message(number: int, message: object) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f"message {number} must be a dictionary with a 'role' and a 'content'")
    checked = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise PromptError(f"the tool_calls of message {number} must be a list, not {type(calls).__name__}")
        checked["tool_calls"] = [with_parsed_arguments(call) for call in calls]
    checked["content"] = content = text_of(checked.get("content", "" if message["role"] == "assistant" else None))
    if isinstance(content, list):
        raise PromptError(f"the content of message {number} must be text; Forerun reads no image, sound or file")
    if not isinstance(content, str):
        raise PromptError(f"the content of message {number} must be text, not {type(content).__name__}")
    return checked


def with_parsed_arguments(call: Any) -> Any:
    """OpenAI's arguments are JSON text, and templates expect a dictionary. Those of a cut-off call stay text."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        text = call["function"]["arguments"]
        return {**call, "function": {**call["function"], "arguments": json.loads("{}" if text == "" else text)}}
    return call
