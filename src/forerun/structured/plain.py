"""Knows the small schemas of everyday keywords that need no trial of their own.

An agent brings hundreds of them. The grammar that they all go into is still tried as a whole.
"""

import itertools
from typing import Any

from forerun.structured.json_schema import Node, Schema

_MOST = 64  # subschemas, values of an enum, and characters in a name or a value
_LARGEST_BOUND = 10**6
_KEYWORDS = {
    "string": {"enum"},
    "integer": {"minimum", "maximum"},
    "array": {"items"},
    "object": {"properties", "required", "additionalProperties"},
    **{kind: set[str]() for kind in ("number", "boolean", "null")},
}


def is_plain(schema: Schema) -> bool:
    nodes = list(itertools.islice(schema.nodes(), _MOST + 1))
    return 0 < len(nodes) <= _MOST and all(map(_is_plain, nodes))


def _is_plain(node: Node) -> bool:
    if node.keys() == {"anyOf"}:  # an optional value
        return len(node["anyOf"]) == 2 and isinstance(node["anyOf"][0], Node) and node["anyOf"][1] == {"type": "null"}
    kind = node.get("type", "string" if "enum" in node else None)
    if not (isinstance(kind, str) and kind in _KEYWORDS and node.keys() - {"type"} <= _KEYWORDS[kind]):
        return False
    properties, values = node.get("properties", {}), node.get("enum", ["any"])
    bounds = [node.get("minimum", -_LARGEST_BOUND), node.get("maximum", _LARGEST_BOUND)]
    return (
        0 < len(values) <= _MOST
        and all(map(_is_short_text, [*properties, *values]))
        and all(isinstance(part, Node) for part in [*properties.values(), node.get("items", node)])
        and set(node.get("required", ())) <= properties.keys()
        and all(type(bound) is int and abs(bound) <= _LARGEST_BOUND for bound in bounds)
        and bounds[0] <= bounds[1]
    )


def _is_short_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= _MOST and value.isprintable()
