"""The fields that clients send beyond OpenAI's usual ones."""

import json

import pytest

from forerun import LLM

from support import tiny
from support.servers import CHAT, HELLO, TOOLS, in_thread

BASE = {"messages": HELLO, "seed": 2, "temperature": 1, "max_tokens": 30}
SCHEMA = {"enum": ["a", "b"]}
SAID = {"role": "assistant", "content": "No"}
CALLED = {"role": "assistant", "tool_calls": [{"id": "clock", "function": {"name": "clock", "arguments": "{}"}}]}
SAME = [
    ({"store": True, "prompt_cache_retention": "24h", "verbosity": "low", "cache_prompt": False, "keep_alive": 1}, {}),
    ({"reasoning_effort": "low", "thinking_token_budget": 5, "stream_options": {"include_usage": True}}, {}),
    ({"mirostat": 0, "typical_p": 1.0, "repeat_last_n": 64, "grammar": "", "echo": False}, {}),
    ({"top_p": 0}, {"temperature": 0}),
    ({"repeat_penalty": 1.5}, {"repetition_penalty": 1.5}),
    ({"guided_json": json.dumps(SCHEMA)}, {"json_schema": SCHEMA}),
    ({"structured_outputs": {"json": SCHEMA, "regex": None}}, {"json_schema": SCHEMA}),
    ({"structured_outputs": {"json_object": True}}, {"response_format": {"type": "json_object"}}),
    ({"guided_regex": "a+"}, {"regex": "a+"}),
    ({"max_tokens": -1, "stop": "a"}, {"max_tokens": None, "stop": "a"}),
    ({"add_generation_prompt": False}, {"chat_template_kwargs": {"add_generation_prompt": False}}),
    (
        {"messages": [*HELLO, SAID], "continue_final_message": True},
        {"messages": [*HELLO, SAID], "chat_template_kwargs": {"continue_final_message": True}},
    ),
    (
        {"messages": [*HELLO, {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}, *HELLO]},
        {"messages": [*HELLO, SAID, *HELLO]},
    ),
    (
        {"messages": [*HELLO, CALLED, {"role": "tool", "content": None}]},
        {"messages": [*HELLO, CALLED, {"role": "tool", "content": ""}]},
    ),
    (
        {
            "messages": [
                *HELLO,
                {"role": "assistant", "function_call": {"name": "clock"}},
                {"role": "function", "content": "1"},
            ]
        },
        {"messages": [*HELLO, CALLED, {"role": "tool", "content": "1"}]},
    ),
    ({"tools": [TOOLS[0] | {"cache_control": {"type": "ephemeral"}}]}, {"tools": TOOLS[:1]}),
]


@pytest.mark.parametrize(("theirs", "ours"), SAME, ids=[" ".join(theirs) for theirs, _ in SAME])
def test_a_field_means_what_it_does_elsewhere(server, theirs, ours):
    got, expected = (server.ask(CHAT, BASE | fields).json for fields in (theirs, ours))
    assert (got.get("error"), got["choices"]) == (None, expected["choices"])
    assert (expected["choices"] == server.ask(CHAT, BASE).json["choices"]) == (not ours)


def test_what_is_passed_over_is_logged_once(target, notices):
    with in_thread(LLM(target, "none")) as server:
        for _ in range(2):
            assert server.ask(CHAT, BASE | {"temprature\n": 1, "store": True}).status == 200
    assert notices == [
        f"a request has the field {name}, which is passed over" for name in (r"'temprature\n'", "'store'")
    ]


def test_only_the_allowed_tools_are_called(server):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = server.chat(tools=TOOLS, tool_choice=choice, temperature=2, seed=1, n=6, max_tokens=99)
    assert {call.function.name for one in reply.choices for call in one.message.tool_calls} == {"clock"}


def test_functions_are_answered_in_their_own_form(server):
    asked = {"functions": [one["function"] for one in TOOLS], "function_call": {"name": "clock"}}
    [whole], chunks = server.chat(**asked).choices, list(server.chat(**asked, stream=True))
    call = whole.message.function_call
    assert (call.name, list(json.loads(call.arguments)), whole.finish_reason) == ("clock", ["utc"], "function_call")
    assert "".join(part.arguments for one in chunks if (part := one.choices[0].delta.function_call)) == call.arguments


def test_usage_can_come_with_every_event(server):
    events = server.events(CHAT, BASE | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}})
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert (counts == sorted(counts), counts[0], counts[-1], len(set(counts)) > 4) == (True, 0, 30, True)


def test_special_tokens_can_be_shown(tmp_path):
    words = tiny.tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["xyz"]})
    with in_thread(LLM(tiny.save(tmp_path, words=words), "none")) as server:
        bodies = (
            BASE | {"logit_bias": {"260": 100}, "max_tokens": 2, "skip_special_tokens": flag} for flag in (True, False)
        )
        assert [server.ask(CHAT, body).json["choices"][0]["message"]["content"] for body in bodies] == ["", "xyzxyz"]
