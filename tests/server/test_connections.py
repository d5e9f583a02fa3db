"""Clients that stall, answers that are slow to begin, and the end of the server."""

import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import anthropic
import ollama
import pytest

from forerun import LLM
from forerun.server import answer, limits

from support import tiny
from support.servers import CHAT, COMPLETE, HELLO, Gate, in_thread, wait_until

ENDLESS = {"prompt": "hello", "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return LLM(tiny.save(tmp_path_factory.mktemp("endless"), max_position_embeddings=100_000))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SILENT_SECONDS", 0.2)
    monkeypatch.setattr("forerun.server.guards.MAX_SILENT_SECONDS", 0.2)


HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
POST = (
    b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
)


@pytest.mark.parametrize(
    ("start", "drip"),
    [
        (b"", b""),
        (HEALTH, b""),
        (HEALTH + b"A: ", b"a"),
        (HEALTH + b"\r\nGET", b""),
        (POST % 10**6, b" "),
        (POST % 10**8, b" "),
    ],
    ids=["nothing", "half a header", "a slow header", "half a second request", "a slow body", "a refused body"],
)
def test_a_connection_that_never_finishes_a_request_is_closed(plain, impatient, start, drip):
    def is_closed():
        with suppress(BlockingIOError):
            try:
                client.sendall(drip)
                return client.recv(10_000) == b""
            except ConnectionError:
                return True

    with in_thread(plain.with_drafter("none")) as server, closing(socket.socket()) as client:
        client.connect(("127.0.0.1", server.port))
        client.sendall(start)
        client.setblocking(False)
        wait_until(is_closed, 20)


def test_a_slow_answer_is_no_silent_client(target, impatient):
    gate = Gate(llm := LLM(target))
    with in_thread(llm) as server, ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.chat, max_tokens=2)
        gate.allow(0)
        time.sleep(3 * limits.MAX_SILENT_SECONDS)
        gate.open()
        assert reply.result().usage.completion_tokens == 2


def test_a_client_that_stops_reading_is_dropped(endless, impatient, notices):
    with in_thread(endless) as server, closing(socket.socket()) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", server.port))
        [connection] = wait_until(lambda: list(server.web.server_state.connections))
        connection.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        body = json.dumps(ENDLESS).encode()
        client.sendall(POST % len(body) + body)
        wait_until(lambda: server.metric("forerun_replies_total", reason="cancelled"))
    assert any("took none of its answer" in line for line in notices)


def test_a_shutdown_says_what_it_waits_for_and_has_a_deadline(endless, monkeypatch, notices):
    assert limits.MAX_SHUTDOWN_SECONDS < 80
    monkeypatch.setattr(limits, "MAX_SHUTDOWN_SECONDS", 0.3)
    with in_thread(endless) as server, ThreadPoolExecutor(2) as pool:
        stream = pool.submit(server.events, COMPLETE, ENDLESS)
        whole = pool.submit(server.ask, COMPLETE, ENDLESS | {"stream": False})
        wait_until(lambda: server.metric("forerun_running_replies") == 2)
        server.web.should_exit = True
        assert "the server is stopping" in stream.result()[-1]["error"]["message"]
        assert whole.result().status == 503
        wait_until(lambda: not server.thread.is_alive())
    assert [line for line in notices if line.startswith("stopping")] == [
        "stopping: waiting up to 0.3 seconds for 2 requests; a second signal stops at once",
        "stopping: the time is up, so the unfinished requests (2) are ended",
    ]


@pytest.fixture
def slow(target, monkeypatch):
    """Each step waits for three more heartbeats."""
    monkeypatch.setattr(answer, "_HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(answer, "_BEATS_BEFORE_STATUS", 2)
    llm, sent, emit = LLM(target), [], answer.emit
    monkeypatch.setattr(answer, "emit", lambda send, data, more=True: sent.append(data) or emit(send, data, more))
    engine, step = llm.session.engine, llm.session.engine.step

    def slow_step():
        count = len(sent)
        wait_until(lambda: len(sent) > count + 3, 20)
        step()

    engine.step = slow_step
    with in_thread(llm) as server:
        server.engine, server.sent = engine, sent
        yield server


def test_each_client_reads_on_past_the_heartbeats_of_a_long_prefill(slow):
    short = {"max_tokens": 2, "logit_bias": {"64": 100}}
    assert "".join(one.choices[0].delta.content or "" for one in slow.chat(stream=True, **short)) == "aa"
    assert "".join(one.choices[0].text for one in slow.complete("b", stream=True, **short)) == "aa"
    assert b": keep-alive\n\n" in slow.sent
    client = ollama.Client(slow.url, trust_env=False)
    assert "".join(one.message.content for one in client.chat("tiny", HELLO, stream=True, options=short)) == "aa"
    assert "".join(one.response for one in client.generate("tiny", "b", stream=True, options=short)) == "aa"
    with slow.client.responses.stream(model="tiny", input="b", extra_body=short) as stream:
        assert list(stream)[-1].response.output_text == "aa"
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    messages = anthropic.Anthropic(base_url=slow.url, api_key="-", http_client=direct).messages
    with messages.stream(model="tiny", messages=HELLO, max_tokens=2, extra_body=short) as stream:
        assert stream.get_final_text() == "aa"
    assert slow.chat(**short).choices[0].message.content == client.chat("tiny", HELLO, options=short).message.content
    assert b" " in slow.sent


def test_a_whole_answer_that_fails_after_its_status_cannot_pass_for_a_success(slow):
    slow.engine._forward.run = lambda spans: 1 / 0
    with pytest.raises(http.client.IncompleteRead) as caught:
        slow.ask(CHAT, {"messages": HELLO})
    assert json.loads(caught.value.partial)["error"]["type"] == "server_error"
