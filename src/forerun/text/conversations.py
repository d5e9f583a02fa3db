"""Checks a conversation, and writes it out with the model's chat template."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import _compile_jinja_template

from forerun.errors import OptionError, PromptError, one_line
from forerun.models import Checkpoint
from forerun.records import text_of
from forerun.textfile import read_text, user_path

Conversation = Sequence[Mapping[str, Any]]
Tools = Sequence[Any]  # OpenAI's descriptions of functions, or whatever else transformers takes

_TOOLS_REMEDY = "give it one that takes them, such as --chat-template chatml-tools for a ChatML model"


def read_template(name: str) -> str:
    """A file, or one of the templates that come with Forerun."""
    shipped = {path.stem: path for path in Path(__file__).parent.glob("*.jinja")}
    path = shipped.get(name) or user_path(name)
    if not path.exists():
        raise OptionError(f"there is no chat template {name!r}; give a Jinja file, or {' or '.join(shipped)}")
    if not (template := read_text(path)).strip():
        raise OptionError(f"the chat template {path} is empty")
    try:
        _compile_jinja_template(template)
    except TemplateSyntaxError as error:
        raise OptionError(f"the chat template {path}, line {error.lineno}: {error.message}") from None
    return template


def template_source(model: Checkpoint) -> str:
    """All of them, if the model has several."""
    template = model.tokenizer.chat_template
    return "\n".join(template.values()) if isinstance(template, dict) else str(template or "")


def render_conversation(
    model: Checkpoint, conversation: object, template_kwargs: Mapping[str, Any], tools: Tools | None = None
) -> str:
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        raise PromptError("a conversation is a list of one or more messages, such as {'role': 'user', 'content': 'Hi'}")
    if not isinstance(tools, list | tuple | None):
        raise OptionError(f"tools must be a list, not {type(tools).__name__}")
    source = str(template_kwargs.get("chat_template") or template_source(model))
    messages = [_checked_message(number, message, source) for number, message in enumerate(conversation, 1)]
    if not source:
        raise PromptError(
            f"{model.name} has no chat template; give it raw text, with LLM.generate, --raw or /v1/completions"
        )
    defaults = {"add_generation_prompt": not template_kwargs.get("continue_final_message")}
    arguments = {**defaults, **template_kwargs, "tokenize": False}
    with_tools: dict[str, Any] = arguments | ({"tools": tools} if tools else {})
    try:
        text = str(model.tokenizer.apply_chat_template(messages, **with_tools))
    except Exception as error:  # a template may raise anything
        raise PromptError(f"the chat template of {model.name} refused the conversation: {one_line(error)}") from error
    without_tools = None
    with suppress(Exception):  # a template that cannot do without them does not ignore them
        without_tools = model.tokenizer.apply_chat_template(messages, **arguments) if tools else None
    if text == without_tools:
        raise OptionError(f"the chat template of {model.name} ignores tools; {_TOOLS_REMEDY}")
    if "tool_calls" not in source and any("tool_calls" in message for message in messages):
        raise OptionError(f"the chat template of {model.name} ignores tool_calls in messages; {_TOOLS_REMEDY}")
    return text


def _checked_message(number: int, message: object, template: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f"message {number} must be a dictionary with a 'role' and a 'content'")
    checked = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise PromptError(f"the tool_calls of message {number} must be a list, not {type(calls).__name__}")
        checked["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    checked["content"] = content = text_of(checked.get("content", "" if message["role"] == "assistant" else None))
    if not isinstance(content, str):
        raise PromptError(f"the content of message {number} must be text, not {type(content).__name__}")
    if checked["role"] == "developer" and "developer" not in template:
        checked["role"] = "system"
    return checked


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's arguments are JSON text, and templates expect a dictionary. Those of a cut-off call stay text."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        text = call["function"]["arguments"]
        return {**call, "function": {**call["function"], "arguments": json.loads("{}" if text == "" else text)}}
    return call
