"""The schemas that get no trial of their own would all have passed it."""

import random

import pytest

from forerun.structured.json_schema import read_schema
from forerun.structured.plain import is_plain
from forerun.structured.rewrites import KNOWN_FORMATS
from forerun.structured.rules import schema_rule
from forerun.structured.sandbox import Sandbox

TEXTS = ["", "a", "ab", "a b", 'q"', "\\", "é", "😀", "null", "x" * 64]
FORMATS = sorted(KNOWN_FORMATS)
BOUNDS = [1 - 2**53, -(10**6), -101, -1, 0, 1, 9, 10, 99, 12345, 10**6, 2**53 - 1]


def plain_schema(rng, depth):
    kind = rng.choice(["string", "enum", "integer", "number", "boolean", "null", *["array", "object", "anyOf"] * depth])
    if kind == "enum":
        return {"enum": rng.choices(TEXTS, k=rng.randint(1, 4))} | rng.choice([{}, {"type": "string"}])
    if kind == "string":
        lengths = {"minLength": rng.choice([0, 1, 64]), "maxLength": rng.choice([64, 255, 10_000])}
        return rng.choice([{}, *({"type": kind} | one for one in ({}, lengths, {"format": rng.choice(FORMATS)}))])
    if kind in ("integer", "number"):
        least, most = sorted(rng.choices(BOUNDS, k=2))
        lower = rng.choice([{}, {"minimum": least}, {"exclusiveMinimum": least - 1}])
        return {"type": kind} | lower | rng.choice([{}, {"maximum": most}, {"exclusiveMaximum": most + 1}])
    if kind == "anyOf":
        return {"anyOf": [plain_schema(rng, depth - 1), {"type": "null"}]}
    if kind == "array":
        counts = rng.choice([{}, {"minItems": 1}, {"maxItems": rng.choice([1, 5, 64])}])
        return {"type": kind} | counts | rng.choice([{}, {"items": plain_schema(rng, depth - 1)}])
    if kind == "object":
        names = rng.sample(TEXTS, rng.randint(0, 3))
        others = rng.choice([True, False, plain_schema(rng, 0)])
        properties = {name: plain_schema(rng, depth - 1) for name in names}
        required = rng.sample(names, rng.randint(0, len(names)))
        return {"type": kind, "properties": properties, "required": required, "additionalProperties": others}
    return {"type": kind}


@pytest.mark.parametrize("options", [{}, {"any_order": True}, {"any_order": True, "loose": True}], ids=str)
def test_a_plain_schema_needs_no_trial(options):
    for seed in range(100):
        schema, sandbox = plain_schema(random.Random(seed), 3), Sandbox()
        sandbox.fault_of_rule = None
        assert Sandbox().fault_of_rule(schema_rule("it", schema, sandbox, **options)) == "", schema


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "a"},
        {"type": "integer", "enum": ["a"]},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "object", "required": ["a"], "additionalProperties": False},
        {"type": "object", "properties": {"a": False}},
        {"type": "object", "properties": {f"p{at}": {"type": "null"} for at in range(64)}},
        {"type": "array", "items": {"$ref": "#"}},
        {"type": "text"},
        {"enum": []},
        {"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2},
        {"type": "number", "minimum": 0, "exclusiveMinimum": True},
        {"type": "string", "format": "colour"},
        {"type": "string", "format": "uuid", "maxLength": 5},
        {"type": "string", "minLength": 2, "maxLength": 1},
        {"type": "array", "minItems": 1000},
    ],
    ids=range(15),
)
def test_any_other_schema_is_tried(schema):
    assert not is_plain(read_schema("it", schema))
