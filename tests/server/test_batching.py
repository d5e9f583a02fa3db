"""Requests that share the engine: joining, leaving, failing and stopping."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from forerun import LLM
from forerun.server import limits
from forerun.suffix.corpus import Corpus

from support import tiny
from support.scripted import Scripted, assert_idle
from support.servers import CHAT, COMPLETE, HELLO, Gate, in_process, in_thread, wait_until
from support.systems import interrupt

ENDLESS = {"prompt": "hello", "ignore_eos": True}
KINDS = [{}, {"temperature": 1.2, "top_p": 0.9}, {"regex": "[a-f ]{70}"}, {"speculate": False}, {"echo": True}]
MIXED = [
    {"prompt": f"{number} " * (5 + 3 * number), "seed": number, "max_tokens": 90, "min_tokens": 60, "logprobs": 2}
    | KINDS[number % len(KINDS)]
    for number in range(16)
]


def choices(server, body):
    return json.dumps(server.ask(COMPLETE, body).json["choices"])


def test_the_same_bytes_alone_in_a_crowd_after_preemption_and_on_a_prefix_hit(target, sibling):
    with in_thread(LLM(target, "none")) as server:
        alone = [choices(server, body | {"cache_salt": str(number)}) for number, body in enumerate(MIXED)]
    for room in ({}, {"kv_cache_gb": 0.001, "max_model_len": 300}):
        llm = LLM(target, f"suffix+model:{sibling}", "rows:5", **room)
        gate = Gate(llm)
        with in_thread(llm, full_stats=True) as server, ThreadPoolExecutor(16) as pool:
            together = pool.map(lambda body: choices(server, body), MIXED)
            wait_until(lambda: server.runner._unfinished == 16)
            gate.open()
            assert list(together) == alone
            assert (server.metric("forerun_preemptions_total") > 0) == bool(room)
            assert server.metric("forerun_accepted_tokens_total") > 200
            for _ in range(2):
                again = server.ask(COMPLETE, MIXED[11]).json
            assert json.dumps(again["choices"]) == alone[11]
            assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == again["usage"]["prompt_tokens"] - 1
        assert_idle(llm)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("prompt", "steps"), [("a", 0), ("a" * 400, 1), ("a", 5)], ids=["queued", "prefill", "reply"])
def test_a_disconnect_frees_its_work_by_the_next_step(target, stream, prompt, steps):
    llm = LLM(target, drafter := Scripted(), "rows:4")
    gate = Gate(llm)
    with in_thread(llm) as server, ThreadPoolExecutor(1) as pool:
        jobs, submit = [], server.runner.submit
        server.runner.submit = lambda job: (submit(job), jobs.append(job))
        neighbour = pool.submit(choices, server, ENDLESS | {"max_tokens": 30})
        gate.allow(0)
        with closing(server.send(COMPLETE, ENDLESS | {"prompt": prompt, "stream": stream, "n": 2})):
            wait_until(lambda: len(jobs) == 2)
            gate.allow(1 + steps)
        wait_until(lambda: jobs[1].is_cancelled)
        gate.allow(1)
        scheduler = llm.session.engine.scheduler
        assert [*scheduler.running, *scheduler.waiting] == list(drafter.attached) == [jobs[0].choices[0].seq]
        gate.open()
        assert neighbour.result() == choices(server, ENDLESS | {"max_tokens": 30})
        assert server.metric("forerun_replies_total", reason="cancelled") == 2
    assert_idle(llm)


def test_a_full_queue_answers_429_and_recovers(target):
    llm = LLM(target, "none")
    gate = Gate(llm)
    with in_thread(llm, max_queue=3) as server, ThreadPoolExecutor(1) as pool:
        first = pool.submit(server.chat, n=3, max_tokens=2)
        gate.allow(0)
        with pytest.raises(openai.RateLimitError):
            server.chat(max_tokens=1)
        with pytest.raises(openai.BadRequestError, match="--max-queue is 3"):
            server.chat(n=4)
        gate.open()
        assert len(first.result().choices) == len(server.chat(n=3, max_tokens=1).choices) == 3


def test_one_request_with_many_prompts_keeps_no_other_waiting(target):
    llm = LLM(target)
    gate = Gate(llm)
    with in_thread(llm) as server, ThreadPoolExecutor(1) as pool:
        with closing(server.send(COMPLETE, ENDLESS | {"prompt": ["a"] * 256, "n": 4})):
            gate.allow(0)
            other = pool.submit(server.ask, COMPLETE, ENDLESS | {"max_tokens": 3})
            wait_until(lambda: server.runner._unfinished > limits.MAX_CHOICES or other.done())
            gate.allow(8)
            assert other.result(60).status == 200
        gate.open()
        server.wait_until_idle()
        wait_until(lambda: server.runner._unfinished == 0)


def test_a_late_failure_is_an_error_event_and_harms_no_neighbour(target, monkeypatch):
    from forerun.text import Detokenizer

    def push(self, token, real=Detokenizer.push):
        if self._stops and "fail" in self._stops._shown._stops and len(self.token_ends) == 5:
            raise RuntimeError("a secret")
        return real(self, token)

    monkeypatch.setattr(Detokenizer, "push", push)
    llm = LLM(target, "suffix", "rows:4")
    gate = Gate(llm)
    with in_thread(llm) as server, ThreadPoolExecutor(2) as pool:
        neighbour = pool.submit(choices, server, MIXED[1])
        failing = pool.submit(server.events, COMPLETE, ENDLESS | {"stop": "fail", "n": 2})
        wait_until(lambda: server.runner._unfinished == 3)
        gate.open()
        *chunks, last = failing.result()
        assert len(chunks) > 1
        assert last["error"]["type"] == "server_error"
        assert "secret" not in str(last)
        assert neighbour.result() == choices(server, MIXED[1])
        with pytest.raises(openai.APIError, match="the request failed"):
            list(server.chat(stop="fail", stream=True, extra_body={"ignore_eos": True}))
        assert server.ask(COMPLETE, ENDLESS | {"stop": "fail"}).status == 500
        impossible = server.ask(CHAT, {"messages": HELLO, "regex": "abc", "min_tokens": 9})
        assert impossible.status == 400
        assert "min_tokens" in impossible.text
    assert_idle(llm)


def test_a_broken_drafter_costs_only_speed(target, notices):
    class Broken(Scripted):
        def draft(self, seq, budget):
            raise RuntimeError("broken")

    with in_thread(LLM(target, Broken(), "rows:4")) as server:
        reply = server.chat(max_tokens=9)
        assert reply.choices == server.chat(max_tokens=9, extra_body={"speculate": False}).choices
        assert reply.stats[0]["drafter"] == "none"
        assert "go on without drafts" in notices[-1]


def test_a_broken_pass_fails_its_requests_and_not_the_server(target):
    llm = LLM(target, "none")
    with in_thread(llm) as server:
        expected = server.chat(max_tokens=9).choices
        llm.session.engine._forward.run = lambda spans: 1 / 0
        assert server.ask(CHAT, {"messages": HELLO}).status == 500
        del llm.session.engine._forward.run
        assert server.chat(max_tokens=9).choices == expected


@pytest.mark.slow
def test_sigterm_drains_and_saves_the_corpus(target, tmp_path):
    flags = ["--drafter", "suffix", "--corpus", tmp_path / "corpus", "--served-model-name", "other"]
    with in_process(target, *flags, key="secret", environment=os.environ | {"FORERUN_API_KEY": "secret"}) as server:
        assert server.ask("/metrics", headers={"Authorization": ""}).status == 401
        assert [model.id for model in server.client.models.list()] == ["tiny", "other"]
        server.chat(max_tokens=3, extra_body={"cache_salt": "not saved"})
        stream = server.complete("a", n=16, temperature=1, max_tokens=400, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        interrupt(server.process, signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in stream if chunk.choices[0].finish_reason] == ["length"] * 16
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()
    assert list(map(len, Corpus(tmp_path / "corpus", tiny.tokenizer().get_vocab()).read())) == [400] * 16


def test_a_second_signal_stops_it_at_once(tmp_path):
    folder = tiny.save(tmp_path, max_position_embeddings=100_000)
    with in_process(folder, "--drafter", "none") as server, closing(server.send(COMPLETE, ENDLESS)):
        wait_until(lambda: server.metric("forerun_running_replies"))
        interrupt(server.process, signal.SIGINT)
        interrupt(server.process, signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key", ""], "not empty"),
        (["--api-key", "good", "--api-key", " bad"], "no space"),
        (["--allow-origin", "localhost:3000"], "--allow-origin takes a scheme"),
        (["--allow-origin", "https://a.test/page"], "no path"),
        (["--allow-host", "http://a.test"], "--allow-host takes a host's name"),
        (["--tool-call-format", "xml"], "--tool-call-format"),
        (["--chat-template", "missing.jinja"], "chatml-tools"),
        (["--host", "0.0.0.0"], "there is no key"),  # it never listens, since the model is missing
    ],
)
def test_the_command_says_what_is_wrong(forerun, tmp_path, flags, cause):
    status, _, errors = forerun("serve", "--model", tmp_path, "--port", 0, *flags)
    assert status == 1
    assert cause in errors


def test_a_taken_port_is_found_before_the_model_loads(forerun, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = forerun("serve", "--model", tmp_path, "--port", taken.getsockname()[1])
    assert status == 1
    assert "cannot listen" in errors
