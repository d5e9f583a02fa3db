"""Bad requests, limits and the key."""

import functools

import openai
import pytest

from forerun import LLM
from forerun.server import limits

from support.servers import CHAT, COMPLETE, HELLO, TOOLS, in_thread, tool

DEEP = functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(70), {})


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value, "strict": True}}}


REFUSED = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "user"}]}, "message 1"),
    ({"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, "nicode"),
    (
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        "Could not process image: ",
    ),
    ({"temperature": -1}, "temperature"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": True}, "max_tokens"),
    ({"max_tokens": 3, "max_completion_tokens": 4}, "max_completion_tokens"),
    ({"n": limits.MAX_CHOICES + 1}, "n: "),
    ({"stop": ["a"] * (limits.MAX_STOPS + 1)}, "at most 64"),
    ({"stop": "a" * (limits.MAX_STOP_CHARACTERS + 1)}, "at most 1000"),
    ({"logit_bias": {"99999": 1}}, "logit_bias"),
    ({"logit_bias": {"9" * 5000: 1}}, "logit_bias"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"audio": {"voice": "alloy"}}, "audio"),
    ({"functions": [{"name": "f"}], "tools": TOOLS}, "functions"),
    ({"typical_p": 0.5}, "typical_p"),
    ({"structured_outputs": {"grammar": "a"}}, "grammar"),
    ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty: this differs"),
    ({"reasoning_effort": "great"}, "reasoning_effort"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set chat_template"),
    ({"tool_choice": "required"}, "no tools"),
    ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "other"),
    ({"tools": TOOLS * 2}, "two tools"),
    ({"tools": [tool("f", x=DEEP)]}, "nested more than 64"),
    ({"tools": TOOLS, "ignore_eos": True}, "ignore_eos"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"response_format": {"type": "json_object"}, "regex": "a"}, "only one"),
    (schema(DEEP), "nested more than 64"),
    (schema({"description": "a" * 300_000}), "limit is 256000"),
    (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
    (schema({"$ref": "#/missing"}), "cannot be enforced"),
    ({"regex": "(a"}, "cannot be enforced"),
    (schema({"enum": [2**53 + 1]}), "beyond 2**53"),
    ({"prediction": {"content": "a" * 3000}}, "the prediction has 3000 tokens"),
    ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
    ({"choice": []}, "choice"),
    ({"cache_salt": ""}, "cache_salt"),
]


@pytest.mark.parametrize(("fields", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_bad_request_is_told_why(server, fields, cause):
    response = server.ask(CHAT, {"messages": HELLO} | fields)
    error = response.json["error"]
    assert (response.status, list(error)) == (400, ["message", "type", "param", "code"])
    assert cause in error["message"]
    assert len(error["message"]) < 600


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": []},
        {"prompt": ""},
        {"prompt": [[]]},
        {"prompt": [999]},
        {"best_of": 2},
        {"suffix": "a"},
        {"max_tokens": 0},
    ],
)
def test_a_bad_completion_request(server, fields):
    response = server.ask(COMPLETE, {"prompt": "a"} | fields)
    assert response.status == 400
    assert next(iter(fields)) in response.json["error"]["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b"\xff\xfe{", b"[" * 100_000, b'{"seed": %s}' % (b"9" * 5000)], ids=range(7)
)
def test_a_body_that_is_no_request(server, body):
    response = server.ask(CHAT, body)
    assert response.status == 400
    assert "body" in response.json["error"]["message"]


def test_a_form_from_a_web_page_is_not_run(server):
    response = server.ask(CHAT, {"messages": HELLO}, {"Content-Type": "text/plain", "Origin": "http://a.test"})
    assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (400, None)


def test_a_body_over_the_limit(server):
    declared = server.ask(CHAT, b"", {"Content-Length": str(limits.MAX_BODY_BYTES + 1)})
    chunked = server.ask(CHAT, iter([b" " * limits.MAX_BODY_BYTES, b" "]))
    assert [(one.status, one.json["error"]["code"]) for one in (declared, chunked)] == [(413, "request_too_large")] * 2


def test_a_body_that_stalls(plain, monkeypatch):
    monkeypatch.setattr("forerun.server.guards.MAX_SILENT_SECONDS", 0.05)
    with in_thread(plain.with_drafter("none")) as server:
        assert server.ask(CHAT, b"{", {"Content-Length": "100"}).status == 408


def test_unknown_routes_answer_in_the_same_shape(server):
    assert [(one.status, "error" in one.json) for one in map(server.ask, ("/docs", CHAT))] == [(404, True), (405, True)]


def test_the_key_guards_all_but_health_and_the_page(target):
    with in_thread(LLM(target, "none"), key="secret", origins=["http://a.test"]) as server:
        for wrong in ("", "Bearer", "Bearer secre", "Basic secret", "Bearer sécret"):
            paths = ("/", "/health", "/metrics", "/v1/models", "/openapi.json", "/health/../metrics")
            statuses = [server.ask(path, headers={"Authorization": wrong}).status for path in paths]
            assert statuses == [200, 200, 401, 401, 401, 401]
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="other").completions.create(model="tiny", prompt="a")
        assert server.chat(max_tokens=1).choices
        assert server.metric("forerun_refused_requests_total", status="401") == 21
        for origin, status in (("http://a.test", 200), ("http://b.test", 400)):
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
            assert server.ask(CHAT, headers=headers, method="OPTIONS").status == status


def test_a_template_that_ignores_tools_names_the_remedy(target):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": "{}"}}]}
    with in_thread(LLM(target, "none")) as server:
        for options in ({"tools": TOOLS}, {"messages": [*HELLO, call, *HELLO]}):
            with pytest.raises(openai.BadRequestError, match=r"ignores tool.*--chat-template: chatml-tools"):
                server.chat(**options)
        usual, other = (
            server.chat(max_tokens=1, extra_body={"chat_template_kwargs": one}) for one in ({}, {"speaker": "a"})
        )
        assert usual.usage.prompt_tokens - other.usage.prompt_tokens == len("assistant") - 1
