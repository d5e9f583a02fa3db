"""Which texts a schema's grammar takes, with the jsonschema package as the judge of which it should."""

import enum
import itertools
import json
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from forerun import ForerunError, SamplingParams
from forerun.replies.arguments import arguments_of
from forerun.structured.grammar import Vocabulary, allows
from forerun.structured.rules import schema_rule
from forerun.structured.sandbox import Sandbox

from support import tiny

WORDS = tiny.tokenizer()
VOCABULARY = Vocabulary(WORDS, tiny.VOCABULARY, {tiny.END})
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def takes(rule, value):
    [grammar] = VOCABULARY.compile(f"start: {rule}", 1)
    for token in [*WORDS.encode(value if isinstance(value, str) else json.dumps(value)), tiny.END]:
        if not allows(grammar.allowed(), token):
            assert not grammar.error
            return False
        grammar.commit(token)
    return True


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Pet | None" = None


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
Colour = enum.StrEnum("Colour", ["red", "blue"])
UUID = "123e4567-e89b-42d3-a456-426614174000"


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


ORDINARY = {
    "Zod's record": (
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
        [{}, {"a": 1, "b": 2}],
        [{"a": "1"}],
    ),
    "a map with an enum's keys": (of(dict[Colour, int]), [{"blue": 1}], [{"green": 1}]),
    "keys that match a pattern": ({"propertyNames": {"pattern": "^x"}}, [{"xy": 1}], [{"y": 1}]),
    "keys of some length": ({"propertyNames": {"maxLength": 2}}, [{"xy": 1}], [{"xyz": 1}]),
    "a path": (record(["to"], to=of(Path)), [{"to": "a/b"}], [{"to": 1}]),
    "a password": (record(["it"], it=of(pydantic.SecretStr)), [{"it": "a"}], [{}]),
    "Zod's own format": (record(id=STRING | {"format": "cuid", "pattern": "^c"}), [{"id": "c1"}], [{"id": "d"}]),
    "a count with a point": (record(a=STRING | {"maxLength": 2.0}), [{"a": "ab"}], [{"a": "abc"}]),
    "a tag with a default": (
        of(Pet),
        [{"kind": "cat", "lives": 9}, {"kind": "dog", "friend": {"kind": "dog", "friend": None}}],
        [{"kind": "cat"}, {"kind": "cow"}, {"kind": "dog", "friend": {"kind": "cat"}}],
    ),
    "oneOf by type": (
        {"oneOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "$defs": {"a": record(a=INTEGER)}},
        [None, {"a": 1}],
        [1],
    ),
    "Zod's never": (record(a={"anyOf": [{"not": {}}, INTEGER]}), [{"a": 1}], [{"a": None}]),
    "a pattern for a listed property": (
        record(["n"], n=INTEGER) | {"patternProperties": {"^n$": {"minimum": 3, "maximum": 5}}},
        [{"n": 4}],
        [{"n": 6}, '{"n": 4, "n": 4}'],
    ),
    "a pattern for it and others": (
        record(["n"], n=INTEGER) | {"patternProperties": {"^n": {"maximum": 5}}},
        [{"n": 4, "n2": 5}],
        [{"n": 6}, {"n": 4, "n2": 6}],
    ),
    "a list that holds itself": (record(next={"$ref": "#"}), [{}, {"next": {"next": {}}}], [{"next": 1}]),
    "a branch without an end": (
        record(a={"$ref": "#/$defs/a"}, b=INTEGER) | {"$defs": {"a": record(["a"], a={"$ref": "#/$defs/a"})}},
        [{"b": 1}],
        [{"a": {}}],
    ),
    "references of every kind": (
        record(a={"$ref": "#x"}, b={"$ref": "#/properties/a"}, c={"$ref": "#/parts/a~1b%20c"}, d={"$ref": "other"})
        | {"$id": "urn:root", "parts": {"a/b c": INTEGER}}
        | {"$defs": {"x": INTEGER | {"$anchor": "x"}, "y": INTEGER | {"$id": "other"}}},
        [{"a": 1, "b": 2, "c": 3, "d": 4}],
        [{name: "1"} for name in "abcd"],
    ),
    "properties with keywords' names": (
        record(["pattern"], pattern=INTEGER, format={"const": {"$ref": "x", "format": "path"}}),
        [{"pattern": 1, "format": {"$ref": "x", "format": "path"}}],
        [{}, {"pattern": 1, "format": {"$ref": "x"}}],
    ),
}


@pytest.mark.parametrize("any_order", [False, True])
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_schemas_are_enforced(name, any_order, notices):
    schema, right, wrong = ORDINARY[name]
    rule = schema_rule("it", schema, Sandbox(), any_order=any_order)
    assert [value for value in right + wrong if takes(rule, value)] == right
    judge = jsonschema.Draft202012Validator(schema)
    assert [value for value in right + wrong if not isinstance(value, str) and judge.is_valid(value)] == right
    assert notices == []


def test_a_version_of_uuid():
    rule = schema_rule("it", of(list[pydantic.UUID4]), Sandbox())
    assert [takes(rule, [one]) for one in (UUID, UUID.replace("-42", "-12"), "123")] == [True, False, False]


def test_a_keyword_for_another_type_means_nothing():
    assert takes(schema_rule("it", record(a=STRING | {"required": True, "minItems": None}), Sandbox()), {"a": ""})


def test_no_reply_meets_a_dead_end(plain):
    schemas = [schema for schema, _, _ in ORDINARY.values()]
    comma = {WORDS.convert_tokens_to_ids(mark): 6 for mark in ',"'}
    params = [
        SamplingParams(json_schema=one, temperature=2, seed=1, n=4, max_tokens=60, logit_bias=comma) for one in schemas
    ]
    replies = plain.generate(["a"] * len(params), params)
    finished = [(schemas[at // 4], one.text) for at, one in enumerate(replies) if one.finish_reason == "stop"]
    assert len(finished) > len(schemas)
    for schema, text in finished:
        jsonschema.validate(json.loads(text), schema)


UNENFORCEABLE = {
    "uniqueItems": {"type": "array", "uniqueItems": True},
    "pattern": STRING | {"pattern": r"^(a)\1$"},
    "format": STRING | {"format": "json-pointer"},
    "maximum": {"type": "number", "maximum": 1.7e308},
    "oneOf": {"oneOf": [{"type": "array"}, {"type": "array", "maxItems": 3}]},
    "not": {"not": INTEGER},
    "maxProperties": record(a=INTEGER, b=INTEGER, c=INTEGER) | {"maxProperties": 2},
    "minItems": {"type": "array", "items": {"const": 1}, "minItems": 10**5},
}


def around(part):
    room = STRING | {"pattern": "^R[0-9]$"}
    return record(["room", "pets"], room=room, pets={"items": {"$ref": "#/$defs/pet"}, "type": "array"}) | {
        "$defs": {"pet": record(["odd"], odd=part, age=INTEGER | {"maximum": 30})}
    }


@pytest.mark.parametrize("keyword", UNENFORCEABLE)
def test_a_refusal_names_the_keyword_and_the_property(keyword):
    with pytest.raises(ForerunError) as refusal:
        schema_rule("it", around(UNENFORCEABLE[keyword]), Sandbox())
    assert f"because of {keyword} in the property 'pets[].odd': " in str(refusal.value)
    assert not any(word in str(refusal.value) for word in ("coerce", "lenient", "json-schema:", "^", "\n", "limit"))


@pytest.mark.parametrize("keyword", UNENFORCEABLE)
def test_if_it_is_not_strict_that_keyword_alone_is_passed_over(keyword, notices):
    rule = schema_rule("it", around(UNENFORCEABLE[keyword]), Sandbox(), strict=False)
    odd = {"pattern": "b", "format": "b", "maximum": 1, "maxProperties": {}}.get(keyword, [])
    values = [{"room": room, "pets": [{"odd": odd, "age": age}]} for room, age in [("R1", 30), ("x", 30), ("R1", 31)]]
    assert [takes(rule, value) for value in values] == [True, False, False]
    assert [f"{keyword} in the property 'pets[].odd' is not enforced" in notice for notice in notices] == [True]


def test_of_a_pattern_only_the_look_around_is_passed_over(notices):
    schema = record(to=STRING | {"pattern": r"^(?!-)(?!.*(--|\)|[)(]))[a-z(-]+(?<=[a-z])@x$"})
    rule = arguments_of("f", schema, False, Sandbox()).rule
    assert [takes(rule, {"to": to}) for to in ("a(b@x", "-a@x", "A@x", "a")] == [True, True, False, False]
    assert notices == ["in the tool f, the look-around in the pattern of the property 'to' is not enforced"]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"$ref": "#"}, "the root has no value, or must contain itself"),
        (record(["next"], next={"$ref": "#"}), "the property 'next' has no value, or must contain itself"),
        (record(a={"$ref": "#/$defs/b"}), "the property 'a' refers to '#/$defs/b', which is not within it"),
        (record(a={"$ref": "other.json"}), "the property 'a' refers to 'other.json'"),
        (record(a={"type": "str"}), "because of type in the property 'a': Invalid type: str"),
        (record(a=record(b=5)), "the property 'a.b' is 5, and not an object"),
        (record(a=STRING | {"maxLength": 2.5}), "the property 'a' has maxLength: 2.5"),
        (record(["a"], a=STRING | {"enum": [1]}), "because of enum in the property 'a'"),
    ],
)
def test_a_broken_schema_is_refused_even_if_it_is_not_strict(schema, message):
    with pytest.raises(ForerunError) as refusal:
        schema_rule("it", schema, Sandbox(), strict=False)
    assert message in str(refusal.value)


def test_arguments_come_in_any_order_and_each_once():
    rule = arguments_of("read", record(["path"], path=STRING, start=INTEGER, count=INTEGER), True, Sandbox()).rule
    members = ['"path": "a"', '"start": 1', '"count": 2', '"other": 3']
    for chosen in (one for count in range(4) for one in itertools.product(members, repeat=count)):
        is_right = len(set(chosen)) == len(chosen) and members[0] in chosen and members[3] not in chosen
        assert takes(rule, f"{{{', '.join(chosen)}}}") == is_right, chosen
    assert not takes(rule, '{"path": "a", "start": 1, "count": 2, }')


class Edit(pydantic.BaseModel):
    old: str
    every: bool = False
    within: "list[Edit] | None" = pydantic.Field(None, max_length=2)


def test_so_do_the_properties_of_objects_within_arguments():
    rule = arguments_of("edit", of(Edit), True, Sandbox()).rule
    inner = {"more": [1], "every": True, "old": "b"}  # Pydantic leaves an object open
    values = [{"within": [inner] * count, "old": "a"} for count in range(4)] + [{"within": [{}], "old": "a"}]
    assert [takes(rule, value) for value in values] == [True, True, True, False, False]
    assert not takes(rule, {"every": 1, "old": "a"})


def test_more_arguments_than_a_word_has_bits():
    names = [f"p{number}" for number in range(70)]
    rule = arguments_of("f", record(["p69"], **dict.fromkeys(names, INTEGER)), True, Sandbox()).rule
    assert [takes(rule, dict.fromkeys(some, 1)) for some in (names[::-1], names[:-1])] == [True, False]
    rule = arguments_of("f", record(names, **dict.fromkeys(names, INTEGER)), True, Sandbox()).rule
    assert [takes(rule, dict.fromkeys(some, 1)) for some in (names, names[:-1])] == [True, False]


def test_an_optional_argument_that_nothing_fits_leaves_the_others(notices):
    rule = arguments_of("f", record(a=INTEGER | {"enum": ["1"]}, b=INTEGER), False, Sandbox()).rule
    assert [takes(rule, value) for value in ({"b": 1}, {"a": 1})] == [True, False]
    assert "must come in the schema's order" in notices[0]
