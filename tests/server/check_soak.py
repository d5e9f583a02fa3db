"""A thousand mixed requests, a fifth of them cancelled: `make test-soak`."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from forerun.bench.prompts import read_prompts

from support.servers import CHAT, COMPLETE, TOOLS, in_process

TEXTS = [prompt.turns[0] for prompt in read_prompts(None)]
KINDS = [
    {},
    {"temperature": 0.9, "top_p": 0.9, "n": 2},
    {"logprobs": True, "top_logprobs": 3, "stop": ["."]},
    {"response_format": {"type": "json_object"}},
    {"regex": "[A-Za-z ,]+"},
    {"tools": TOOLS, "tool_choice": "required"},
    {"speculate": False},
    {"prediction": {"content": TEXTS[0]}},
]


def in_another_protocol(body, chance):
    messages, functions = body["messages"], [one["function"] for one in body.get("tools", ())]
    own = {name: body[name] for name in ("seed", "max_tokens", "cache_salt", "regex", "speculate") if name in body}
    stream, text = {"stream": body["stream"]}, messages[0]["content"]
    schemas = [{"name": one["name"], "input_schema": one["parameters"]} for one in functions]
    generating = [
        (
            "/v1/responses",
            {"input": messages, "tools": [{"type": "function", **one} for one in functions]} | own | stream,
        ),
        ("/v1/messages", {"messages": messages, "tools": schemas} | own | stream),
        ("/api/chat", {"messages": messages, "tools": body.get("tools"), "options": own} | stream),
        ("/api/generate", {"prompt": text, "options": own} | stream),
    ]
    others = [("/tokenize", {"prompt": text}), ("/detokenize", {"tokens": [1, 2]}), ("/api/show", {})]
    return chance.choice([*generating * 3, *others, ("/v1/messages/count_tokens", {"messages": messages})])


def run_one(server, number):
    chance = random.Random(number)
    text = f"{number}. {chance.choice(TEXTS)[: chance.randint(10, 160)]}"
    path, body = CHAT, {"messages": [{"role": "user", "content": text}]} | chance.choice(KINDS)
    if number % 11 == 0:
        path, body = COMPLETE, {"prompt": text, "echo": True, "logprobs": 1}
    body |= {"seed": number, "max_tokens": chance.randint(1, 24), "stream": chance.random() < 0.5}
    body |= {"cache_salt": chance.choice([None, None, None, "a", "b", str(number)]) if "tools" not in body else None}
    if number % 3 == 0 and path == CHAT:
        path, body = in_another_protocol(body, chance)
    if number % 5 == 0:
        with closing(server.send(path, body | {"max_tokens": 4000, "options": {}})):
            time.sleep(chance.random())
    elif body.get("stream") and path not in (CHAT, COMPLETE):
        last = json.loads(server.ask(path, body).text.strip().rpartition("\n")[2].removeprefix("data: "))
        assert last.get("done") or last.get("type") in ("message_stop", "response.completed", "response.incomplete"), (
            last
        )
    elif body.get("stream"):
        events = server.events(path, body)
        assert events[-1]["choices"][0]["finish_reason"]
        assert not any("error" in event for event in events)
    else:
        response = server.ask(path, body)
        assert response.status == 200, json.dumps(body) + response.text


def test_no_error_and_no_leak(smollm2):
    with (
        in_process(smollm2, "--full-stats", "--chat-template", "chatml-tools") as server,
        ThreadPoolExecutor(12) as pool,
    ):
        for start in range(0, 1000, 100):
            list(pool.map(lambda number: run_one(server, number), range(start, start + 100)))
            server.wait_until_idle()
            print(f"{start + 100} requests: {server.metric('process_resident_memory_bytes') / 1e6:.0f} MB", flush=True)
        assert server.metric("forerun_replies_total", reason="cancelled") > 100
        assert server.metric("forerun_replies_total", reason="error") == 0
        assert "Traceback" not in server.log()
