"""Schemas, patterns and choices under speculation."""

import json
import re

import jsonschema
import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.draft import ROOT
from forerun.tree import branch

from support import tiny
from support.scripted import Garbage, Oracle, Scripted, Thicket, assert_idle, results

SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "grün", "blue"]},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
        "note": {"type": "string", "maxLength": 9},
    },
    "required": ["colour", "sizes", "note"],
    "additionalProperties": False,
}
PATTERN = r"^(ab|xyz|/é){3,9}\d{2}$"
CHOICES = ["a", "ab", 'a "b"\n\\', "😀\x7f"]
FORMS = [{"json_schema": SCHEMA}, {"regex": PATTERN}, {"choice": CHOICES}]
MODES = [{}, {"temperature": 1.5, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.2}]
PARAMS = [SamplingParams(**form, **mode, seed=1, n=3, logprobs=2) for form in FORMS for mode in MODES]
PROMPTS = [f"prompt {number}" for number in range(len(PARAMS))]


def assert_fit(completions):
    assert {one.finish_reason for one in completions} == {"stop"}
    for one in completions[:6]:
        jsonschema.validate(json.loads(one.text), SCHEMA)
    assert all(re.fullmatch(PATTERN, one.text) for one in completions[6:12])
    assert {one.text for one in completions[12:]} <= set(CHOICES)


@pytest.fixture(scope="module")
def expected(plain):
    return plain.generate(PROMPTS, PARAMS)


def test_replies_fit(expected):
    assert_fit(expected)


@pytest.mark.parametrize("tree", ["rows:9", "2x2x2", "auto"])
@pytest.mark.usefixtures("machine")
def test_no_drafter_changes_a_bit(plain, sibling, expected, tree):
    for drafter in (Oracle(expected), Thicket(expected), Garbage(), f"suffix+recycle+model:{sibling}", "grammar"):
        llm = plain.with_drafter(drafter, tree)
        completions = llm.generate(PROMPTS, PARAMS)
        assert results(completions) == results(expected)
        assert completions[0].stats.tokens_per_pass > (1.5 if tree == "auto" else 2)  # the batch has the free rows
        assert_idle(llm)


@pytest.mark.parametrize("options", [{"verify": "rejection"}, {"verify": "rejection-replacement"}, {"device": "torch"}])
def test_the_other_rules_and_the_reference_keep_to_it(target, sibling, options):
    assert_fit(LLM(target, f"model:{sibling}", "2x2", **options).generate(PROMPTS, PARAMS))


def test_an_illegal_guess_costs_no_row(plain):
    llm, branches = plain.with_drafter(Garbage(), "rows:32"), []

    def watch(step):
        for one in step.advances:
            before = one.seq.tokens[1 : one.start + 1]
            branches.extend(
                before + branch(one.draft.tokens, one.draft.parents, node) for node in range(ROOT + 1, len(one.draft))
            )

    llm.session.engine.listeners.append(watch)
    llm.generate("a", SamplingParams(regex="[!-Z]{60}"))
    assert len(branches) > 30
    assert all(re.fullmatch("[!-Z]{1,59}|[!-Z]{60}(<end>)?", plain.tokenizer.decode(tokens)) for tokens in branches)


def test_forced_tokens_are_drafts(plain):
    [reply] = plain.with_drafter(Scripted(), "rows:16").generate("a", SamplingParams(choice=["0123456789" * 3]))
    assert (reply.stats.target_passes, reply.stats.accepted_by_source, reply.token_ids[-1]) == (
        2,
        {"grammar": 28},
        tiny.END,
    )


def test_the_draft_model_guesses_within_the_grammar(plain, target):
    llm = plain.with_drafter(f"model:{target}", "chain:4", drafter_options={"model": {"quantize": "none"}})
    assert llm.generate("a", SamplingParams(regex="[0-9]{40}", temperature=1, seed=1))[0].stats.tokens_per_pass == 5


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"json_schema": "{"}, "JSON Schema"),
        ({"json_schema": {"const": float("nan")}}, "JSON Schema"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"regex": r"(a)\1"}, "cannot be enforced"),
        ({"regex": "\ud800"}, "Unicode"),
        ({"choice": "ab"}, "list"),
        ({"choice": ["a"], "regex": "a"}, "only one"),
        ({"choice": ["a"], "ignore_eos": True}, "ignore_eos"),
        ({"choice": ["a"], "min_tokens": 5}, "min_tokens"),
    ],
)
def test_what_cannot_be_enforced_is_refused(plain, params, cause):
    with pytest.raises(ForerunError, match=cause):
        plain.generate("a", SamplingParams(**params))
    assert_idle(plain)


def test_a_stop_token_may_come_wherever_the_end_may(plain):
    [reply] = plain.generate("a", SamplingParams(regex="a{3,9}", stop_token_ids=[258], logit_bias={258: 100}))
    assert (reply.text, reply.token_ids[-1]) == ("aaa", 258)


def test_long_lists_of_choices_and_properties(plain):
    names = [f"item {number}" for number in range(10_000)]
    assert plain.generate("a", SamplingParams(choice=names))[0].text in names
    schema = {"properties": {name: {"type": "null"} for name in names[:1500]}, "additionalProperties": False}
    params = SamplingParams(json_schema=schema | {"type": "object"}, logit_bias={1: 100}, max_tokens=40)
    assert plain.generate("a", params)[0].text.startswith('{"item ')
