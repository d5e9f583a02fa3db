"""The grammar of one function's arguments."""

from typing import Any

from forerun.errors import OptionError
from forerun.structured.grammar import fault_of, json_rule

_PLAIN_KEYWORDS = {"$defs", "$schema", "description", "properties", "required", "title", "type"}
# What is given up, in turn, if llguidance cannot compile it: a look-ahead, say, or the bounds of a 64-bit integer.
_DISPENSABLE = ((), ("pattern", "format"), ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"))


def arguments_rule(name: str, schema: dict[str, Any], strict: bool) -> str:
    """Unless it is strict, a function is not refused for a keyword that cannot be enforced, as at OpenAI."""
    schema = _closed({"type": "object"} | (schema or {"properties": {}}))
    for keywords in _DISPENSABLE[: 1 if strict else None]:
        schema = _without(schema, keywords)
        rule = json_rule(schema, lenient=not strict, coerce_one_of=not strict)
        if (fault := fault_of(rule)) is None:
            return rule
    raise OptionError(f"the parameters of the tool {name} cannot be enforced: {fault}")


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema allows arguments that are not listed, but the function would not take them."""
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    is_complete = is_plain and all(name in list(schema["properties"]) for name in required)
    return schema | {"additionalProperties": False} if is_complete else schema


def _without(value: Any, keywords: tuple[str, ...]) -> Any:
    """A property that has a keyword's name stays, since its value is a schema."""
    if isinstance(value, list):
        return [_without(item, keywords) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in ("const", "enum") else _without(item, keywords)
        for key, item in value.items()
        if key not in keywords or isinstance(item, dict | bool)
    }
