"""The costliest requests that the server's limits allow, and some just beyond them: `server.py worst-requests`.

The server runs in a process of its own, and answers 202 where it would begin the prefill. So its processor time, with
that of the children that try grammars, is all preparation.
"""

import http.client
import itertools
import json
import multiprocessing
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection

import psutil

from forerun import LLM
from forerun.frontend.settings import ServerArgs
from forerun.server import limits
from forerun.server.errors import ApiError
from forerun.server.launch import run, take_address
from forerun.server.model_service import ModelService
from forerun.server.runner import Job, Runner
from forerun.server.served_model import ServedModel
from forerun.text.templates import read_template

CHAT, COMPLETE, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "hello"}]
RUNS = "runs"  # the salt of the one request that is answered
BYTES, CONTAINERS, STRINGS, VALUES = (
    limit - 2000 for limit in (limits.MAX_BODY_BYTES, limits.MAX_CONTAINERS, limits.MAX_STRINGS, limits.MAX_VALUES)
)
TEMPLATE_VALUES = limits.MAX_TEMPLATE_VALUES - 2000


class StoppingRunner(Runner):
    def submit(self, job: Job) -> None:
        if job.choices[0].seq.params.cache_salt != RUNS:
            raise ApiError("ready for its prefill", 202)
        super().submit(job)


def serve(model: str, template: str | None, pipe: Connection) -> None:
    llm = LLM(model, "suffix+recycle")
    if template:
        llm.tokenizer.chat_template = read_template(template)
    session = llm.session
    runner, listener = StoppingRunner(session, 1024), take_address("127.0.0.1", 0)
    listener.listen()
    pipe.send((listener.getsockname()[1], session.max_length, session.checkpoint.spec.vocabulary))
    run(ModelService(ServedModel(session, model), runner), ServerArgs(), listener, lambda: None)


def prose(size: int, start: int = 0) -> str:
    """With no word twice, so that no cache in the tokenizer helps."""
    words = (str(7919 * at).translate(str.maketrans("0123456789", "etaoinshrd")) for at in itertools.count(start))
    return " ".join(itertools.islice(words, size // 4 + 1))[:size]


def function(number: int, properties: int) -> dict:
    kinds = [{"type": "string"}, {"type": "integer", "minimum": number}, {"enum": ["a", f"b{number}"]}]
    schema = {"type": "object", "properties": {f"p{number}_{at}": kinds[at % 3] for at in range(properties)}}
    return {"name": f"f{number}", "parameters": schema}


def tools(count: int, properties: int, start: int) -> dict:
    return {"messages": HELLO, "tools": [{"function": function(start + at, properties)} for at in range(count)]}


def nested(depth: int) -> object:
    return json.loads("[" * depth + "]" * depth)


def said(content: object, role: str = "user") -> dict:
    return {"messages": [{"role": role, "content": content}]}


def turns(count: int, size: int) -> list[dict]:
    return [{"role": ("user", "assistant")[at % 2], "content": prose(size, at)} for at in range(count - 1)]


def texts(context: int) -> Iterator[tuple[str, str, dict]]:
    yield "the largest message", CHAT, said(prose(BYTES))
    yield "the largest message, of emoji", CHAT, said("\U0001f600" * (BYTES // 12))
    yield "a system prompt of spaces", MESSAGES, said("a") | {"system": " " * (max(10**6, 8 * context) - 1000)}
    yield "a message that fills the context", CHAT, said(" the" * (context - 200))
    yield "the largest message, of special tokens", CHAT, said("<|im_end|>" * (BYTES // 10))
    yield "a context of special tokens", CHAT, said("<|im_end|>" * (context // 8))
    yield "the largest system prompt", MESSAGES, said("a") | {"system": prose(BYTES)}
    yield "the largest raw prompt", "/api/generate", {"prompt": prose(BYTES), "raw": True}
    yield "the largest prediction", CHAT, said("a") | {"prediction": {"content": prose(BYTES)}}
    yield "the largest text to tokenize", "/tokenize", {"prompt": prose(BYTES)}
    yield (
        "text to tokenize, with pieces",
        "/tokenize",
        {"prompt": "\u00e9" * max(65_000, 4 * context), "with_pieces": True},
    )
    yield "the most tokens to detokenize", "/detokenize", {"tokens": [300] * VALUES}
    yield "the most tokens of context", "/api/generate", {"prompt": "a", "context": [300] * VALUES}


def conversations(reply: dict) -> Iterator[tuple[str, str, dict]]:
    most, part = limits.MAX_MESSAGES, {"type": "text", "text": ""}
    for path, name in ((CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input"), ("/api/chat", "messages")):
        yield "the most messages", path, {name: turns(most, 750)}
        if path != "/api/chat":
            yield "the most parts", path, {name: [{"role": "user", "content": [part] * CONTAINERS}]}
    yield "the most system messages", CHAT, {"messages": [*said("a", "system")["messages"], *HELLO] * (most // 2)}
    yield "600,000 parts", CHAT, said([{"text": ""}] * 600_000)
    calls = [{"id": "a", "function": {"name": f"f{at}", "arguments": "{}"}} for at in range(limits.MAX_CALLS)]
    results = [{"role": "tool", "tool_name": "other", "content": "a"}] * (most - 2)
    for path in (CHAT, "/api/chat"):
        yield "the most calls", path, {"messages": [*HELLO, {"role": "assistant", "tool_calls": calls}, *results]}
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * (BYTES // 4)})}}
    yield "the largest arguments, as text", CHAT, {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}]}
    call = {
        "type": "tool_use",
        "id": "a",
        "name": "f",
        "input": {"a": [[]] * (TEMPLATE_VALUES // 2), "b": [0] * (TEMPLATE_VALUES // 2)},
    }
    yield "the widest arguments", MESSAGES, {"messages": [*HELLO, {"role": "assistant", "content": [call]}, *HELLO]}
    yield "the most references", RESPONSES, {"input": [{"id": reply["output"][0]["id"]}] * (most - 1) + HELLO}
    yield (
        "the most items after a stored reply",
        RESPONSES,
        {"input": turns(most - 2, 1), "previous_response_id": reply["id"]},
    )


def shapes() -> Iterator[tuple[str, str, dict]]:
    keys = {f"field_{at}": 0 for at in range(STRINGS)}
    yield "the most unknown fields", CHAT, said("a") | keys
    keys = dict(itertools.islice(keys.items(), TEMPLATE_VALUES))
    yield "the most fields in a message", CHAT, {"messages": [HELLO[0] | keys]}
    yield "the most variables for the template", CHAT, said("a") | {"chat_template_kwargs": keys}
    yield "the widest variable", CHAT, said("a") | {"chat_template_kwargs": {"a": [0.5] * TEMPLATE_VALUES}}
    yield "deep variables", CHAT, said("a") | {"chat_template_kwargs": {"a": [nested(200)] * (CONTAINERS // 200)}}
    yield "the deepest field of a message", CHAT, {"messages": [HELLO[0] | {"a": nested(900)}]}
    yield "the longest numbers", CHAT, said("a") | {"a": [10**4000] * (BYTES // 4002)}
    yield "the most metadata", RESPONSES, {"input": "a", "metadata": dict.fromkeys(map(str, range(STRINGS // 2)), "")}


def batches(context: int, vocabulary: int) -> Iterator[tuple[str, str, dict]]:
    most, size = limits.MAX_PROMPTS, limits.MAX_PROMPTS_BYTES // limits.MAX_PROMPTS
    short, ids = {"prompt": ["a"] * most, "n": 4}, list(range(vocabulary))
    yield (
        "the most text in prompts",
        COMPLETE,
        {"prompt": [prose(size, at * size) for at in range(most)], "n": 4, "echo": True},
    )
    yield "the most tokens in prompts", COMPLETE, {"prompt": [ids[: min(VALUES // most, context - 1)]] * most, "n": 4}
    yield (
        "the most choices of a full context",
        COMPLETE,
        {"prompt": (ids * 30)[: context - 1], "n": 128, "repetition_penalty": 2},
    )
    yield "the most stop strings", COMPLETE, short | {"stop": [prose(1000, at) for at in range(limits.MAX_STOPS)]}
    yield "the most stop tokens", COMPLETE, short | {"stop_token_ids": (ids * 100)[:VALUES]}
    yield "a bias for every token", COMPLETE, short | {"logit_bias": dict.fromkeys(ids, 1)}
    yield "a long prediction", COMPLETE, short | {"prediction": {"content": " the" * min(context - 1, 16_000)}}
    yield "a schema for each prompt", COMPLETE, short | {"json_schema": function(0, 300)["parameters"]}


def grammars() -> Iterator[tuple[str, str, dict]]:
    yield "30 tools of 6 parameters", CHAT, tools(30, 6, 1000)
    yield "the most tools, of 6 parameters", CHAT, tools(limits.MAX_TOOLS, 6, 2000)
    yield "the most tools, of 25 parameters", CHAT, tools(limits.MAX_TOOLS, 25, 3000)
    patterns = tools(limits.MAX_TOOLS, 6, 5000)
    for number, tool in enumerate(patterns["tools"]):
        tool["function"]["parameters"]["properties"]["id"] = {"type": "string", "pattern": f"^[a-z]+{number}$"}
    yield "the most tools, each with a pattern", CHAT, patterns
    yield "the most tools, for Ollama", "/api/chat", tools(limits.MAX_TOOLS, 25, 4000)
    deferred = [
        {"name": f"f{at}", "input_schema": {"description": "a" * 500}, "defer_loading": at > 0} for at in range(10_000)
    ]
    found = [{"type": "tool_reference", "tool_name": f"f{at}"} for at in range(10_000)] * 3
    yield (
        "the most deferred tools",
        MESSAGES,
        said([{"type": "tool_result", "tool_use_id": "a", "content": found}]) | {"tools": deferred},
    )
    yield "the largest schema", CHAT, said("a") | {"json_schema": function(1, 6000)["parameters"]}
    levels = {f"d{at}": {"allOf": [{"anyOf": [{"$ref": f"#/$defs/d{at + 1}"}] * 2}] * 2} for at in range(30)}
    levels["d30"] = {"type": "object"}
    yield "a schema of exponential cost", CHAT, said("a") | {"json_schema": {"$ref": "#/$defs/d0", "$defs": levels}}
    junk = {"a": [{"b": "c"}] * 25_000, "messages": [{"role": "user", "content": [{"text": "="}] * 1000}]}
    junk["messages"] += [{"role": "assistant", "content": [{"text": ""}] * 10_000}, *HELLO]
    yield "a wide body with the largest schema", CHAT, junk | {"json_schema": function(2, 6000)["parameters"]}
    yield "the longest list of choices", CHAT, said("a") | {"choice": prose(250_000).split(), "n": 128}
    yield "a costly pattern", CHAT, said("a") | {"regex": "(\\w{1,500}\\s?){1,500}", "n": 128}


def ask(port: int, path: str, body: bytes | None = None) -> tuple[int, dict]:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def processor_seconds(server: psutil.Process) -> float:
    seconds = sum(server.cpu_times()[:4])  # with the children that have ended
    for child in server.children():
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2])
    return seconds


def measure(server: psutil.Process, port: int, path: str, body: bytes) -> tuple[float, float, str]:
    """The processor time, the longest wait for /health, and the answer. The time includes that of /health."""
    waits, is_done = [], threading.Event()

    def watch() -> None:
        while True:
            began = time.perf_counter()
            ask(port, "/health")
            waits.append(time.perf_counter() - began)
            if is_done.wait(0.02):
                return

    before = processor_seconds(server)
    (watcher := threading.Thread(target=watch)).start()
    status, answer = ask(port, path, body)
    is_done.set()
    watcher.join()
    error = answer.get("error", "") if status >= 400 else ""
    words = error["message"] if isinstance(error, dict) else error
    return processor_seconds(server) - before, max(waits), f"{status} {words:.60}"


def worst_requests(model: str, template: str | None, only: list[str]) -> None:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(model, template, theirs))
    process.start()
    theirs.close()
    try:
        (port, context, vocabulary), server, rows = ours.recv(), psutil.Process(process.pid), []
        # The first grammar builds a table of the vocabulary, once for the life of the server.
        first = {"input": "a", "cache_salt": RUNS, "regex": "( the){200}", "reasoning": {"effort": "none"}}
        _, reply = ask(port, RESPONSES, json.dumps(first).encode())
        print(f"{model}, with a context of {context} tokens\nProcessor, s  /health, s  MB")
        cases = itertools.chain(
            texts(context), conversations(reply), shapes(), batches(context, vocabulary), grammars()
        )
        for name, path, fields in cases:
            if not only or any(word in name for word in only):
                body = json.dumps(fields, separators=(",", ":")).encode()
                rows.append(row := measure(server, port, path, body))
                print(f"{row[0]:12.2f} {row[1]:11.2f} {len(body) / 1e6:4.1f}  {name}, {path}: {row[2]}", flush=True)
        print(f"{max(row[0] for row in rows):12.2f} {max(row[1] for row in rows):11.2f}       the worst of {len(rows)}")
    finally:
        process.kill()
        process.join()
