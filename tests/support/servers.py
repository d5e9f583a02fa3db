"""Real servers on loopback: in a process of their own, or in a thread where a test can reach inside."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from forerun import system
from forerun.frontend.settings import ServerArgs
from forerun.server.launch import WebServer, take_address
from forerun.server.model_service import ModelService
from forerun.server.runner import Runner
from forerun.server.served_model import ServedModel

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hello"}]


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": f"Runs {name}.", "parameters": schema}}


TOOLS = [tool("weather", city={"enum": ["Paris", 'O"slo}']}), tool("clock", utc={"type": "boolean"})]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


class Server:
    def __init__(self, port, key=None):
        self.port, self.key, self.url = port, key, f"http://127.0.0.1:{port}"
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "-", max_retries=0, http_client=direct)

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(**{"model": "tiny", "messages": messages} | options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="tiny", prompt=prompt, **options)

    def send(self, path, body=None, headers=None, method=None):
        """Returns the connection, without waiting for the answer."""
        usual = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, usual | (headers or {}))
        return connection

    def ask(self, *request, **more):
        with closing(self.send(*request, **more)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        is_json = response.getheader("Content-Type") == "application/json"
        response.json = json.loads(response.text) if is_json else None
        return response

    def events(self, path, body):
        *events, done, rest = self.ask(path, body | {"stream": True}).text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def metric(self, name, **labels):
        samples = (
            one for family in text_string_to_metric_families(self.ask("/metrics").text) for one in family.samples
        )
        return sum(one.value for one in samples if one.name == name and labels.items() <= one.labels.items())

    def wait_until_idle(self):
        gauges = ("running_replies", "waiting_replies", "kv_pages_in_use")
        wait_until(lambda: not any(self.metric(f"forerun_{name}") for name in gauges))


@contextmanager
def in_process(model, *flags, key=None, environment=None, seconds=120):
    """With no model, it is the router."""
    command = [sys.executable, "-m", "forerun", "serve", "--port", 0]
    command += ["--model", model, "--served-model-name", "tiny"] if model else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, Path(folder, "log").open("wb") as log:
        process = subprocess.Popen(list(map(str, [*command, *flags])), stderr=log, env=environment, **system.DETACHED)
        read_log = Path(log.name).read_text
        try:
            wait_until(lambda: re.search(r"serving .*\n", read_log()) or process.poll() is not None, seconds)
            assert process.poll() is None, read_log()
            server = Server(int(re.search(r"serving .*:(\d+)", read_log())[1]), key)
            server.process, server.log = process, read_log
            yield server
        finally:
            process.kill() if model else process.terminate()  # the router has a folder to remove
            process.wait()


def alone(folder):
    """An environment in which the only models and defaults are those under the folder."""
    own = {
        "HOME": "home",
        "USERPROFILE": "home",
        "HF_HUB_CACHE": "hub",
        "OLLAMA_MODELS": "ollama",
        "XDG_CONFIG_HOME": "config",
    }
    return os.environ | {name: str(folder / place) for name, place in own.items()} | {"FORERUN_THREADS": "1"}


@contextmanager
def in_thread(llm, max_queue=1024, key=None, origins=(), hosts=(), full_stats=False, names="tiny", **more):
    runner = Runner(llm.session, max_queue, full_stats)
    args = ServerArgs(api_key=key, allow_origin=origins, allow_host=hosts, **more)
    web = WebServer(ModelService(ServedModel(llm.session, names), runner), args)
    with take_address("127.0.0.1", 0) as listener:
        listener.listen(128)
        thread = threading.Thread(target=web.run, args=([listener],), daemon=True)
        thread.start()
        server = Server(listener.getsockname()[1], key)
        server.runner, server.web, server.thread = runner, web, thread
        try:
            yield server
        finally:
            server.client.close()
            web.should_exit = web.force_exit = True
            thread.join()
            runner.stop()


class Gate:
    """Lets an engine take steps only when the test says so."""

    def __init__(self, llm):
        self._permits, self._step = threading.Semaphore(0), llm.session.engine.step
        self.arrivals = self._granted = 0
        llm.session.engine.step = self._gated_step

    def _gated_step(self):
        self.arrivals += 1
        assert self._permits.acquire(timeout=120)
        self._step()

    def allow(self, steps):
        """Returns when they are done, and the engine is back at the gate."""
        self._granted += steps
        if steps:
            self._permits.release(steps)
        wait_until(lambda: self.arrivals > self._granted)

    def open(self):
        self._permits.release(10**5)
