"""Starts Forerun's server or a peer's, and times its replies to chats by the client's clock."""

import json
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

from contenders import LLAMA_CPP, LLAMA_CPP_BIN, label_of, server_command

from forerun.bench.runs import Messages

_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_WORDS = ("content", "reasoning_content", "tool_calls")
_SECONDS_TO_STOP = 60


class ServerError(Exception):
    pass


class Program(NamedTuple):
    label: str
    command: list[str]  # the program and its own flags; for Forerun, its Python and the flags of `serve`
    is_forerun: bool = False


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    first_seconds: float  # from sending the request to the first token
    later_seconds: float  # from there to the last


def program_of(name: str) -> Program:
    engine, _, setting = name.partition("/")
    if command := server_command(name):
        if command[0] == "forerun":
            return Program(label_of(name), [sys.executable, *command[1:]], is_forerun=True)
        if command[1:3] == ["-m", "forerun"]:
            return Program(label_of(name), [command[0], *command[3:]], is_forerun=True)
        return Program(label_of(name), command)
    if engine == "forerun":
        return Program(name, [sys.executable, "--drafter", setting or "auto"], is_forerun=True)
    if engine == "llama.cpp" and setting in LLAMA_CPP and not setting.endswith("-bf16"):
        return Program(name, [str(LLAMA_CPP_BIN / "llama-server"), *LLAMA_CPP[setting]])
    raise SystemExit(f"there is no contender {name}; see --help")


class Server:
    """A new process, so that nothing is cached and no drafter has seen any text."""

    def __init__(self, program: Program, model: str, context: int, threads: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as vacant:
            port = vacant.getsockname()[1]
        self.memory: dict[str, int] = {}  # of Forerun's, once it has stopped
        self._address, self._folder = f"http://127.0.0.1:{port}", tempfile.TemporaryDirectory()
        self._log, self._report = (Path(self._folder.name) / name for name in ("log", "memory.json"))
        (start, *own), flags = program.command, ["--model", model, "--threads", threads]
        flags += ["--host", "127.0.0.1", "--port", port]
        if program.is_forerun:
            watched = Path(__file__).with_name("watched_server.py")
            command = [start, watched, self._report, "serve", *flags, "--max-model-len", context, *own]
        else:
            command = [start, *flags, "--ctx-size", context, "--parallel", 1, "--cache-ram", 0, "--jinja", *own]
        self._command = list(map(str, command))

    def __enter__(self) -> "Server":
        with self._log.open("w") as log:
            try:
                self._process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            except OSError as error:
                raise self._error(f"did not start: {error}") from None
        try:
            self._wait_for_it()
            self.ask([{"role": "user", "content": "Say only the word hello."}], 8)  # to warm up
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        try:
            self._process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if self._report.exists():
            self.memory = json.loads(self._report.read_text())
        self._folder.cleanup()

    def ask(self, messages: Messages, max_tokens: int, tools: Any = None) -> Reply:
        """Greedily, with thinking off."""
        body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0} | ({"tools": tools} if tools else {})
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"chat_template_kwargs": {"enable_thinking": False}}
        request = urllib.request.Request(
            f"{self._address}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        began, times, text, usage = time.perf_counter(), [], "", None
        try:
            with _LOOPBACK.open(request) as response:
                for line in response:
                    if not line.startswith(b"data: {"):
                        continue
                    now, event = time.perf_counter(), json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise self._error(f"failed: {event['error']}")
                    usage = event.get("usage") or usage
                    for choice in event.get("choices") or ():
                        delta = choice.get("delta") or {}
                        text += delta.get("content") or ""
                        if choice.get("finish_reason") or any(map(delta.get, _WORDS)):
                            times.append(now)
        except urllib.error.HTTPError as error:
            raise self._error(f"refused a request: {error.read().decode(errors='replace')}") from None
        except OSError as error:
            raise self._error(f"broke off: {error}") from None
        if not (usage and times):
            raise self._error("ended a stream with no reply, or with no usage")
        return Reply(text, usage["prompt_tokens"], usage["completion_tokens"], times[0] - began, times[-1] - times[0])

    def _wait_for_it(self) -> None:
        while self._process.poll() is None:
            try:
                _LOOPBACK.open(f"{self._address}/health").close()
                return
            except OSError:
                time.sleep(0.2)
        raise self._error("did not start")

    def _error(self, what: str) -> ServerError:
        last = self._log.read_text(errors="replace").splitlines()[-5:]
        return ServerError("\n  ".join([f"{shlex.join(self._command)} {what}", *last]))
