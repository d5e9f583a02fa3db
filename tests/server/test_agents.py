"""What agents send in their histories, and what the model is given for it."""

import base64
import json
import re
import shutil

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from forerun import LLM
from forerun.server.protocols.ollama.requests import OllamaChatRequest
from forerun.text.templates import read_template

from support import tiny
from support.servers import CHAT, HELLO, TOOLS, in_thread
from support.systems import changes_a_file_in_use

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
WEATHER, CLOCK = (one["function"] for one in TOOLS)
SEARCH = {"name": "search", "description": "Finds tools.", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture(scope="module")
def server(roomy):
    llm = LLM(roomy[0])
    llm.tokenizer.chat_template = read_template("chatml-tools")
    with in_thread(llm, names=["tiny", "haiku"]) as server:
        seqs, submit = [], server.runner.submit
        server.runner.submit = lambda job: (seqs.append(job.choices[0].seq), submit(job))

        def prompt(path, body):
            short = {"options": {"num_predict": 1}} if path.startswith("/api/") else {"max_tokens": 1}
            response = server.ask(path, body | short)
            assert response.status == 200, response.text
            return llm.tokenizer.decode(seqs[-1].tokens[: seqs[-1].prompt_length])

        server.prompt = prompt
        yield server


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def after_a_call(*blocks, name="clock", beside=()):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": name, "input": {}}]}
    return [*HELLO, call, user({"type": "tool_result", "tool_use_id": "a", "content": list(blocks)}, *beside)]


def for_messages(function, **more):
    return {
        "name": function["name"],
        "input_schema": function["parameters"],
        "description": function["description"],
    } | more


HEADER = "x-anthropic-billing-header: cc_version=2.1.0.abc; cch=1f;"


@pytest.mark.parametrize(
    "system",
    [
        [HEADER, "Be brief."],
        [f"{HEADER}\nBe brief."],
        f"{HEADER}\r\n\r\nBe brief.",
        f"{HEADER}Be brief.",
        "X-Anthropic-Billing-Header: anything at all\nBe brief.",
        ["Be brief.", HEADER],
    ],
    ids=range(6),
)
def test_only_the_billing_header_is_left_out(server, system):
    given = system if isinstance(system, str) else [{"type": "text", "text": text} for text in system]
    expected = server.prompt(MESSAGES, {"messages": HELLO, "system": "Be brief."})
    assert server.prompt(MESSAGES, {"messages": HELLO, "system": given}) == expected


SEEN = {"type": "text", "text": "SEEN"}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}
CALLED = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "clock", "arguments": {}}}]}
CALL_ITEM = {"type": "function_call", "call_id": "a", "name": "clock", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a"}
WITH_MEDIA = [
    (MESSAGES, {"messages": after_a_call(SEEN, {"type": "image", "source": {}})}, "an image"),
    (MESSAGES, {"messages": after_a_call(SEEN, PDF)}, "a file"),
    (MESSAGES, {"messages": after_a_call(SEEN, beside=[PDF])}, "a file"),
    (CHAT, {"messages": [*HELLO, CALLED, {"role": "tool", "content": [SEEN, {"type": "image_url"}]}]}, "an image"),
    (RESPONSES, {"input": [*HELLO, CALL_ITEM, OUTPUT | {"output": [SEEN, {"type": "input_image"}]}]}, "an image"),
    (RESPONSES, {"input": [*HELLO, CALL_ITEM, OUTPUT | {"output": [SEEN, {"type": "input_audio"}]}]}, "a sound"),
    ("/api/chat", {"messages": [*HELLO, CALLED, {"role": "tool", "content": "SEEN", "images": ["AA=="]}]}, "an image"),
]


@pytest.mark.parametrize(("path", "body", "what"), WITH_MEDIA, ids=[f"{one[0]} {one[2]}" for one in WITH_MEDIA])
def test_the_model_is_told_what_was_left_out_of_a_result(server, notices, path, body, what):
    assert re.search(f"SEEN.*{what} here. It was left out", server.prompt(path, body), re.DOTALL)
    assert any(one.startswith(f"{what} in a tool's result is left out, and the model is told so") for one in notices)


NOTES = base64.b64encode("The code is é4.".encode()).decode()
FILE = {"filename": "notes.txt", "file_data": f"data:text/plain;base64,{NOTES}"}
SOURCES = [
    {"type": "text", "media_type": "text/plain", "data": "The code is é4."},
    {"type": "base64", "media_type": "text/markdown", "data": NOTES},
    {"type": "content", "content": [{"type": "text", "text": "The code is é4."}]},
]
FOUND = {"type": "search_result", "title": "notes.txt", "source": "", "content": SOURCES[2]["content"]}
WITH_TEXT = [
    *((MESSAGES, {"messages": [user({"type": "document", "title": "notes.txt", "source": one})]}) for one in SOURCES),
    (MESSAGES, {"messages": after_a_call({"type": "document", "title": "notes.txt", "source": SOURCES[0]})}),
    (MESSAGES, {"messages": after_a_call(FOUND)}),
    (CHAT, {"messages": [user({"type": "file", "file": FILE})]}),
    (RESPONSES, {"input": [user({"type": "input_file", **FILE})]}),
]


@pytest.mark.parametrize(("path", "body"), WITH_TEXT, ids=range(len(WITH_TEXT)))
def test_a_document_of_text_is_read(server, path, body):
    assert "notes.txt\nThe code is é4." in server.prompt(path, body)


def test_a_history_with_a_providers_own_tools_is_taken(server):
    found = {"type": "web_search_result", "title": "TITLE", "encrypted_content": "NOISE"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "QUERY"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
    ]
    prompt = server.prompt(MESSAGES, {"messages": [*HELLO, {"role": "assistant", "content": blocks}, *HELLO]})
    assert re.findall("QUERY|TITLE|NOISE", prompt) == ["QUERY", "TITLE"]
    items = [
        {"type": "web_search_call", "id": "w", "status": "completed", "action": {"type": "search", "query": "QUERY"}},
        {"type": "shell_call", "call_id": "a", "action": {"commands": ["COMMAND"]}},
        {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "OUT", "stderr": ""}]},
        {"type": "apply_patch_call", "call_id": "b", "operation": {"type": "delete_file", "path": "PATH"}},
        {"type": "apply_patch_call_output", "call_id": "b", "status": "failed"},
        {"type": "computer_call", "call_id": "c", "action": {"type": "wait"}},
        {"type": "computer_call_output", "call_id": "c", "output": {"type": "computer_screenshot"}},
    ]
    prompt = server.prompt(RESPONSES, {"input": [*HELLO, *items]})
    assert re.search("QUERY.*COMMAND.*OUT.*PATH.*failed.*wait.*an image", prompt, re.DOTALL)


def called(server, body):
    """The tools that it calls over some seeds, when it must call one."""
    asked = body | {
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "temperature": 9,
        "max_tokens": 70,
    }
    return {server.ask(MESSAGES, asked | {"seed": seed}).json["content"][0]["name"] for seed in range(12)}


def test_a_deferred_tool_joins_where_it_is_found(server):
    tools = [for_messages(SEARCH), *(for_messages(one, defer_loading=True) for one in (WEATHER, CLOCK))]
    tools += [for_messages(CLOCK, name=f"spare_{number}", defer_loading=True) for number in range(300)]
    first = server.prompt(MESSAGES, {"messages": HELLO, "tools": tools})
    assert first == server.prompt(MESSAGES, {"messages": HELLO, "tools": tools[:1]})
    found = after_a_call(*[{"type": "tool_reference", "tool_name": "clock"}] * 3, name="search")
    second = server.prompt(MESSAGES, {"messages": found, "tools": tools})
    assert (second.startswith(first), second.count("Runs clock."), "weather" in second) == (True, 1, False)
    assert called(server, {"messages": found, "tools": tools}) == {"search", "clock"}
    forced = {"messages": HELLO, "tools": tools, "tool_choice": {"type": "tool", "name": "weather"}}
    assert "Runs weather." in server.prompt(MESSAGES, forced)


def test_tools_are_added_and_removed_in_a_conversation(server):
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": for_messages(CLOCK)}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "weather"}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}},
    ]
    body = {"messages": HELLO, "tools": [for_messages(SEARCH), for_messages(WEATHER, defer_loading=True)]}
    before = server.prompt(MESSAGES, body).partition("hello")[0]
    body["messages"] = [*HELLO, {"role": "system", "content": changes}]
    assert re.match(f"{re.escape(before)}hello.*Runs clock.*Runs weather", server.prompt(MESSAGES, body), re.DOTALL)
    assert called(server, body) == {"weather", "clock"}


def test_where_the_server_would_search_the_model_sees_every_tool(server):
    searcher = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    tools = [searcher, for_messages(SEARCH), for_messages(CLOCK, defer_loading=True)]
    assert "Runs clock." in server.prompt(MESSAGES, {"messages": HELLO, "tools": tools})
    tools = [{"type": "tool_search"}, {"type": "function", "defer_loading": True, **CLOCK}]
    assert "Runs clock." in server.prompt(RESPONSES, {"input": HELLO, "tools": tools})


def test_a_client_of_responses_searches_for_tools(server):
    clock = {"type": "function", "defer_loading": True, **CLOCK}
    tools = [{"type": "tool_search", "execution": "client", "parameters": SEARCH["parameters"]}, clock]
    asked = {"input": "hello", "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    assert "clock" not in (before := server.prompt(RESPONSES, asked))
    for line in server.ask(RESPONSES, asked | {"stream": True}).text.splitlines()[1::3]:
        event = pydantic.TypeAdapter(ResponseStreamEvent).validate_json(line.removeprefix("data: "))
    [call] = event.response.output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {})
    space = {"type": "namespace", "name": "os", "description": "", "tools": [clock]}
    found = {"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": [space]}
    asked |= {"input": [found], "previous_response_id": event.response.id}
    assert re.match(f"{re.escape(before)}.*os.clock.*Runs clock", server.prompt(RESPONSES, asked), re.DOTALL)
    asked["tool_choice"] = {"type": "function", "namespace": "os", "name": "clock"}
    response = Response.model_validate(server.ask(RESPONSES, asked).json)
    assert [(one.namespace, one.name) for one in response.output] == [("os", "clock")]
    assert "Runs clock." in server.prompt(
        RESPONSES, {"input": "more", "tools": tools, "previous_response_id": response.id}
    )


def from_ollama(*messages):
    return OllamaChatRequest.model_validate({"messages": list(messages)}).job().messages


def test_calls_that_share_an_id_both_reach_the_model(server):
    calls = [{"id": "same", "function": {"name": name, "arguments": {"n": name}}} for name in ("a", "b", "a")]
    results = [{"role": "tool", "tool_call_id": "same", "tool_name": name, "content": name} for name in "baa"]
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, *results]
    _, said, *answers = from_ollama(*messages)
    names = {call["id"]: call["function"]["name"] for call in said["tool_calls"]}
    assert [names.pop(one["tool_call_id"]) for one in answers] == list("baa")
    assert re.findall(r'"n": "(.)"', server.prompt("/api/chat", {"messages": messages})) == list("aba")


def test_a_thought_with_a_role_of_its_own_is_the_next_replys():
    thought, reply = {"role": "thinking", "content": "Hm."}, {"role": "Assistant", "content": "Yes."}
    expected = from_ollama(*HELLO, {"role": "assistant", "content": "Yes.", "thinking": "Hm."}, *HELLO)
    assert from_ollama(*HELLO, thought, reply, {"role": "USER", "content": "hello"}) == expected
    assert from_ollama(*HELLO, thought, *HELLO)[1] == {"role": "assistant", "content": "", "reasoning": "Hm."}


@pytest.mark.parametrize(("path", "name"), [(CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")])
def test_roles_ignore_case(server, path, name):
    assert server.prompt(path, {name: [{"role": "User", "content": "hello"}]}) == server.prompt(path, {name: HELLO})


@pytest.mark.parametrize("size", [3000, 200_000, 3_000_000])
def test_claude_code_can_read_the_sizes_of_a_prompt_that_is_too_long(server, size):
    error = server.ask(MESSAGES, {"messages": [{"role": "user", "content": "a" * size}]}).json["error"]
    tokens, most = map(int, re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups())
    assert (tokens, most) == (pytest.approx(size, rel=0.05), 2047)


def test_each_name_of_the_model_is_served(server):
    assert [one["name"] for one in server.ask("/api/tags").json["models"]] == ["tiny", "haiku"]
    assert server.client.models.retrieve("haiku").id == "haiku"
    for path in (CHAT, MESSAGES, RESPONSES):
        assert (
            server.ask(path, {"model": "haiku", "messages": HELLO, "input": "a", "max_tokens": 1}).json["model"]
            == "haiku"
        )
    assert "tiny or haiku, and not opus" in server.ask(CHAT, {"model": "opus", "messages": HELLO}).text


@changes_a_file_in_use
def test_the_model_is_described_after_its_files_have_gone(tmp_path):
    with in_thread(LLM(folder := tiny.save(tmp_path / "model"))) as server:
        before = server.ask("/api/tags").json
        shutil.rmtree(folder)
        assert server.ask("/api/tags").json == before
        assert server.ask("/api/ps").json["models"][0]["digest"] == before["models"][0]["digest"]
        assert server.ask("/api/show", {"model": "tiny"}).status == 200


@pytest.mark.parametrize("marker", [None, "<|im_start|>", "<start_of_turn>", "<|turn>", "[INST]"])
def test_generate_never_drops_a_template_in_silence(tmp_path, notices, marker):
    words = tiny.tokenizer()
    words.add_tokens([marker or "<mask>"], special_tokens=True)
    words.chat_template = None
    with in_thread(LLM(tiny.save(tmp_path, words=words), "none")) as server:
        body = {"prompt": "a", "options": {"num_predict": 1}}
        assert server.ask("/api/generate", body | {"raw": True}).status == 200
        response = server.ask("/api/generate", body)
    assert response.status == (400 if marker else 200)
    assert "no chat template" in (json.loads(response.text)["error"] if marker else notices[-1])
