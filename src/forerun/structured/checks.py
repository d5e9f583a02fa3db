"""Checks the schemas and patterns that a request brings, before anything is compiled."""

import functools
import json
from typing import Any

from forerun.errors import OptionError, one_line

MAX_SCHEMA_BYTES = 256_000
MAX_SCHEMA_DEPTH = 64


def check_schema(name: str, value: object) -> dict[str, Any]:
    """A JSON Schema, its text, or a Pydantic model's class. Returns a copy."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        if not isinstance(schema, dict):
            raise TypeError(f"it is {type(schema).__name__}, and not an object")
        is_too_deep = _is_deeper(schema, MAX_SCHEMA_DEPTH)
        data = b"" if is_too_deep else json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        is_too_deep = True
    except (TypeError, ValueError) as error:
        raise OptionError(f"{name} must be a JSON Schema: {one_line(error)}") from None
    if is_too_deep:
        raise OptionError(f"{name} is nested more than {MAX_SCHEMA_DEPTH} deep; flatten it with $ref")
    if len(data) > MAX_SCHEMA_BYTES:
        raise OptionError(f"{name} has {len(data)} bytes, and the limit is {MAX_SCHEMA_BYTES}")
    return dict(json.loads(data, object_hook=functools.partial(_check_constants, name)))


def check_pattern(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise OptionError(f"{name} must be text that is not empty, not {value!r}")
    try:
        size = len(value.encode())
    except UnicodeEncodeError as error:
        raise OptionError(f"{name} is not valid Unicode at character {error.start}") from None
    if size > MAX_SCHEMA_BYTES:
        raise OptionError(f"{name} has {size} bytes, and the limit is {MAX_SCHEMA_BYTES}")
    return value


def _check_constants(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance holds numbers as doubles, and would write a neighbour of a larger integer."""
    values = [schema.get("const"), *(schema["enum"] if isinstance(schema.get("enum"), list) else ())]
    if large := [value for value in values if isinstance(value, int) and abs(value) > 2**53]:
        raise OptionError(f"{name} has the constant {large[0]}, which is beyond 2**53; make it a string")
    return schema


def _is_deeper(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(item, depth - 1) for item in items)
