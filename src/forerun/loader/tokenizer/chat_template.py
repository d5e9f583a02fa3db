"""Renders a chat template in Jinja's sandbox, with the names and habits that transformers gives it."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import numpy as np
from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from forerun.loader.tokenizer.template_sandbox import BoundedEnvironment, render_bounded
from forerun.utils.imports import require

_REASONING = ("reasoning_content", "thinking", "reasoning")  # templates differ in which they read
_SCALARS = {str, int, float, bool, type(None)}
_END = "CONTINUE_FINAL_MESSAGE_TAG "


class _GenerationBlocks(Extension):
    """They mark the assistant's words for training, and change no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(32)
def compile_template(source: str) -> Template:
    functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    jinja = BoundedEnvironment(
        {"tojson": _to_json},
        functions,
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationBlocks, loopcontrols],
    )
    return jinja.compile_bounded(source)


def choose_template(templates: str | Mapping[str, str] | None, asked: str | None, has_tools: bool) -> str:
    """`asked` is a template, or the name of one of several."""
    named = templates if isinstance(templates, Mapping) else {"default": templates} if templates else {}
    if asked is not None:
        return named.get(asked, asked) if isinstance(templates, Mapping) else asked
    if (name := "tool_use" if has_tools and "tool_use" in named else "default") not in named:
        raise ValueError(f"there is no default chat template, only {', '.join(named) or 'none'}")
    return named[name]


def render(source: str, conversation: Sequence[Any], continued: bool | str = False, **variables: Any) -> str:
    """With `continued`, the text stops where the last message's content does, or the field of that name."""
    messages = [_with_reasoning({k: v for k, v in one.items() if v is not None}) for one in _plain(list(conversation))]
    if variables.get("tools") is not None:
        variables["tools"] = [tool_schema(tool) for tool in variables["tools"]]
    if not all(isinstance(document, dict) for document in variables.get("documents") or ()):
        raise TypeError("each document must be a dictionary, with a title and a text")
    if not continued:
        return render_bounded(compile_template(source), dict(messages=messages, **_plain(variables)))
    if variables.get("add_generation_prompt"):
        raise ValueError("continue_final_message and add_generation_prompt cannot both be set")
    field, last = continued if isinstance(continued, str) else "content", messages[-1]
    if isinstance(parts := last.get(field), list) and parts and isinstance(parts[-1], dict):
        field, last = "text", parts[-1]
    if not isinstance(begun := last.get(field), str):
        raise ValueError(f"continue_final_message is set, and the last message has no {field} as a string")
    if not any(name in source for name in (_REASONING if field in _REASONING else [field])):
        raise ValueError(f"continue_final_message is set, and the template never reads a message's {field}")
    last |= {name: begun + _END for name in (_REASONING if field in _REASONING else [field]) if last.get(name) == begun}
    text, found, rest = render_bounded(
        compile_template(source), dict(messages=messages, **_plain(variables))
    ).rpartition(_END.strip())
    if not found or begun.strip() not in text:
        raise ValueError("continue_final_message is set, and the template leaves that message out or changes it")
    return text if rest.startswith(" ") else text.rstrip()  # a template that trims has trimmed the tag instead


def _with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    thought = next((message[name] for name in _REASONING if name in message), None)
    return message if thought is None else {"thinking": thought} | message | {"reasoning_content": thought}


def tool_schema(tool: Any) -> Any:
    if inspect.isfunction(tool) or inspect.ismethod(tool):
        require("a Python function as a tool", "transformers")
        from transformers.utils.chat_template_utils import get_json_schema

        return get_json_schema(tool)
    if not isinstance(tool, dict):
        raise ValueError(f"a tool must be a JSON schema or a documented function, not {type(tool).__name__}")
    return tool


def _plain(value: Any) -> Any:
    """A copy as plain data, so that a template can call no method of the caller's objects."""
    if (kind := type(value)) in _SCALARS:
        return value
    if kind is list:
        return [item if type(item) in _SCALARS else _plain(item) for item in value]
    if kind is dict or isinstance(value, Mapping):
        return {_plain(key): item if type(item) in _SCALARS else _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, str | int | float):  # a subclass, such as an enum's member
        return json.loads(json.dumps(value))
    if isinstance(value, np.generic):
        return _plain(value.item())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return _plain(value.model_dump()) if hasattr(value, "model_dump") else f"<{type(value).__name__}>"
