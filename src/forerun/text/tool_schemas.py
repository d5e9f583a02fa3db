"""Gives a chat template its tools in a form that it takes, and in which the model sees every parameter.

Many templates write a schema in a notation of their own, and know only some of JSON Schema. The grammar enforces all
of it, so what the model is not shown it would have to guess.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from forerun.errors import OptionError
from forerun.text.probes import QUESTION, ChatTemplate, tool_with
from forerun.text.special_tokens import HIDDEN, MARK
from forerun.utils.log import notice_once

TOOLS_REMEDY = "give it one that takes them, with chat_template or --chat-template: chatml-tools suits ChatML models"

_TAG = re.compile(r"Zq(\d+)qZ")  # short, since gpt-oss's template leaves out a type whose text is long
_KEYWORDS = (
    *("$ref", "additionalProperties", "anyOf", "const", "default", "description", "enum", "format", "function"),
    *("items", "name", "nullable", "oneOf", "parameters", "properties", "required", "return", "title", "type"),
)
_SCHEMA_MAPS = ("$defs", "definitions", "patternProperties")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_TYPES = ("string", "integer", "number", "boolean", "array", "object")

Render = Callable[[list[Any] | None], str | None]  # None if the template refuses those tools


def tools_for(template: ChatTemplate, tools: list[Any], arguments: dict[str, Any]) -> list[Any]:
    """Each tool's form depends on that tool alone."""

    def render(tools: list[Any] | None) -> str | None:
        return template.attempt([QUESTION], **arguments | {"tools": tools, "continue_final_message": False})

    skipped = template.remembered("keywords", lambda: _skipped_names(template))

    def unskipped(tool: Any) -> Any:
        def rename(text: str, is_name: bool) -> str:
            return text + HIDDEN if is_name and text in skipped else text

        return _changed(tool, parameters=_renamed(_parameters(tool), rename)) if skipped else tool

    tools = [*map(unskipped, tools)]
    if (shown := _with_all_shown(template, render, tools)) is not None:
        return shown
    if (text := render(tools)) is not None:
        if text == render(None):
            raise OptionError(f"{template.name} ignores tools; {TOOLS_REMEDY}")
        return tools
    if render([tool_with({})]) is None:  # the tools are not at fault, and the conversation will show what is
        return tools
    tools = [_taken(template, render, tool) for tool in tools]
    return _with_all_shown(template, render, tools) or tools


def _skipped_names(template: ChatTemplate) -> set[str]:
    """Gemma 4's takes a parameter that is called `type` or `description` for the keyword."""

    def shows(name: str) -> bool:
        tool = tool_with({name: {"type": "string", "description": "PROBE"}})
        return "PROBE" in (template.attempt([QUESTION], tools=[tool]) or "")

    return {name for name in _KEYWORDS if not shows(name)} if shows("x") else set()


def _taken(template: ChatTemplate, render: Render, tool: Any) -> Any:
    """As it is, or with the fields that it leaves out, or with the plainest of schemas."""
    if _function(tool) is None or render([tool]) is not None:
        return tool
    schema = {"type": "object", "properties": {}, "required": []} | (_parameters(tool) or {})
    function = {"description": ""} | (_function(tool) or {}) | {"parameters": schema}
    if render([filled := {"type": "function", "function": function}]) is not None:
        return filled
    notice_once(
        f"{template.name} cannot take the schema of the tool {_name(tool)}, so that is put into its description"
    )
    listed = schema["properties"] if isinstance(schema["properties"], dict) else {}
    plain = {name: _plainest(part) for name, part in listed.items()}
    for properties in (plain, {name: part | {"type": "string"} for name, part in plain.items()}):
        parameters = {"type": "object", "properties": properties, "required": schema["required"]}
        if render([tool := _changed(_described(filled), parameters=parameters)]) is not None:
            break
    return tool


def _plainest(schema: Any) -> dict[str, Any]:
    schema = schema if isinstance(schema, dict) else {}
    branches = [one for key in ("anyOf", "oneOf") for one in _list(schema.get(key)) if isinstance(one, dict)]
    types = [kind for one in (schema, *branches) for kind in _list(one.get("type")) if kind in _TYPES]
    description = schema.get("description")
    return {"type": types[0] if types else "object", "description": description if isinstance(description, str) else ""}


def _with_all_shown(template: ChatTemplate, render: Render, tools: list[Any]) -> list[Any] | None:
    """Renders a copy in which each tool, each property and each choice of string has a tag, and looks for the tags.

    None if the template refuses the copy, or writes no name at all.
    """
    owners: list[int] = []  # of each tag

    def tagged(number: int, tool: Any) -> Any:
        def tag(text: str, is_name: bool = True) -> str:
            owners.append(number)
            return f"{text}Zq{len(owners) - 1}qZ"

        return _changed(tool, parameters=_renamed(_parameters(tool), tag))

    owners += range(len(tools))
    named = [_changed(tool, name=f"{_name(tool)}Zq{number}qZ") for number, tool in enumerate(tools)]
    found = set(_TAG.findall(render([tagged(number, tool) for number, tool in enumerate(named)]) or ""))
    missing = [tag for tag in range(len(owners)) if str(tag) not in found and _function(tools[owners[tag]])]
    if not found:
        return None
    if missing and missing[0] < len(tools):
        raise OptionError(f"{template.name} leaves out the tool {_name(tools[missing[0]])}; {TOOLS_REMEDY}")
    hidden = {owners[tag] for tag in missing}
    for number in hidden:
        part = f"part of the schema of the tool {_name(tools[number])}"
        notice_once(f"{template.name} leaves out {part}, so all of that is put into its description")
    return [_described(tool) if number in hidden else tool for number, tool in enumerate(tools)]


def _described(tool: Any) -> Any:
    description, heading = str((_function(tool) or {}).get("description") or ""), "Its parameters, as a JSON Schema: "
    if heading in description:
        return tool
    schema = json.dumps(_parameters(tool), ensure_ascii=False, default=str)
    return _changed(tool, description=f"{description} {heading}{schema}".lstrip())


def _renamed(schema: Any, rename: Callable[[str, bool], str]) -> Any:
    """`rename` gets the name of each property, with True, and each string of an enum, with False."""
    if isinstance(schema, list):
        return [_renamed(one, rename) for one in schema]
    if not isinstance(schema, dict):
        return schema
    return schema | dict(_renamed_keywords(schema, rename))


def _renamed_keywords(schema: dict[str, Any], rename: Callable[[str, bool], str]) -> Iterator[tuple[str, Any]]:
    for keyword, value in schema.items():
        if keyword in _SCHEMAS:
            yield keyword, _renamed(value, rename)
        elif keyword in _SCHEMA_MAPS and isinstance(value, dict):
            yield keyword, {name: _renamed(part, rename) for name, part in value.items()}
        elif keyword == "enum" and isinstance(value, list):
            yield keyword, [rename(one, False) if isinstance(one, str) else one for one in value]
        elif keyword == "properties" and isinstance(value, dict):
            names = {name: rename(str(name), True) for name in value}
            yield keyword, {names[name]: _renamed(part, rename) for name, part in value.items()}
            if isinstance(required := schema.get("required"), list):
                yield "required", [names.get(one, one) if isinstance(one, str) else one for one in required]


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _function(tool: Any) -> dict[str, Any] | None:
    """None for a tool in a form of the template's own."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else None


def _name(tool: Any) -> str:
    return str((_function(tool) or {}).get("name", "")).replace(MARK, "")


def _parameters(tool: Any) -> dict[str, Any] | None:
    parameters = (_function(tool) or {}).get("parameters")
    return parameters if isinstance(parameters, dict) else None


def _changed(tool: Any, **fields: Any) -> Any:
    if (function := _function(tool)) is None:
        return tool
    changed = function | {name: value for name, value in fields.items() if value is not None}
    return changed if function is tool else tool | {"function": changed}
