"""Knows the small schemas of everyday keywords that need no trial of their own.

An agent brings hundreds of them. The grammar that they all go into is still tried as a whole.
"""

import itertools
from typing import Any

from forerun.structured.json_schema import Node, Schema
from forerun.structured.rewrites import KNOWN_FORMATS

_MOST = 64  # subschemas, values of an enum, and characters in a name or a value
_LARGEST_BOUND = 2**53  # Zod gives every integer a bound just under this
_LARGEST_COUNT = 10_000
_RANGE = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
# Each set is of keywords that may stand together.
_KEYWORDS = {
    "string": [{"enum"}, {"format"}, {"minLength", "maxLength"}],
    "integer": [_RANGE],
    "number": [_RANGE],
    "array": [{"items", "minItems", "maxItems"}],
    "object": [{"properties", "required", "additionalProperties"}],
    **{kind: [set[str]()] for kind in ("boolean", "null")},
}


def is_plain(schema: Schema) -> bool:
    nodes = list(itertools.islice(schema.nodes(), _MOST + 1))
    return 0 < len(nodes) <= _MOST and all(map(_is_plain, nodes))


def _is_plain(node: Node) -> bool:
    if not node:  # any value, as in a map
        return True
    if node.keys() == {"anyOf"}:  # an optional value
        return len(node["anyOf"]) == 2 and isinstance(node["anyOf"][0], Node) and node["anyOf"][1] == {"type": "null"}
    kind = node.get("type", "string" if "enum" in node else None)
    if not (isinstance(kind, str) and any(node.keys() - {"type"} <= one for one in _KEYWORDS.get(kind, ()))):
        return False
    properties, values = node.get("properties", {}), node.get("enum", ["any"])
    return (
        0 < len(values) <= _MOST
        and all(map(_is_short_text, [*properties, *values]))
        and all(isinstance(part, Node) for part in [*properties.values(), node.get("items", node)])
        and set(node.get("required", ())) <= properties.keys()
        and node.get("format", "date") in KNOWN_FORMATS
        and _has_plain_range(node)
        and _has_plain_counts(node)
    )


def _has_plain_range(node: Node) -> bool:
    """Whole numbers for bounds, with a whole number within them."""
    if not all(type(node[key]) is int and abs(node[key]) <= _LARGEST_BOUND for key in _RANGE & node.keys()):
        return False
    least = max(node.get("minimum", -_LARGEST_BOUND), node.get("exclusiveMinimum", -_LARGEST_BOUND - 1) + 1)
    most = min(node.get("maximum", _LARGEST_BOUND), node.get("exclusiveMaximum", _LARGEST_BOUND + 1) - 1)
    return bool(least <= most)


def _has_plain_counts(node: Node) -> bool:
    """A large least count could force more text than a grammar may."""
    what, largest = ("Items", _MOST) if node.get("type") == "array" else ("Length", _LARGEST_COUNT)
    least, most = node.get(f"min{what}", 0), node.get(f"max{what}", largest)
    return bool(least <= (1 if what == "Items" else _MOST) and max(least, 1) <= most <= largest)


def _is_short_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= _MOST and value.isprintable()
