"""The fields that clients send beyond OpenAI's usual ones."""

import json

import ollama
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase as MessageParams
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams
from openai.types.responses.response_create_params import ResponseCreateParamsBase as ResponseParams

from forerun import LLM
from forerun.server.bodies import _names_of
from forerun.server.misspellings import meant_by
from forerun.server.protocols.anthropic.requests import MessagesRequest
from forerun.server.protocols.ollama.requests import OllamaChatRequest, OllamaGenerateRequest, Options
from forerun.server.protocols.openai.requests import ChatRequest, CompletionRequest
from forerun.server.protocols.openai.responses_request import ResponseRequest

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
            assert server.ask(CHAT, BASE | {"warmth\n": 1, "store": True}).status == 200
    assert notices == [f"a request has the field {name}, which is ignored" for name in (r"'warmth\n'", "'store'")]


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


MISSPELT = [
    (CHAT, {"temprature": 0}, "temperature"),
    (CHAT, {"tempuratore": 0}, "temperature"),
    (CHAT, {"Temperature": 0}, "temperature"),
    (CHAT, {"maxTokens": 1}, "max_tokens"),
    (CHAT, {"top-p": 0.5}, "top_p"),
    (CHAT, {"sede": 1}, "seed"),
    (CHAT, {"stops": ["a"]}, "stop"),
    (CHAT, {"cache_slat": "a"}, "cache_salt"),
    (CHAT, {"enable_thinkng": False}, "enable_thinking"),
    (CHAT, {"stream_options": {"include_useage": True}}, "include_usage"),
    (CHAT, {"messages": [*HELLO, {"role": "assistant", "contnet": "a"}]}, "content"),
    (CHAT, {"tools": [{"function": {"name": "f", "paramters": {}}}]}, "parameters"),
    ("/v1/completions", {"prompt": "a", "max_token": 1}, "max_tokens"),
    ("/v1/responses", {"input": "a", "instruction": "b"}, "instructions"),
    ("/v1/messages", {"stop_sequence": ["a"]}, "stop_sequences"),
    ("/api/chat", {"options": {"num_predit": 1}}, "num_predict"),
    ("/api/generate", {"prompt": "a", "option": {}}, "options"),
]


@pytest.mark.parametrize(("path", "fields", "meant"), MISSPELT, ids=[str(one[1])[:30] for one in MISSPELT])
def test_a_misspelt_field_is_refused_with_the_right_name(server, path, fields, meant):
    response = server.ask(path, {"messages": HELLO} | fields)
    assert (response.status, f"did you mean {meant}?" in response.text) == (400, True)


def test_a_field_in_both_spellings_is_no_mistake(server):
    assert server.ask(CHAT, BASE | {"maxTokens": 30}).status == 200


LLAMA_CPP = (
    "n_keep n_probs n_indent min_keep id_slot cache_prompt samplers mirostat_tau dry_base typ_p t_max_predict_ms"
)
VLLM = "priority request_id return_token_ids spaces_between_special_tokens mm_processor_kwargs vllm_xargs"
OPENROUTER = "models provider route transforms usage plugins"
REAL_FIELDS = {
    ChatRequest: [*ChatParams.__annotations__, *f"{LLAMA_CPP} {VLLM} {OPENROUTER}".split()],
    CompletionRequest: [*CompletionParams.__annotations__, *f"{LLAMA_CPP} {VLLM}".split()],
    ResponseRequest: ResponseParams.__annotations__,
    MessagesRequest: MessageParams.__annotations__,
    OllamaChatRequest: ollama._types.ChatRequest.model_fields,
    OllamaGenerateRequest: ollama._types.GenerateRequest.model_fields,
    Options: ollama.Options.model_fields,
}


@pytest.mark.parametrize("body", REAL_FIELDS)
def test_no_real_field_is_taken_for_a_misspelling(body):
    known = _names_of(body)
    assert [name for name in REAL_FIELDS[body] if name not in known and meant_by(name, known)] == []


def test_a_schema_is_strict_only_if_the_request_says_so(server):
    schema = {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "maxItems": 2}
    for strict, status in (({}, 200), ({"strict": False}, 200), ({"strict": True}, 400)):
        named = {"name": "x", "schema": schema} | strict
        chat = server.ask(CHAT, BASE | {"response_format": {"type": "json_schema", "json_schema": named}})
        response = server.ask("/v1/responses", {"input": "a", "text": {"format": {"type": "json_schema", **named}}})
        assert (chat.status, response.status) == (status, status)
    for raw in (False, True):
        reply = server.ask("/api/generate", {"prompt": "a", "format": schema, "raw": raw, "stream": False})
        assert isinstance(json.loads(reply.json["response"]), list)
