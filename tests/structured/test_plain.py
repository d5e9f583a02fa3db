"""The schemas that get no trial of their own would all have passed it."""

import random

import pytest

from forerun.structured.json_schema import read_schema
from forerun.structured.plain import is_plain
from forerun.structured.rules import schema_rule
from forerun.structured.sandbox import Sandbox

TEXTS = ["", "a", "ab", "a b", 'q"', "\\", "é", "😀", "null", "x" * 64]
BOUNDS = [-(10**6), -101, -1, 0, 1, 9, 10, 99, 12345, 10**6]


def plain_schema(rng, depth):
    kind = rng.choice(["string", "enum", "integer", "number", "boolean", "null", *["array", "object", "anyOf"] * depth])
    if kind == "enum":
        return {"enum": rng.choices(TEXTS, k=rng.randint(1, 4))} | rng.choice([{}, {"type": "string"}])
    if kind == "integer":
        bounds = zip(("minimum", "maximum"), sorted(rng.choices(BOUNDS, k=2)), strict=True)
        return {"type": kind} | {name: bound for name, bound in bounds if rng.random() < 0.7}
    if kind == "anyOf":
        return {"anyOf": [plain_schema(rng, depth - 1), {"type": "null"}]}
    if kind == "array":
        return {"type": kind} | rng.choice([{}, {"items": plain_schema(rng, depth - 1)}])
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
    ],
    ids=range(9),
)
def test_any_other_schema_is_tried(schema):
    assert not is_plain(read_schema("it", schema))
