"""The library and the server prepare a chat in one way, tools included."""

import json
from dataclasses import replace

import pytest

from forerun import LLM, ForerunError, SamplingParams

from support import tiny
from support.scripted import results
from support.servers import HELLO, TOOLS, in_thread

PARAMS = SamplingParams(max_tokens=120, temperature=1, seed=5)
# It shows the tools, and leaves calls to the content, as SmolLM3's does.
INLINE = "{{ tools | tojson if tools }}" + tiny.TEMPLATE


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("roomy"), max_position_embeddings=4096)


@pytest.fixture(scope="module")
def llm(roomy):
    return LLM(roomy, chat_template="chatml-tools")


def named(calls):
    return [(call["id"], call["function"]["name"], call["function"]["arguments"]) for call in calls]


@pytest.mark.parametrize("inline", [False, True])
def test_a_round_trip_has_the_servers_prompts_and_calls(llm, roomy, tmp_path, inline):
    if inline:
        (template := tmp_path / "inline.jinja").write_text(INLINE)
        llm = LLM(roomy, chat_template=template, tool_call_format="hermes")
    messages, choice = HELLO, {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    with in_thread(llm) as server:
        for _ in range(2):
            [ours] = llm.chat(messages, PARAMS, **choice)
            theirs = server.chat(sent(messages), max_tokens=120, temperature=1, seed=5, **choice)
            [call] = theirs.choices[0].message.tool_calls
            assert named(ours.tool_calls) == [(call.id, call.function.name, json.loads(call.function.arguments))]
            assert (len(ours.prompt_token_ids), ours.content) == (theirs.usage.prompt_tokens, "")
            said = {"role": "assistant", "content": ours.content, "tool_calls": ours.tool_calls}
            messages = [*messages, said, {"role": "tool", "tool_call_id": call.id, "content": "done"}]


def sent(messages):
    """OpenAI's clients send arguments as text."""

    def as_text(call):
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    return [
        one | {"tool_calls": list(map(as_text, one["tool_calls"]))} if "tool_calls" in one else one for one in messages
    ]


def test_speculation_changes_no_call_and_drafts_what_the_grammar_forces(llm):
    options = {"tools": TOOLS, "tool_choice": "clock"}
    drafted = llm.with_drafter("auto", "rows:12").chat([HELLO] * 2, PARAMS, **options)
    assert results(drafted) == results(llm.with_drafter("none").chat([HELLO] * 2, PARAMS, **options))
    assert drafted[0].tool_calls[0]["function"] in [{"name": "clock", "arguments": {"utc": x}} for x in (True, False)]
    assert drafted[0].stats.accepted > 20
    *_, last = llm.stream(HELLO, PARAMS, **options)
    assert last.completion.tool_calls == drafted[0].tool_calls


def switch(on: bool):
    """Switches it.

    Args:
        on: Whether it is on.
    """


@pytest.mark.parametrize(
    "tool",
    [switch, *({"name": "switch", key: TOOLS[1]["function"]["parameters"]} for key in ("parameters", "input_schema"))],
)
def test_a_function_and_a_bare_description_are_enforced_too(llm, tool):
    [call] = llm.chat(HELLO, PARAMS, tools=[tool], tool_choice="switch")[0].tool_calls
    assert [type(value) for value in call["function"]["arguments"].values()] == [bool]


def test_parameters_under_an_unknown_key_get_a_notice(llm, notices):
    llm.chat(HELLO, replace(PARAMS, max_tokens=1), tools=[{"name": "switch", "args": {"on": "bool"}}])
    assert "the tool switch has args and no parameters, so any are allowed" in "".join(notices)


def test_calls_that_go_in_the_content_may_be_flat_and_are_checked(roomy):
    llm = LLM(roomy, tool_call_format="hermes")
    llm.tokenizer.chat_template = INLINE

    def prompt(calls):
        messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "done"}]
        return llm.chat(messages, replace(PARAMS, max_tokens=1), tools=TOOLS)[0].prompt_token_ids

    flat = {"name": "clock", "arguments": '{"utc": true}'}
    assert prompt([flat]) == prompt([{"function": flat}]) != prompt([{"name": "clock"}])
    for calls in (flat, [{"arguments": {}}], ["clock"], 3, [{"function": "clock"}]):
        with pytest.raises(ForerunError, match="tool_calls of message 2 must be a list of calls"):
            prompt(calls)


def test_a_call_that_is_cut_off_stays_in_the_text(llm):
    [whole] = llm.chat(HELLO, PARAMS, tools=TOOLS, tool_choice="weather")
    limit = whole.text.index('"city"')
    [cut] = llm.chat(HELLO, replace(PARAMS, max_tokens=limit), tools=TOOLS, tool_choice="weather")
    assert (cut.finish_reason, cut.tool_calls, "weather" in cut.text) == ("length", [], True)


def test_calls_in_an_unknown_form_stay_text_unless_a_choice_must_be_enforced(roomy, notices):
    llm = LLM(roomy)
    llm.tokenizer.chat_template = INLINE
    [reply] = llm.chat(HELLO, PARAMS, tools=TOOLS)
    assert (reply.content, reply.tool_calls) == (reply.text, [])
    assert "calls are not enforced and stay in the text; set tool_call_format" in "".join(notices)
    with pytest.raises(ForerunError, match="no known form"):
        llm.chat(HELLO, PARAMS, tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": TOOLS, "tool_choice": "nope"}, "names nope, which is not among the tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "or the name of a tool"),
        ({"tools": TOOLS * 2}, "two tools have the name weather"),
        ({"tools": [{"type": "function"}]}, "needs a name"),
        ({"tools": ["weather"]}, "JSON schema or a documented function"),
        ({"tools": TOOLS[0]}, "must be a list"),
        ({"tools": TOOLS, "parallel_tool_calls": "no"}, "parallel_tool_calls must be"),
    ],
)
def test_bad_tools_are_named(llm, options, cause):
    with pytest.raises(ForerunError, match=cause):
        llm.chat(HELLO, PARAMS, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chat_template": tiny.TEMPLATE}, "names a file"),
        ({"chat_template": 3}, "names a file"),
        ({"chat_template": "missing.jinja"}, "there is no chat template"),
        ({"tool_call_format": "morse"}, "tool_call_format must be"),
    ],
)
def test_a_bad_template_or_format_is_refused_before_the_model_is_opened(options, cause):
    with pytest.raises(ForerunError, match=cause):
        LLM("is-never-opened", **options)
