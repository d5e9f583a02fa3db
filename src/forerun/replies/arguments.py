"""The grammar of one function's arguments."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from forerun.replies.notation import JSON, Notation
from forerun.replies.notation_grammar import NotationGrammar
from forerun.structured.grammar import Vocabulary
from forerun.structured.json_schema import Node, read_schema
from forerun.structured.rules import schema_rule
from forerun.structured.sandbox import Sandbox

_PLAIN_KEYWORDS = {"$defs", "$schema", "description", "properties", "required", "title", "type"}


class Arguments(NamedTuple):
    rule: str
    # What each argument may be, for a notation that does not show types. None is for those that are not listed.
    alternatives: Mapping[str | None, list[Node]] = {}


def arguments_of(
    name: str,
    given: dict[str, Any],
    strict: bool,
    sandbox: Sandbox,
    notation: Notation = JSON,
    vocabulary: Vocabulary | None = None,
) -> Arguments:
    """Unless it is strict, a function is not refused for a keyword that cannot be enforced, as at OpenAI."""
    what, given = f"the tool {name}", _closed({"type": "object"} | (given or {"properties": {}}))
    if notation.strings == "json":
        return Arguments(
            schema_rule(what, given, sandbox, strict=strict, any_order=True, loose=notation.may_be_compact)
        )
    assert vocabulary
    schema, alternatives = read_schema(what, given), dict[str | None, list[Node]]()
    if strict and any("oneOf" in node for node in schema.nodes([schema.root])):
        schema_rule(what, given, sandbox, strict=True)  # it refuses branches that overlap, and otherwise anyOf will do
    for node in schema.alternatives(schema.root):
        for key, part in (*node.get("properties", {}).items(), (None, node.get("additionalProperties", True))):
            alternatives.setdefault(key, []).extend(schema.alternatives(part))
    return Arguments(NotationGrammar(what, schema, strict, sandbox, vocabulary).rule(notation), alternatives)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema allows arguments that are not listed, but the function would not take them."""
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    is_complete = is_plain and all(isinstance(name, str) and name in schema["properties"] for name in required)
    return schema | {"additionalProperties": False} if is_complete else schema
