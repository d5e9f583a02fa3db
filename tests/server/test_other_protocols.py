"""Responses, Messages and Ollama's API, each by its own client."""

import json

import anthropic
import ollama
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from forerun import LLM
from forerun.server import limits
from forerun.text.templates import read_template

from support import tiny
from support.servers import CHAT, HELLO, TOOLS, in_thread

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
FUNCTIONS = [one["function"] for one in TOOLS]
FOR_RESPONSES = [{"type": "function", **one} for one in FUNCTIONS]
FOR_MESSAGES = [
    {"name": one["name"], "description": one["description"], "input_schema": one["parameters"]} for one in FUNCTIONS
]
CALL = {"id": "call_1", "type": "function", "function": {"name": "clock", "arguments": '{"utc": true}'}}
# It is led to think, and then to call a function or to say a few words.
THINK, END_THINK, OPEN_CALL = 257, 258, 259
CALLING = {"temperature": 1, "seed": 2, "thinking_token_budget": 9, "logit_bias": {str(OPEN_CALL): 3, str(tiny.END): 3}}


class Flag(pydantic.BaseModel):
    up: bool


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    words = tiny.tokenizer(extra=["<end>"])
    words.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=True)
    words.chat_template = read_template("chatml-tools").replace(
        'message.role + "\\n" + message.content',
        "message.role + \"\\n\" + (message.reasoning_content or '') + message.content",
    )
    words.chat_template += "{{ '' if continue_final_message or enable_thinking is false else '<think>\n' }}"
    return LLM(
        tiny.save(tmp_path_factory.mktemp("thinker"), words=words, max_position_embeddings=2048), "suffix", "rows:6"
    )


@pytest.fixture(scope="module")
def server(llm):
    with in_thread(llm, key="secret") as server:
        server.responses = server.client.responses
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0, http_client=direct)
        server.ollama = ollama.Client(server.url, headers={"Authorization": "Bearer secret"}, trust_env=False)
        yield server


@pytest.fixture
def finished(llm):
    """The tokens of each request that ends."""
    seqs = []
    llm.session.engine.listeners.append(
        listener := lambda step: seqs.extend(
            one.seq for one in step.advances if one.seq.finish_reason and one.seq.generates
        )
    )
    yield seqs
    llm.session.engine.listeners.remove(listener)


def test_one_seeded_conversation_has_the_same_tokens_through_each_protocol(server, finished):
    own = CALLING | {"max_tokens": 300, "seed": 7}
    said = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [CALL]}
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        said,
        {"role": "tool", "tool_call_id": "call_1", "content": "noon"},
    ]
    expected = server.chat(messages, tools=TOOLS, extra_body=own).choices[0].message
    calls = [(one.function.name, json.loads(one.function.arguments)) for one in expected.tool_calls]
    assert expected.reasoning

    items = [
        *HELLO,
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait.", "annotations": []}]},
        {"type": "function_call", "call_id": "call_1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "call_1", "output": "noon"},
    ]
    response = server.responses.create(
        model="tiny", instructions="Be brief.", input=items, tools=FOR_RESPONSES, extra_body=own
    )
    assert [(one.name, json.loads(one.arguments)) for one in response.output if one.type == "function_call"] == calls
    assert (response.output[0].content[0].text, response.output_text) == (expected.reasoning, expected.content or "")

    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "text", "text": "Wait.", "cache_control": {"type": "ephemeral"}},
        {"type": "tool_use", "id": "call_1", "name": "clock", "input": {"utc": True}},
    ]
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": [{"type": "text", "text": "noon"}]}
    asked = {
        "model": "tiny",
        "system": [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")],
        "messages": [*HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}],
        "tools": FOR_MESSAGES,
        "thinking": {"type": "enabled", "budget_tokens": 9},
    }
    message = server.anthropic.messages.create(**asked, max_tokens=300, extra_body=own)
    assert [(one.name, one.input) for one in message.content if one.type == "tool_use"] == calls
    assert (message.content[0].thinking, message.stop_reason) == (expected.reasoning, "tool_use")
    usage, counted = message.usage, server.anthropic.messages.count_tokens(**asked).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == counted == finished[0].prompt_length

    messages[2] = {"role": "assistant", "content": "Wait.", "thinking": "Hm."}
    messages[2]["tool_calls"] = [{"function": {"name": "clock", "arguments": {"utc": True}}}]
    messages[3] = {"role": "tool", "tool_name": "clock", "content": "noon"}
    # Its client would write the tools' schemas in an order of its own.
    body = {"model": "tiny:latest", "messages": messages, "tools": TOOLS, "options": own, "stream": False}
    message = ollama.ChatResponse(**server.ask("/api/chat", body).json).message
    assert [(one.function.name, one.function.arguments) for one in message.tool_calls] == calls
    assert (message.thinking, message.content) == (expected.reasoning, expected.content or "")

    assert [seq.tokens for seq in finished] == [finished[0].tokens] * 4
    assert finished[0].stats.accepted > 10


def test_a_response_streams_in_the_events_that_its_client_knows(server):
    asked = {"model": "tiny", "input": "hello", "tools": FOR_RESPONSES, "max_output_tokens": 300, "extra_body": CALLING}
    whole = server.responses.create(**asked)
    with server.responses.stream(**asked) as stream:
        events = list(stream)
    final, without_ids = stream.get_final_response(), {"id", "parsed_arguments", "content"}
    assert {one.type for one in whole.output} == {"reasoning", "message", "function_call"}
    assert [one.model_dump(exclude=without_ids) for one in final.output] == [
        one.model_dump(exclude=without_ids) for one in whole.output
    ]
    assert [one.sequence_number for one in events] == list(range(len(events)))
    for index, item in enumerate(whole.output):
        text = "".join(one.delta for one in events if one.type.endswith(".delta") and one.output_index == index)
        assert text == (item.arguments if item.type == "function_call" else item.content[0].text)
    assert whole.usage.output_tokens_details.reasoning_tokens >= 10

    body = asked | CALLING | {"stream": True, "top_logprobs": 1}
    for block in server.ask(RESPONSES, body).text.split("\n\n")[:-1]:
        name, data = block.split("\n")
        assert (
            name
            == f"event: {pydantic.TypeAdapter(ResponseStreamEvent).validate_json(data.removeprefix('data: ')).type}"
        )
    Response.model_validate(server.ask(RESPONSES, body | {"stream": False}).json)


def test_a_response_goes_on_from_a_stored_one(server, finished):
    asked = {"model": "tiny", "tools": FOR_RESPONSES, "max_output_tokens": 300, "extra_body": CALLING}
    first = server.responses.create(**asked, input="hello", instructions="Only for the first.")
    calls = (one for one in first.output if one.type == "function_call")
    results = [{"type": "function_call_output", "call_id": one.call_id, "output": "fine"} for one in calls]
    server.responses.create(**asked, input=results, previous_response_id=first.id)
    server.responses.create(**asked, input=[*HELLO, *first.output, *results])
    server.responses.create(**asked, input=[*HELLO, *({"id": one.id} for one in first.output), *results])
    assert finished[1].tokens == finished[2].tokens == finished[3].tokens
    assert server.responses.retrieve(first.id) == first
    server.responses.delete(first.id)
    for gone in (first, server.responses.create(**asked, input="hello", store=False)):
        with pytest.raises(openai.BadRequestError, match="send the whole conversation") as caught:
            server.responses.create(model="tiny", input="a", previous_response_id=gone.id)
        assert caught.value.code == "previous_response_not_found"


def test_the_store_is_bounded(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_BYTES", 7000)
    ids = [server.responses.create(model="tiny", input="a" * 500, max_output_tokens=1).id for _ in range(8)]
    statuses = [server.ask(f"{RESPONSES}/{one}").status for one in ids]
    assert statuses == sorted(statuses, reverse=True)
    assert 2 <= statuses.count(200) <= 5


def test_custom_tools_and_namespaces(server):
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "os", "description": "", "tools": FOR_RESPONSES},
    ]
    asked = {"model": "tiny", "input": "hello", "tools": tools, "reasoning": {"effort": "none"}}
    closing = {"logit_bias": {str(tiny.tokenizer().encode('"')[0]): 3}, "seed": 1, "temperature": 1}
    [patch] = server.responses.create(
        **asked, tool_choice={"type": "custom", "name": "patch"}, extra_body=closing
    ).output
    assert (patch.type, patch.name, bool(patch.input)) == ("custom_tool_call", "patch", True)
    clock = {"type": "function", "name": "clock", "namespace": "os"}
    [call] = server.responses.create(**asked, tool_choice=clock).output
    assert (call.namespace, call.name, list(json.loads(call.arguments))) == ("os", "clock", ["utc"])


def test_a_message_streams_as_it_is_sent_whole(server):
    asked = {"model": "tiny", "messages": HELLO, "tools": FOR_MESSAGES, "max_tokens": 300, "extra_body": CALLING}
    asked["thinking"] = {"type": "adaptive"}
    whole = server.anthropic.messages.create(**asked)
    with server.anthropic.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    assert {one.type for one in whole.content} == {"thinking", "text", "tool_use"}
    assert [one.model_dump(exclude_none=True) for one in streamed.content] == [
        one.model_dump(exclude_none=True) for one in whole.content
    ]
    assert (streamed.stop_reason, streamed.usage.output_tokens) == ("tool_use", whole.usage.output_tokens)


def test_a_message_has_no_thought_unless_asked_and_says_why_it_ended(server, finished):
    def create(messages=HELLO, **options):
        return server.anthropic.messages.create(model="tiny", messages=messages, max_tokens=40, **options)

    whole = create()
    [text] = [one.text for one in whole.content]
    stop = next(character for character in text[5:] if character.isascii())
    stopped = create(stop_sequences=["never", stop])
    assert (whole.stop_reason, stopped.stop_reason, stopped.stop_sequence) == ("max_tokens", "stop_sequence", stop)
    assert stopped.content[0].text == text[: text.index(stop)]
    create([*HELLO, {"role": "assistant", "content": "It is"}])
    assert tiny.tokenizer().decode(finished[-1].tokens[: finished[-1].prompt_length]).endswith("assistant\nIt is")
    [call] = create(tools=FOR_MESSAGES, tool_choice={"type": "tool", "name": "clock"}).content
    assert (call.name, call.input) == ("clock", {})  # it was cut off


def test_each_protocol_fits_a_schema(server):
    assert isinstance(
        server.responses.parse(model="tiny", input="a", text_format=Flag, extra_body=CALLING).output_parsed, Flag
    )
    parsed = server.anthropic.messages.parse(model="tiny", messages=HELLO, max_tokens=99, output_format=Flag)
    assert isinstance(parsed.parsed_output, Flag)
    schema = Flag.model_json_schema() | {"additionalProperties": False}
    Flag.model_validate_json(server.ollama.chat("tiny", HELLO, format=schema, options=CALLING).message.content)
    Flag.model_validate_json(server.ollama.generate("tiny", "a", format=schema, raw=True).response)


def test_ollamas_stream_has_the_whole_reply(server):
    asked = {
        "model": "tiny",
        "messages": HELLO,
        "tools": TOOLS,
        "options": CALLING | {"num_predict": 300, "num_ctx": 9, "seed": 6},
    }
    whole, lines = (
        server.ollama.chat(**asked, logprobs=True),
        list(server.ollama.chat(**asked, logprobs=True, stream=True)),
    )
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    assert "".join(line.message.thinking or "" for line in lines) == whole.message.thinking != ""
    assert "".join(line.message.content for line in lines) == whole.message.content
    assert [call for line in lines for call in line.message.tool_calls or ()] == whole.message.tool_calls != []
    assert [one for line in lines for one in line.logprobs or ()] == whole.logprobs
    assert (lines[-1].done_reason, lines[-1].eval_count) == ("stop", len(whole.logprobs))


def test_ollama_generates_and_describes_its_model(server):
    short = {"num_predict": 12}
    first = server.ollama.generate("tiny", "hello", system="Be.", think=False, options=short)
    said = server.chat([{"role": "system", "content": "Be."}, *HELLO], max_tokens=12, reasoning_effort="none")
    assert (first.response, first.thinking, first.done_reason) == (said.choices[0].message.content, None, "length")
    later = server.ollama.generate("tiny", "more", context=first.context, options=short)
    assert later.context[: len(first.context)] == first.context
    assert (
        server.ollama.generate("tiny", "abc", raw=True, options=short).response
        == server.complete("abc", max_tokens=12).choices[0].text
    )
    assert server.ollama.generate("tiny").done_reason == server.ollama.chat("tiny").done_reason == "load"
    assert (
        [one.model for one in server.ollama.list().models]
        == [one.model for one in server.ollama.ps().models]
        == ["tiny"]
    )
    shown = server.ollama.show("tiny")
    assert (shown.capabilities, shown.modelinfo["llama.context_length"]) == (["completion", "tools", "thinking"], 2048)
    assert list(server.ask("/api/version").json) == ["version"]
    assert [one.id for one in server.anthropic.models.list()] == ["tiny"]


def test_curls_default_type_is_taken_only_from_outside_a_browser(server):
    body, form = {"prompt": "a", "options": {"num_predict": 1}}, {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.ask("/api/generate", body, form).status == 200
    for origin in ("http://a.test", "null"):
        refused = server.ask("/api/generate", body, form | {"Origin": origin})
        assert (refused.status, refused.getheader("Access-Control-Allow-Origin")) == (400, None)
    assert server.ask("/api/chat", headers={"Origin": "http://a.test"}, method="OPTIONS").status == 405


IMAGE = {"type": "image", "source": {}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}
REFUSED = [
    (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "reads only text"),
    (RESPONSES, {"input": "a", "tools": [{"type": "web_search"}]}, "'web_search'; turn it off"),
    (RESPONSES, {"input": "a", "background": True}, "background"),
    (RESPONSES, {"input": "a", "response_format": {"type": "json_object"}}, "response_format"),
    (RESPONSES, {"input": "a", "tools": [{"type": "custom", "name": "f", "format": {"x": float("inf")}}]}, "format.x"),
    (RESPONSES, {"input": "a", "n": 2}, "n: "),
    (RESPONSES, {"input": [{"type": "computer_call"}]}, "computer_call"),
    (RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "a"}]}, "start a new one"),
    (MESSAGES, {"messages": [{"role": "user", "content": [PDF]}]}, "no sound, video or other file"),
    (RESPONSES, {}, "one or more messages"),
    (MESSAGES, {"messages": [{"role": "user", "content": [IMAGE]}]}, "Could not process image"),
    (MESSAGES, {"messages": HELLO, "tools": [{"type": "bash_20250124", "name": "bash"}]}, "built-in tools"),
    (MESSAGES, {"messages": HELLO, "tool_choice": {"type": "any"}}, "no tools"),
    (MESSAGES, {"messages": [{"role": "user", "content": "a" * 3000}]}, "prompt is too long"),
    ("/api/chat", {"messages": [{"role": "user", "content": "a", "images": ["AA=="]}]}, "reads only text"),
    ("/api/chat", {"messages": HELLO, "options": {"mirostat": 2}}, "options.mirostat"),
    ("/api/generate", {"prompt": "a", "suffix": "b"}, "suffix"),
    ("/api/generate", {"prompt": "a", "context": [999]}, "token id 999"),
    ("/tokenize", {}, "either prompt or messages"),
    ("/detokenize", {"tokens": [-1]}, "token id -1"),
]


@pytest.mark.parametrize(("path", "body", "cause"), REFUSED, ids=[cause for *_, cause in REFUSED])
def test_a_refusal_names_its_cause(server, path, body, cause):
    response = server.ask(path, body)
    error = response.json["error"]
    assert response.status == 400
    assert cause in (error if path.startswith("/api/") else error["message"])


def test_errors_have_each_protocols_shape(server):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        server.anthropic.with_options(api_key="other").messages.create(model="tiny", messages=HELLO, max_tokens=1)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        server.anthropic.messages.create(model="other", messages=HELLO, max_tokens=1)
    with pytest.raises(ollama.ResponseError, match=r"^this server has the model tiny.*404"):
        server.ollama.chat("other", HELLO)
    assert "/api/chat" in server.ask("/api/nothing", {}).json["error"]
    assert "/v1/responses" in server.ask("/v1/nothing", {}).json["error"]["message"]


def test_a_stream_that_breaks_ends_with_its_protocols_error(server):
    nothing = {
        "logit_bias": {"1": float("-inf")},
        "choice": ['"'],
        "stream": True,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    nothing["logit_bias"] |= {str(THINK): float("-inf")}
    last = [
        server.ask(path, body | nothing).text.strip().rpartition("\n")[2].removeprefix("data: ")
        for path, body in ((RESPONSES, {"input": "a"}), (MESSAGES, {"messages": HELLO}))
    ]
    last.append(server.ask("/api/chat", {"messages": HELLO, "think": False, "options": nothing}).text)
    assert [json.loads(one).get("type") for one in last] == ["response.failed", "error", None]
    assert all("no token to choose" in one for one in last)


def test_text_becomes_tokens_and_back(server, finished):
    tokens = server.ask("/tokenize", {"prompt": "aé<think>"}).json
    assert (tokens["count"], tokens["tokens"][-1]) == (4, THINK)
    assert server.ask("/tokenize", {"content": "aé<think>"}).json == tokens
    assert server.ask("/detokenize", {"tokens": tokens["tokens"]}).json["prompt"] == "aé<think>"
    server.ask(CHAT, {"messages": HELLO, "tools": TOOLS, "max_tokens": 1})
    assert server.ask("/tokenize", {"messages": HELLO, "tools": TOOLS}).json["tokens"] == finished[0].tokens[:-1]


def test_ollamas_own_description_of_a_function_is_taken(server):
    def pick(number: int | str) -> None:
        """Picks."""

    empty = {"function": {"name": "f", "parameters": {"type": "object", "required": None, "properties": None}}}
    assert server.ask("/api/chat", {"messages": HELLO, "tools": [empty], "options": {"num_predict": 1}}).status == 200
    assert server.ollama.chat("tiny", HELLO, tools=[pick], options={"num_predict": 1}).done


@pytest.mark.parametrize("effort", [None, "low", "high"])
def test_a_thought_leaves_room_for_a_required_call(server, effort):
    endless = {str(END_THINK): -100}
    reply = server.chat(
        tools=TOOLS[1:],
        tool_choice="required",
        parallel_tool_calls=False,
        max_tokens=200,
        logit_bias=endless,
        reasoning_effort=effort,
    )
    assert reply.choices[0].finish_reason == "tool_calls"
    assert 100 < reply.usage.completion_tokens_details.reasoning_tokens < 110
