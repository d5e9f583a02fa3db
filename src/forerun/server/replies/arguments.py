"""The grammar of one function's arguments."""

from typing import Any

from forerun.structured.rules import schema_rule
from forerun.structured.sandbox import Sandbox

_PLAIN_KEYWORDS = {"$defs", "$schema", "description", "properties", "required", "title", "type"}


def arguments_rule(name: str, schema: dict[str, Any], strict: bool, sandbox: Sandbox) -> str:
    """Unless it is strict, a function is not refused for a keyword that cannot be enforced, as at OpenAI."""
    schema = _closed({"type": "object"} | (schema or {"properties": {}}))
    return schema_rule(f"the tool {name}", schema, sandbox, strict=strict, any_order=True)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema allows arguments that are not listed, but the function would not take them."""
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    is_complete = is_plain and all(isinstance(name, str) and name in schema["properties"] for name in required)
    return schema | {"additionalProperties": False} if is_complete else schema
