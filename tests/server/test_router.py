"""`forerun serve` with no model: real processes, on the models of a private store."""

import itertools
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import anthropic
import ollama
import openai
import psutil
import pytest

from forerun import LLM, SamplingParams, system

from support import gguf_files, hub, tiny
from support.servers import CHAT, HELLO, alone, in_process, wait_until
from support.stores import OLD, add, manifest
from support.systems import interrupt

pytestmark = pytest.mark.slow
LETTERS = dict.fromkeys(map(str, range(64, 90)), 100)
ENDLESS = {"messages": HELLO, "ignore_eos": True, "logit_bias": LETTERS, "max_tokens": 30_000, "speculate": False}
CONFIG = """
[defaults]
max_tokens = 12
[models.a]
model = "a"
aliases = ["gpt-4o"]
drafter = "suffix+model:{folder}/a"
tree = "rows:5"
system = "Be brief."
[models.b]
model = "b"
[models.c]
model = "c"
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("abc"):
        tiny.save(folder / name, seed=seed, max_position_embeddings=32_768)
    gguf_files.save(folder / "a.gguf", folder / "a")
    (folder / "config.toml").write_text(CONFIG.format(folder=folder))
    return folder


@contextmanager
def routed(models, tmp_path, *flags, **environment):
    flags = ("--config", models / "config.toml", *flags)
    with in_process(None, *flags, environment=alone(tmp_path) | environment) as server:
        server.ollama = ollama.Client(server.url, trust_env=False)
        server.loaded = lambda: sorted(one.model for one in server.ollama.ps().models)
        server.workers = lambda: psutil.Process(server.process.pid).children()
        yield server
        assert "Traceback" not in server.log()


@contextmanager
def answering(server, model, path=CHAT, body=ENDLESS):
    """Yields a reply that has begun, and that goes on for far longer than a test."""
    with closing(server.send(path, body | {"model": model, "stream": True})) as connection:
        response = connection.getresponse()
        assert (response.status, bool(response.readline())) == (200, True)
        yield response


def test_each_model_is_loaded_when_it_is_named_and_gives_its_own_text(models, tmp_path):
    store = tmp_path / "ollama"
    add(store, f"{OLD}/mario/latest", manifest(store, models / "a.gguf", system=b"Be Mario.", params={"seed": 3}))
    add(store, f"{OLD}/broken/latest", manifest(store, models / "config.toml"))
    with routed(models, tmp_path, "--full-stats") as server:
        names = ["a", "gpt-4o", "b", "c", "mario:latest"]
        assert (
            [one.id for one in server.client.models.list()]
            == [one.model for one in server.ollama.list().models]
            == names
        )
        shown = server.ask("/api/show", {"name": "mario"}).json
        assert (shown["system"], shown["capabilities"]) == ("Be Mario.", ["completion"])
        assert shown["model_info"]["general.parameter_count"] == LLM(models / "a.gguf").session.target.spec.parameters
        assert {"temperature 0.8", "seed 3", "num_predict 12"} <= set(shown["parameters"].splitlines())
        assert (server.loaded(), server.workers()) == ([], [])

        params, brief = SamplingParams(max_tokens=12), [{"role": "system", "content": "Be brief."}]
        answer = server.chat(model="GPT-4o")
        assert answer.choices[0].message.content == LLM(models / "a", "none").chat(brief + HELLO, params)[0].text
        assert answer.model == "gpt-4o"
        assert answer.stats[0]["accepted"] > 3
        assert server.ollama.chat("b", HELLO).message.content == LLM(models / "b").chat(HELLO, params)[0].text
        assert server.ollama.chat("ollama:Mario", HELLO).eval_count > 0
        assert server.loaded() == ["a", "b", "mario:latest"]
        assert server.metric("forerun_replies_total", model="a") == server.metric("forerun_loaded_models") / 3 == 1

        for name, cause in [
            ("mraio", "did you mean mario"),
            ("broken", "cannot run broken"),
            (str(models / "a"), "not found"),
        ]:
            with pytest.raises(openai.NotFoundError, match=cause):
                server.chat(model=name)
        assert "names no model" in server.ask(CHAT, {"messages": HELLO}).text

        add(store, f"{OLD}/mario/latest", manifest(store, models / "a.gguf", system=b"Be Luigi, at length."))
        longer = server.ollama.chat("mario", HELLO).prompt_eval_count
        assert longer == len("system: Be Luigi, at length.user: helloassistant: ") + 2
        wait_until(lambda: len(server.workers()) <= 3)
        lines = [line for line in server.log().splitlines() if f"POST {CHAT}" in line]
        assert [line.split()[5].rstrip(",") for line in lines] == ["200", "404", "404", "404", "400"]
        assert ("12 out" in lines[0], "hello" in server.log(), "mraio" in server.log()) == (True, False, False)


def test_keep_alive_ps_and_stop(models, tmp_path):
    def seconds_left():
        [one] = server.ollama.ps().models
        return (one.expires_at - datetime.now(UTC)).total_seconds()

    with routed(models, tmp_path) as server:
        assert server.ollama.generate("b", keep_alive=0).done_reason == "unload"
        assert server.workers() == []
        assert server.ollama.generate("b").done_reason == "load"
        assert 0 < seconds_left() <= 300
        server.ollama.chat("b", HELLO, keep_alive="2h30m")
        server.chat(model="b")  # which leaves the time as it is
        assert 8000 < seconds_left() <= 9000
        server.ollama.chat("b", HELLO, keep_alive=-1)
        assert seconds_left() > 1e9
        assert "keep_alive must be" in server.ask("/api/chat", {"model": "b", "keep_alive": "soon"}).text
        assert server.ollama.chat("b", keep_alive=0).done_reason == "unload"
        assert (server.loaded(), server.workers()) == ([], [])

        with answering(server, "b") as reply:
            server.ollama.generate("b", keep_alive=0)
            assert server.loaded() == ["b"]
            assert all(reply.readline() for _ in range(200))
        wait_until(lambda: not server.workers())
        assert server.ollama.chat("b", HELLO, keep_alive="200ms").eval_count == 12
        wait_until(lambda: not server.workers())


def test_a_model_whose_files_have_gone_or_whose_load_hangs_can_be_stopped(models, tmp_path):
    file = add(store := tmp_path / "ollama", f"{OLD}/mario/latest", manifest(store, models / "a.gguf"))
    with routed(models, tmp_path, "--default-model", "b") as server:
        answer = server.ollama.chat("mario", HELLO, keep_alive=-1)
        assert answer.total_duration > answer.load_duration > answer.eval_duration
        file.unlink()
        assert server.ollama.generate("mario", keep_alive=0).done_reason == "unload"
        assert server.ollama.chat("other", HELLO).model == "b"
        assert server.ask("/api/generate", {"model": "other", "keep_alive": 0}).status == 404
        [first] = server.workers()
        with closing(server.send(CHAT, {"model": "c", "messages": HELLO})):
            [stuck] = wait_until(
                lambda: [one for one in server.workers() if one != first and "worker" in one.cmdline()[-1]]
            )
            stuck.suspend()
        assert (server.chat(model="a").model, server.loaded(), stuck.is_running()) == ("a", ["a", "b"], False)


def test_room_is_made_by_the_idlest_and_never_by_one_that_answers(models, tmp_path):
    with routed(models, tmp_path, "--max-models", 2) as server, ThreadPoolExecutor() as pool:
        for name in "bab":
            server.chat(model=name)
        server.chat(model="c")
        assert server.loaded() == ["b", "c"]
        with answering(server, "b") as first:
            server.chat(model="c")
            server.chat(model="a")
            assert server.loaded() == ["a", "b"]
            with answering(server, "a") as second:
                waiting = pool.submit(server.chat, model="c")
                assert all(reply.readline() for _ in range(2000) for reply in (first, second))
                assert (server.loaded(), waiting.done()) == (["a", "b"], False)
            assert waiting.result().model == "c"
            assert server.loaded() == ["b", "c"]
            assert first.readline()


def test_a_crash_fails_only_that_models_replies_and_each_client_hears_of_it(models, tmp_path):
    options = {name: ENDLESS[name] for name in ("ignore_eos", "logit_bias", "max_tokens", "speculate")}
    with routed(models, tmp_path) as server:
        stored = server.client.responses.create(model="b", input="hello")
        [victim] = server.workers()
        client = anthropic.Anthropic(
            base_url=server.url, api_key="-", http_client=anthropic.DefaultHttpxClient(trust_env=False)
        )
        streams = {
            openai.APIError: server.chat(model="b", stream=True, extra_body=options),
            ollama.ResponseError: server.ollama.chat("b", HELLO, stream=True, options=options),
            anthropic.APIError: client.messages.create(
                model="b", messages=HELLO, max_tokens=9, stream=True, extra_body=options
            ),
        }
        streams = {error: iter(stream) for error, stream in streams.items()}
        assert all(map(next, streams.values()))
        with answering(server, "c") as other:
            victim.kill()
            for error, stream in streams.items():
                with pytest.raises(error, match="process of b ended during the reply"):
                    list(stream)
            assert all(other.readline() for _ in range(200))
        assert server.client.responses.retrieve(stored.id).output_text == stored.output_text
        later = server.client.responses.create(model="b", input="more", previous_response_id=stored.id)
        assert later.usage.input_tokens > stored.usage.input_tokens + 12
        assert "the process of b was killed" in server.log()


def test_a_default_answers_to_any_name_and_nothing_is_downloaded(models, tmp_path):
    with hub.running(tmp_path / "hub") as online:
        online.publish("someone/tiny", models / "c")
        LLM(online.publish("someone/here", models / "c"), "none")
        (folder := tmp_path / "files").mkdir()
        gguf_files.save(folder / "tiny-F32.gguf", models / "c")
        LLM(online.publish("someone/file", folder), "none")
        LLM(online.publish("someone/branch", models / "c", "v1"), "none", revision="v1")
        online.requests.clear()
        endpoint = f"http://127.0.0.1:{online.server_port}"
        with routed(models, tmp_path, "--default-model", "b", HF_ENDPOINT=endpoint, HF_HUB_OFFLINE="0") as server:
            assert server.client.models.list().data[0].id == "b"
            assert {server.chat(model=name).model for name in ("claude-opus", "someone/tiny", "../a")} == {"b"}
            assert server.ask(CHAT, {"messages": HELLO}).json["model"] == "b"
            for name in ("someone/here", "someone/branch", "someone/file"):
                assert server.chat(model=name).model.startswith(name)
        assert online.requests == []


def test_a_model_that_cannot_load_says_why_and_the_others_go_on(models, tmp_path):
    shutil.copytree(models / "b", tmp_path / "b")
    (tmp_path / "config.toml").write_text(
        '[models.b]\nmodel = "b"\n[models.bad]\nmodel = "b"\ndrafter = "model:none/such"'
    )
    with routed(tmp_path, tmp_path, "--max-tokens", 3, "--max-model-len", 10**6, "--kv-cache-gb", 1) as server:
        with pytest.raises(openai.InternalServerError, match=r"bad could not be loaded.*none/such"):
            server.chat(model="bad")
        assert server.chat(model="b").usage.completion_tokens == 3
        assert server.loaded() == ["b"]


@pytest.mark.parametrize(
    "signals", [["kill"], *([one] for one in system.stop_signals()), [signal.SIGINT, signal.SIGTERM]]
)
def test_no_process_outlives_the_router(models, tmp_path, signals):
    with routed(models, tmp_path) as server:
        server.chat(model="b")
        with answering(server, "c") as reply:
            workers = server.workers()
            server.process.kill() if signals == ["kill"] else interrupt(server.process, signals[0])
            for number in signals[1:]:
                wait_until(lambda: "a second signal" in server.log())
                assert all(reply.readline() for _ in range(200))
                interrupt(server.process, number)
                server.process.wait(60)
        assert bool(server.process.wait(60)) == (signals == ["kill"])
        wait_until(lambda: all(not one.is_running() or one.status() == "zombie" for one in workers))


TAKER = """
import os, pathlib, sys, time
from forerun.utils.core_lock import CoreLock, share_cores

share_cores(folder := pathlib.Path(sys.argv[1]))
lock = CoreLock()
with (folder / "log").open("a", buffering=1) as log:
    while True:
        lock.take()
        print(os.getpid(), file=log)
        time.sleep(0.01)
        print(os.getpid(), file=log)
"""


def test_busy_processes_take_turns_on_the_cores_and_a_dead_one_holds_nothing(tmp_path):
    def passes():
        return (tmp_path / "log").read_text().split() if (tmp_path / "log").exists() else []

    def turns(pid):
        return sum(a != b == str(pid) for a, b in itertools.pairwise(passes()))

    takers = [subprocess.Popen([sys.executable, "-c", TAKER, tmp_path]) for _ in range(3)]
    try:
        wait_until(lambda: all(turns(one.pid) >= 2 for one in takers))
        seen = passes()
        assert seen[0 : len(seen) - 1 : 2] == seen[1::2]
        for one in takers[:2]:
            one.kill()
            one.wait()
        before = len(passes())
        wait_until(lambda: len(passes()) > before + 4)
    finally:
        for one in takers:
            one.kill()
            one.wait()
