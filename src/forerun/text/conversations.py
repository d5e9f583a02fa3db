"""Checks a conversation, and writes it out with the model's chat template."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from forerun.errors import OptionError, PromptError, one_line
from forerun.loader import Checkpoint
from forerun.loader.tokenizer.chat_template import tool_schema
from forerun.sequence import Chat
from forerun.text.dropped import dropped_by
from forerun.text.image_parts import MARKER
from forerun.text.probes import QUESTION, ChatTemplate, Message, TemplateOverrunError
from forerun.text.repairs import INSTRUCTING, Arrangement, arrangements
from forerun.text.special_tokens import HIDDEN, MARK, as_text, message_as_text
from forerun.text.tool_schemas import TOOLS_REMEDY, tools_for
from forerun.utils.jsonl import text_of
from forerun.utils.log import notice_once

Conversation = Sequence[Mapping[str, Any]]
Tools = Sequence[Any]  # OpenAI's descriptions of functions, or whatever else transformers takes

_TEXTS = {"tools", "documents"}  # a template's arguments that hold more of the prompt
_USERS_WORDS = "FORERUN-USER"
_TURN_ENDS = f"{HIDDEN}_end"  # after the words of a reply that the template lets no turn follow


def render_conversation(
    model: Checkpoint, conversation: object, template_kwargs: Mapping[str, Any], tools: Tools | None = None
) -> Chat:
    """For `encode_chat`. Every message is in it, or the conversation is refused."""
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        raise PromptError("a conversation is a list of one or more messages, such as {'role': 'user', 'content': 'Hi'}")
    defaults = {"add_generation_prompt": not template_kwargs.get("continue_final_message")}
    arguments: dict[str, Any] = {**defaults, **template_kwargs, "tokenize": False} | ({"tools": tools} if tools else {})
    template = ChatTemplate(model, arguments.get("chat_template"), bool(arguments.get("tools")))
    messages = given = [_checked_message(number, message) for number, message in enumerate(conversation, 1)]
    if not template.source:
        raise PromptError(
            f"{model.name} has no chat template; give it raw text, with LLM.generate, --raw or /v1/completions"
        )
    try:
        if arguments.get("tools"):
            arguments["tools"] = _as_schemas(template, arguments["tools"])
        if not model.parse_special:
            said = [name for name in arguments if name != "chat_template" and not name.endswith("_token")]
            messages = [message_as_text(model.tokenizer, template.source, message) for message in messages]
            arguments |= {name: as_text(model.tokenizer, template.source, arguments[name]) for name in said}
        if arguments.get("tools"):
            arguments["tools"] = tools_for(template, arguments["tools"], arguments)
    except RecursionError:
        raise PromptError("the conversation is nested too deeply") from None
    arrangement, text = _whole(template, messages, arguments)
    if not template.writes_calls and any("tool_calls" in message for message in messages):
        raise OptionError(f"{template.name} ignores tool_calls in messages; {TOOLS_REMEDY}")
    if arguments.get("documents"):
        _check_documents(template, [message for _, message in arrangement.numbered], arguments)
    for change in arrangement.changes:
        notice_once(f"{template.name} cannot take {change}")
    return Chat(given, template_kwargs, _preamble(template, messages, arguments), any(map(arguments.get, _TEXTS)), text)


def _as_schemas(template: ChatTemplate, tools: Any) -> list[Any]:
    try:
        return [tool_schema(tool) for tool in tools]
    except Exception as error:  # transformers has errors of its own for a function that is not documented
        raise PromptError(f"{template.name} refused the conversation: {one_line(error)}") from error


def _check_documents(template: ChatTemplate, messages: list[Message], arguments: dict[str, Any]) -> None:
    """A template that cannot do without them does not ignore them."""
    text = template.attempt(messages, **arguments)
    if text is not None and text == template.attempt(messages, **arguments | {"documents": None}):
        raise OptionError(f"{template.name} ignores documents; put them in a message")


def _preamble(template: ChatTemplate, messages: list[Message], arguments: dict[str, Any]) -> str:
    """Only drafters and the cache read it, so a template that refuses this shorter conversation costs only speed."""
    systems = itertools.takewhile(lambda message: message["role"] in INSTRUCTING, messages)
    opening = next(arrangements(template, [*systems, QUESTION | {"content": _USERS_WORDS}], is_open=True))
    usual = {"add_generation_prompt": True, "continue_final_message": False}
    text = template.attempt([message for _, message in opening.numbered], **arguments | usual) or ""
    return MARKER.split(text.rpartition(_USERS_WORDS)[0])[0].replace(HIDDEN, "")


def _whole(template: ChatTemplate, given: list[Message], arguments: dict[str, Any]) -> tuple[Arrangement, str]:
    """The first arrangement of the messages that the template takes and leaves nothing out of, and its text."""
    refusal: PromptError | None = None
    few = arguments | ({"tools": arguments["tools"][:1]} if arguments.get("tools") else {})
    for arrangement in arrangements(template, given, bool(arguments["add_generation_prompt"])):
        try:
            text = _written(template, [message for _, message in arrangement.numbered], arguments)
        except TemplateOverrunError:
            raise
        except Exception as error:  # a template may raise anything
            cause = one_line(ValueError(str(error).replace(MARK, "").replace(HIDDEN, "")))
            refusal = refusal or PromptError(f"{template.name} refused the conversation: {cause}")
            continue
        dropped = dropped_by(lambda messages: template.render(messages, **few), arrangement.numbered)
        dropped = [one for one in dropped if one.part != "tool_calls" or template.writes_calls]
        if lost := next((one for one in dropped if one.part != "remark"), None):
            what = f"message {lost.number}, whose role is {lost.role!r}"
            what = f"a call in message {lost.number}" if lost.part == "tool_calls" else what
            remedy = "change that message, or use another template"
            refusal = refusal or PromptError(f"{template.name} leaves out {what}; {remedy}")
            continue
        if dropped:  # the model's own words, which Llama 3 and others were trained not to see again
            notice_once(f"{template.name} leaves out what the assistant said beside a call")
        return arrangement, text
    assert refusal
    raise refusal


def _written(template: ChatTemplate, messages: list[Message], arguments: dict[str, Any]) -> str:
    """Gemma 4's template ends the turn after words beside a call, and opens none for what the model says next.

    The opener is put in there, in later prompts too.
    """
    endings, model_is_next = set(), bool(arguments["add_generation_prompt"])
    for at in reversed(range(len(messages))):
        message = messages[at]
        is_followed = model_is_next and message["role"] == "assistant" and message["content"]
        if is_followed and (ending := template.ending_without_opener("tool_calls" in message)):
            messages[at] = message | {"content": message["content"].rstrip() + _TURN_ENDS}
            endings.add(ending)
        if message["role"] != "tool":
            model_is_next = message["role"] == "assistant"
    text = template.render(messages, **arguments)
    if endings:
        opener = template.opener
        ended = re.compile(f"{_TURN_ENDS}({'|'.join(map(re.escape, sorted(endings)))})(?:{re.escape(opener)})?")
        text = ended.sub(lambda found: found[1] + opener, text).replace(_TURN_ENDS, "")
    return text.replace(HIDDEN, "")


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
        raise PromptError(
            f"the content of message {number} must be text and pictures; Forerun reads no sound, video or other file"
        )
    if not isinstance(content, str):
        raise PromptError(f"the content of message {number} must be text, not {type(content).__name__}")
    return checked


def with_parsed_arguments(call: Any) -> Any:
    """OpenAI's arguments are JSON text, and templates expect a dictionary. Those of a cut-off call stay text."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        text = call["function"]["arguments"]
        return {**call, "function": {**call["function"], "arguments": json.loads("{}" if text == "" else text)}}
    return call
