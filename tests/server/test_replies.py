"""Reasoning and function calls: what the grammar lets through, and what the reader makes of it."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import LLM, ForerunError
from forerun.server.replies.arguments import arguments_rule
from forerun.server.replies.dialect import CALL_FORMS, thinking_after
from forerun.server.replies.parser import ReplyParser
from forerun.server.replies.reply_format import ReplyFormat, lark_of
from forerun.structured.grammar import Vocabulary, allows, json_rule
from forerun.structured.sandbox import Sandbox

from support import tiny
from support.servers import HELLO, TOOLS, in_thread

HERMES, LLAMA = CALL_FORMS.values()
FUNCTIONS = {
    "say": arguments_rule("say", {"properties": {"it": {"type": "string"}}}, True, Sandbox()),
    "stop": arguments_rule("stop", {"properties": {}}, True, Sandbox()),
}
SAY, STOP = '{"it": "} \\"</tool_call>\\\\"}', "{}"
NAMED = json_rule({"type": "object", "properties": {"name": {"type": "string"}}})
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def reply_format(form=HERMES, calls="auto", **fields):
    return ReplyFormat(form=form, functions=FUNCTIONS, calls=calls, **fields)


def both(form):
    return form.write("say", SAY) + form.separator + form.write("stop", STOP)


CALLS = [("name", "say"), ("arguments", SAY), ("name", "stop"), ("arguments", STOP)]
LEGAL = [
    (
        reply_format(thinking="may"),
        f"<think>\nA <tool_call>?\n</think>\n\nSure.\n{both(HERMES)}",
        [("reasoning", "A <tool_call>?"), ("content", "Sure."), *CALLS],
    ),
    (reply_format(thinking="may"), "\n <thin and <tool_c\n\n", [("content", "\n <thin and <tool_c\n\n")]),
    (reply_format(thinking="begun", calls="required"), f"Hm.</think>{both(HERMES)}", [("reasoning", "Hm."), *CALLS]),
    (reply_format(parallel=False), HERMES.write("stop", STOP), CALLS[2:]),
    (reply_format(calls="none"), "No call.", [("content", "No call.")]),
    (reply_format(answer=NAMED), both(HERMES), CALLS),
    (reply_format(answer=NAMED), '{"name": "<tool_call>"}', [("content", '{"name": "<tool_call>"}')]),
    (
        ReplyFormat(thinking="may", answer=NAMED),
        '<think>{</think>\n\n{"name": "a"}',
        [("reasoning", "{"), ("content", '{"name": "a"}')],
    ),
    (ReplyFormat(thinking="may", answer=NAMED), "{}", [("content", "{}")]),
    (reply_format(LLAMA), both(LLAMA), CALLS),
    (reply_format(LLAMA, "required"), both(LLAMA), CALLS),
    (reply_format(LLAMA), '{"name": "say"} is JSON', [("content", '{"name": "say"} is JSON')]),
    (reply_format(LLAMA, answer=NAMED), both(LLAMA), CALLS),
    (reply_format(LLAMA, answer=NAMED), '{"name": "stone"}', [("content", '{"name": "stone"}')]),
]
ILLEGAL = [
    (reply_format(), HERMES.write("other", STOP)),
    (reply_format(), HERMES.write("say", '{"it": 1}')),
    (reply_format(), HERMES.write("stop", '{"it": 1}')),
    (reply_format(), "<tool_call>"),
    (reply_format(calls="none"), HERMES.write("stop", STOP)),
    (reply_format(calls="required"), "No."),
    (reply_format(parallel=False), both(HERMES)),
    (reply_format(thinking="begun"), "It never ends"),
    (ReplyFormat(thinking="may", answer=NAMED), "<think></think>No."),
    (reply_format(LLAMA), LLAMA.write("say", '{"it": 1}')),
    (reply_format(LLAMA, "none"), LLAMA.write("stop", STOP)),
    (reply_format(LLAMA, "required"), "No."),
]


def words(markers):
    tokenizer = tiny.tokenizer(extra=["<end>"])
    if markers != "spelled":
        tokenizer.add_tokens(MARKERS, special_tokens=markers == "special")
    return tokenizer


def is_legal(reply_format, text, markers):
    tokenizer = words(markers)
    vocabulary = Vocabulary(tokenizer, tiny.VOCABULARY, {tiny.END})
    [grammar] = vocabulary.compile(lark_of(reply_format, vocabulary), 1)
    # A marker that is only mentioned is spelled out.
    pieces = text.replace('"<', '"<\0').replace("A <", "A <\0").split("\0")
    for token in [*itertools.chain(*map(tokenizer.encode, pieces)), tiny.END]:
        if not allows(grammar.allowed(), token):
            return False
        grammar.commit(token)
    return True


@pytest.mark.parametrize("markers", ["spelled", "added", "special"])
def test_the_grammar_enforces_the_shape(markers):
    assert [text for reply_format, text, _ in LEGAL if not is_legal(reply_format, text, markers)] == []
    assert [text for reply_format, text in ILLEGAL if is_legal(reply_format, text, markers)] == []


def read(reply_format, pieces):
    reader = ReplyParser(reply_format)
    parts = [part for piece in pieces for part in reader.feed(piece)] + reader.feed("", is_final=True)
    return [
        (field, "".join(part.text for part in run)) for field, run in itertools.groupby(parts, lambda part: part.field)
    ]


@given(st.sampled_from(LEGAL), st.lists(st.integers(0, 220)), st.integers(0, 220))
def test_the_parts_do_not_depend_on_the_grouping(case, cuts, end):
    reply_format, text, expected = case
    assert read(reply_format, [text]) == read(reply_format, text) == expected
    cut_off = text[:end]
    assert read(reply_format, [cut_off[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]) == read(
        reply_format, [cut_off]
    )


@pytest.mark.parametrize("markers", ["added", "special"])
def test_a_model_thinks_freely_and_then_fits_the_schema(tmp_path, markers):
    tokenizer = words(markers)
    tokenizer.chat_template += "{{ '<think></think>' if enable_thinking is false else '<think>\n' }}"
    schema = {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"], "additionalProperties": False}
    options = {"temperature": 1, "seed": 1, "logit_bias": {"258": 4}, "logprobs": True, "max_tokens": 300}
    with in_thread(LLM(tiny.save(tmp_path, words=tokenizer), "suffix", "rows:8")) as server:
        on, off = (
            server.chat(**options, extra_body={"json_schema": schema, "speculate": flag}) for flag in (True, False)
        )
        message = on.choices[0].message
        assert (on.choices, message.content) == (off.choices, '{"a": null}')
        assert on.stats[0]["accepted"] > 5
        assert message.reasoning == message.reasoning_content != ""
        tokens = [one.token for one in on.choices[0].logprobs.content]
        assert on.usage.completion_tokens_details.reasoning_tokens == tokens.index("</think>") + 1
        deltas = [
            chunk.choices[0].delta for chunk in server.chat(**options, stream=True, extra_body={"json_schema": schema})
        ]
        assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == message.reasoning
        direct = server.chat(**options, reasoning_effort="none", extra_body={"json_schema": schema}).choices[0].message
        assert direct.content == '{"a": null}'
        assert not hasattr(direct, "reasoning")


TEMPLATES = {
    "parameters": """{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"""
    """{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}{% endfor %}{% endfor %}""",
    "arguments": """{% if tools %}{{ tools | length }} <tool_call>{"name": ...{% endif %}"""
    """{% for m in messages %}{{ m.content }}{% endfor %}""",
}


@pytest.mark.parametrize("key", TEMPLATES)
def test_the_form_of_a_call_comes_from_the_template(roomy, key):
    llm = LLM(roomy[0], "none")
    llm.tokenizer.chat_template = TEMPLATES[key]
    with in_thread(llm) as server:
        reply = server.chat(tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False, logprobs=True)
        [choice] = reply.choices
        assert f'"{key}": ' in "".join(one.token for one in choice.logprobs.content)
        assert list(json.loads(choice.message.tool_calls[0].function.arguments)) == ["utc"]
        later = server.chat([*HELLO, choice.message], tools=TOOLS[1:], max_tokens=1)
        assert later.usage.prompt_tokens == reply.usage.total_tokens - 1


def test_an_unknown_form_names_the_remedy(target):
    llm = LLM(target, "none")
    llm.tokenizer.chat_template = "{{ 'Use <function=NAME>' if tools }}{{ messages[0].content }}"
    with in_thread(llm) as server:
        response = server.ask("/v1/chat/completions", {"messages": HELLO, "tools": TOOLS})
        assert response.status == 400
        assert "--tool-call-format" in response.text


@pytest.mark.parametrize(
    "awkward",
    [{"type": "string", "pattern": r"^(?!\.)\b"}, {"type": "number", "maximum": 1.7e308}, {"uniqueItems": True}],
)
def test_only_a_strict_function_is_refused_for_a_keyword(awkward):
    schema = {"properties": {"a": awkward, "pattern": {"type": "null"}}}
    loose = ReplyFormat(form=HERMES, functions={"f": arguments_rule("f", schema, False, Sandbox())}, calls="required")
    assert [is_legal(loose, HERMES.write("f", {"pattern": value}), "added") for value in (None, 1)] == [True, False]
    with pytest.raises(ForerunError, match="the tool f cannot be enforced"):
        arguments_rule("f", schema, True, Sandbox())


def test_a_reply_has_no_more_calls_than_its_template_takes_back(roomy):
    llm = LLM(roomy[0], "none")
    llm.tokenizer.chat_template = TEMPLATES["parameters"].replace(
        "{{ m.content }}", "{{ m.content }}{{ raise_exception('one call') if (m.tool_calls or []) | length > 1 }}"
    )
    with in_thread(llm) as server:
        reply = server.chat(tools=TOOLS, tool_choice="required", temperature=2, seed=1, n=8, max_tokens=200)
        assert {len(choice.message.tool_calls) for choice in reply.choices} == {1}


def test_a_continued_message_may_be_thinking():
    states = [
        thinking_after(f"<think></think>user: {start}", start) for start in ("<think>So", "<think></think>A", "A")
    ]
    assert states == ["begun", "done", "done"]
