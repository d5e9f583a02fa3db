"""The work before a prefill is linear in the request, or the request is refused before it. Work is counted."""

import json
import threading
import time
from contextlib import closing

import pytest

from forerun import LLM
from forerun.server import limits, reading
from forerun.server.blobs import BlobCache
from forerun.server.errors import ApiError
from forerun.server.protocols import ROUTES
from forerun.server.protocols.openai.responses import _conversation
from forerun.server.protocols.openai.responses_items import messages_of
from forerun.server.protocols.openai.responses_request import ResponseRequest
from forerun.server.protocols.openai.store import ResponseStore
from forerun.server.served_model import ServedModel
from forerun.structured import sandbox
from forerun.text.templates import read_template

from support.servers import CHAT, COMPLETE, HELLO, in_thread, tool, wait_until
from support.work import lines_run

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"


@pytest.fixture(scope="module")
def llm(roomy):
    llm = LLM(roomy[0])
    llm.tokenizer.chat_template = read_template("chatml-tools")
    return llm


@pytest.fixture(scope="module")
def prepare(llm):
    served = ServedModel(llm.session, "tiny")
    routes = {route.path: route for route in ROUTES if route.body}
    return lambda path, body: routes[path].handle(
        served, reading.read_request(routes[path].body, json.dumps(body).encode())
    )


def work(prepare, path, body):
    def run():
        try:
            prepare(path, body)
        except ApiError as error:
            if error.code != "context_length_exceeded":
                raise

    run()  # to fill the caches
    return lines_run(run)


def calls(count):
    made = [{"id": "a", "function": {"name": f"f{at}", "arguments": {}}} for at in range(count)]
    results = [{"role": "tool", "tool_name": "other", "content": "a"}] * count
    return {"messages": [*HELLO, {"role": "assistant", "tool_calls": made}, *results]}


def searches(count):
    tools = [{"name": f"f{at}", "input_schema": {}, "defer_loading": at > 0} for at in range(count)]
    return {
        "messages": [{"role": "user", "content": [{"type": "tool_reference", "tool_name": "f1"}] * count}],
        "tools": tools,
    }


GROWING = {
    "calls": ("/api/chat", calls),
    "thoughts": ("/api/chat", lambda count: {"messages": [*HELLO, *[{"role": "thinking", "content": "a"}] * count]}),
    "parts": (CHAT, lambda count: {"messages": [{"role": "user", "content": [{"text": ""}] * count}]}),
    "items": (RESPONSES, lambda count: {"input": [*HELLO, *[{"role": "assistant", "content": "a"}] * count]}),
    "searches": (MESSAGES, searches),
    "unknown fields": (CHAT, lambda count: {"messages": HELLO} | {f"field_{at}": 1 for at in range(count)}),
}


@pytest.mark.parametrize("name", GROWING)
def test_work_is_linear_in_a_request(prepare, name):
    path, body = GROWING[name]
    assert work(prepare, path, body(400)) < 4.4 * work(prepare, path, body(100))


@pytest.mark.parametrize(
    "fields",
    [{"stop_token_ids": [*range(200)] * 500}, {"logit_bias": dict.fromkeys(range(250), 1)}, {"choice": ["a"] * 300}],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_costs_no_more_for_many_prompts_than_for_one(prepare, fields):
    one, many = ({"prompt": ["a"] * count} for count in (1, 32))
    extra = [work(prepare, COMPLETE, body | fields) - work(prepare, COMPLETE, body) for body in (one, many)]
    assert extra[1] < extra[0] + 32 * 30


def test_references_are_counted_before_they_are_expanded():
    store, item = (
        ResponseStore(BlobCache()),
        {"id": "msg_a_0", "type": "message", "role": "assistant", "content": "a" * 1000},
    )
    store.add([item], {"id": "resp_a", "output": [item]})

    def conversation(count, **fields):
        return _conversation(store, ResponseRequest.model_validate({"input": [{"id": "msg_a_0"}] * count} | fields))

    assert [one["content"] for one in messages_of(conversation(3), None)] == ["\n".join(["a" * 1000] * 3)]
    with pytest.raises(ApiError, match=r"refers to \d{8} stored bytes"):
        conversation(limits.MAX_MESSAGES)
    with pytest.raises(ApiError, match="has 10001 items"):
        conversation(0, input=HELLO * limits.MAX_MESSAGES, previous_response_id="resp_a")


def called(arguments):
    return {
        "messages": [*HELLO, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
    }


TOO_MANY = [
    (CHAT, lambda: {"messages": [{"role": "user", "content": [{"text": ""}] * 600_000}]}, "1200004 strings"),
    (CHAT, lambda: {"messages": HELLO, "a": [[]] * limits.MAX_CONTAINERS}, "objects and arrays"),
    (COMPLETE, lambda: {"prompt": [1] * (limits.MAX_VALUES + 1)}, "1000001 values"),
    (CHAT, lambda: called(json.dumps({"a": [0] * limits.MAX_TEMPLATE_VALUES})), "JSON values"),
    (CHAT, lambda: called({"a": [0] * limits.MAX_TEMPLATE_VALUES}), "JSON values"),
    (
        CHAT,
        lambda: {"messages": HELLO, "tools": [tool("f", a={"enum": [0] * limits.MAX_TOOL_VALUES})]},
        "the tools have",
    ),
    (COMPLETE, lambda: {"prompt": ["a" * 4000] * 256}, "bytes together"),
]


@pytest.mark.parametrize(("path", "body", "cause"), TOO_MANY, ids=range(len(TOO_MANY)))
def test_too_many_pieces_are_refused_with_no_work_for_each(prepare, path, body, cause):
    def refuse(body=body()):  # noqa: B008
        with pytest.raises(ApiError, match=cause):
            prepare(path, body)

    assert lines_run(refuse) < 5000


def test_punctuation_within_text_is_no_structure(prepare):
    code = '{["\\\\\\",' * 110_000
    with pytest.raises(ApiError, match="maximum context length"):
        prepare(CHAT, called(json.dumps({"code": code})))


@pytest.mark.parametrize("size", [500_000, 7_000_000])
def test_a_huge_prompt_is_refused_after_a_part_is_tokenized(llm, prepare, monkeypatch, size):
    read, encode = [], llm.tokenizer.encode
    monkeypatch.setattr(llm.tokenizer, "encode", lambda text, **more: read.append(len(text)) or encode(text, **more))
    with pytest.raises(ApiError, match=f"about {size} tokens"):
        prepare(COMPLETE, {"prompt": "a" * size})
    assert 0 < sum(read) < 100_000


@pytest.mark.parametrize(("slowness", "seconds"), [(1, 1.3), (4, 5.2)])
def test_all_of_a_requests_grammars_share_one_allowance_that_suits_the_machine(llm, monkeypatch, slowness, seconds):
    monkeypatch.setattr("forerun.server.model_service.slowness", lambda: slowness)
    monkeypatch.setattr(sandbox, "_trials", {})
    monkeypatch.setattr(sandbox, "_ask", lambda *_: ("", 0.17 * seconds))
    tools = [tool(f"f{at}", **{f"p{at}": {"const": at}}) for at in range(2)]
    with in_thread(llm) as server:
        body = {"messages": HELLO, "max_tokens": 1, "cache_salt": "this test's"}
        assert server.ask(CHAT, body | {"tools": tools[:1]}).status == 200
        refusal = server.ask(CHAT, body | {"tools": tools, "cache_salt": "another"})
        assert f"{seconds} seconds to compile" in refusal.text


def test_health_is_answered_while_a_body_is_read_and_work_stops_with_its_client(llm, monkeypatch):
    from forerun.server import model_service
    from forerun.structured.allowance import shared_allowance

    allowances, may_go_on, has_ended, trials = [], threading.Event(), threading.Event(), []

    def held(*arguments):
        allowances.append(shared_allowance())
        assert may_go_on.wait(60)
        try:
            return reading.read_request(*arguments)
        finally:
            has_ended.set()

    monkeypatch.setattr(model_service, "read_request", held)
    monkeypatch.setattr(sandbox, "_ask", lambda *arguments: trials.append(arguments) or ("", 0))
    with in_thread(llm) as server:
        with closing(server.send(CHAT, {"messages": HELLO, "regex": "never tried"})):
            wait_until(lambda: allowances)
            assert server.ask("/health").status == 200
        wait_until(lambda: allowances[0].is_cancelled)
        may_go_on.set()
        assert has_ended.wait(60)
    assert (trials, server.runner._unfinished) == ([], 0)


def test_the_first_request_with_tools_is_not_charged_for_the_models_vocabulary(roomy, monkeypatch):
    from forerun.frontend import defaults

    def slow(*arguments, build=defaults.Vocabulary):
        spent.append(100)
        return build(*arguments)

    spent = []
    monkeypatch.setattr(defaults, "Vocabulary", slow)
    monkeypatch.setattr("time.thread_time", lambda real=time.thread_time: real() + sum(spent))
    with in_thread(LLM(roomy[0], chat_template="chatml-tools")) as server:
        assert (
            server.chat(tools=[tool("f", a={"pattern": "^b+$"})], max_tokens=1).usage.completion_tokens
            == len(spent)
            == 1
        )
