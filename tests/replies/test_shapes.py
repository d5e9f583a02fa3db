"""Reasoning and function calls: what the grammar lets through, and what the reader makes of it."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import ForerunError
from forerun.replies.arguments import arguments_of
from forerun.replies.dialect import thinking_after
from forerun.replies.forms import CALL_FORMS, REASONING_FORMS
from forerun.replies.reply_format import ReplyFormat
from forerun.structured.grammar import json_rule
from forerun.structured.sandbox import Sandbox

from support.replies import legal_length, read, words

HERMES, LLAMA, THINK = CALL_FORMS["hermes"], CALL_FORMS["llama3"], REASONING_FORMS["think"]
FUNCTIONS = {
    "say": arguments_of("say", {"properties": {"it": {"type": "string"}}}, True, Sandbox()),
    "stop": arguments_of("stop", {"properties": {}}, True, Sandbox()),
}
SAY, STOP = '{"it": "} \\"</tool_call>\\\\"}', "{}"
NAMED = json_rule({"type": "object", "properties": {"name": {"type": "string"}}})


def reply_format(form=HERMES, calls="auto", **fields):
    return ReplyFormat(THINK, form=form, functions=FUNCTIONS, calls=calls, **fields)


def both(form):
    return form.write([("say", SAY), ("stop", STOP)])


CALLS = [("name", "say"), ("arguments", SAY), ("name", "stop"), ("arguments", STOP)]
LEGAL = [
    (
        reply_format(thinking="may"),
        f"<think>\nA <tool_call>?\n</think>\n\nSure.\n{both(HERMES)}",
        [("reasoning", "A <tool_call>?"), ("content", "Sure."), *CALLS],
    ),
    (reply_format(thinking="may"), "\n <thin and <tool_c\n\n", [("content", "\n <thin and <tool_c\n\n")]),
    (reply_format(thinking="begun", calls="required"), f"Hm.</think>{both(HERMES)}", [("reasoning", "Hm."), *CALLS]),
    (reply_format(parallel=False), HERMES.write([("stop", STOP)]), CALLS[2:]),
    (reply_format(calls="none"), "No call.", [("content", "No call.")]),
    (reply_format(answer=NAMED), both(HERMES), CALLS),
    (reply_format(answer=NAMED), '{"name": "<tool_call>"}', [("content", '{"name": "<tool_call>"}')]),
    (
        ReplyFormat(THINK, thinking="may", answer=NAMED),
        '<think>{</think>\n\n{"name": "a"}',
        [("reasoning", "{"), ("content", '{"name": "a"}')],
    ),
    (ReplyFormat(THINK, thinking="may", answer=NAMED), "{}", [("content", "{}")]),
    (reply_format(LLAMA), both(LLAMA), CALLS),
    (reply_format(LLAMA, "required"), both(LLAMA), CALLS),
    (reply_format(LLAMA), '{"name": "say"} is JSON', [("content", '{"name": "say"} is JSON')]),
    (reply_format(LLAMA, answer=NAMED), both(LLAMA), CALLS),
    (reply_format(LLAMA, answer=NAMED), '{"name": "stone"}', [("content", '{"name": "stone"}')]),
]
ILLEGAL = [
    (reply_format(), HERMES.write([("other", STOP)])),
    (reply_format(), HERMES.write([("say", '{"it": 1}')])),
    (reply_format(), HERMES.write([("stop", '{"it": 1}')])),
    (reply_format(), "<tool_call>"),
    (reply_format(calls="none"), HERMES.write([("stop", STOP)])),
    (reply_format(calls="required"), "No."),
    (reply_format(parallel=False), both(HERMES)),
    (reply_format(thinking="begun", calls="required"), "It never ends"),
    (ReplyFormat(THINK, thinking="may", answer=NAMED), "<think></think>No."),
    (reply_format(LLAMA), LLAMA.write([("say", '{"it": 1}')])),
    (reply_format(LLAMA, "none"), LLAMA.write([("stop", STOP)])),
    (reply_format(LLAMA, "required"), "No."),
]


def is_legal(reply_format, text, markers):
    """A marker that is only mentioned is spelled out."""
    return (
        legal_length(reply_format, words(markers), text.replace('"<', '"<\0').replace("A <", "A <\0").split("\0"))
        is None
    )


@pytest.mark.parametrize("markers", ["spelled", "added", "special"])
def test_the_grammar_enforces_the_shape(markers):
    assert [text for reply_format, text, _ in LEGAL if not is_legal(reply_format, text, markers)] == []
    assert [text for reply_format, text in ILLEGAL if is_legal(reply_format, text, markers)] == []


@given(st.sampled_from(LEGAL), st.lists(st.integers(0, 220)), st.integers(0, 220))
def test_the_parts_do_not_depend_on_the_grouping(case, cuts, end):
    reply_format, text, expected = case
    assert read(reply_format, [text]) == read(reply_format, text) == expected
    cut_off = text[:end]
    assert read(reply_format, [cut_off[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]) == read(
        reply_format, [cut_off]
    )


@pytest.mark.parametrize(
    "awkward",
    [{"type": "string", "pattern": r"^(?!\.)\b"}, {"type": "number", "maximum": 1.7e308}, {"uniqueItems": True}],
)
def test_only_a_strict_function_is_refused_for_a_keyword(awkward):
    schema = {"properties": {"a": awkward, "pattern": {"type": "null"}}}
    loose = ReplyFormat(form=HERMES, functions={"f": arguments_of("f", schema, False, Sandbox())}, calls="required")
    assert [is_legal(loose, HERMES.write([("f", {"pattern": value})]), "added") for value in (None, 1)] == [True, False]
    with pytest.raises(ForerunError, match="the tool f cannot be enforced"):
        arguments_of("f", schema, True, Sandbox())


def test_a_continued_message_may_be_thinking():
    states = [
        thinking_after(THINK, f"<think></think>user: {start}", start)
        for start in ("<think>So", "<think></think>A", "A")
    ]
    assert states == ["begun", "done", "done"]
