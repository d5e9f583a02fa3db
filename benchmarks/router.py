"""Measures `forerun serve` with several models: what the router costs, and how it holds up over many requests."""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
from contenders import DRAFT, SHORT, TARGET
from ratios import spread

from forerun.bench.prompts import read_prompts

SMALL_MODELS = (DRAFT, "openai-community/gpt2", "distilbert/distilgpt2")


class Server(NamedTuple):
    client: httpx.Client
    process: psutil.Process

    def use(self) -> str:
        return f"{self.process.memory_info().rss / 1e6:.0f} MB and {self.process.num_fds()} descriptors"


@contextmanager
def started(*arguments: object, model: str = "") -> Iterator[Server]:
    """`model` is offered twice, as `target` and as `twin`. No other defaults of the user's count."""
    lines = (f"models.{name}.model = {json.dumps(model)}" for name in ("target", "twin"))
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.toml")).write_text("\n".join(lines if model else ()))
        command = [sys.executable, "-m", "forerun", "serve", "--port", 0, "--config", config, *arguments]
        with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
            try:
                address = next(
                    found[1] for line in process.stderr if (found := re.search(r"serving .* at (\S+)", line))
                )
                threading.Thread(target=process.stderr.read, daemon=True).start()
                with httpx.Client(base_url=address, trust_env=False, timeout=600) as client:
                    yield Server(client, psutil.Process(process.pid))
            finally:
                process.terminate()


def streamed(server: Server, model: str, text: str, tokens: int, **options: Any) -> tuple[list[int], float]:
    """The reply's tokens, and how many of them the client got in a second, from the request on."""
    options |= {"num_predict": tokens, "temperature": 0, "ignore_eos": True}
    began = time.perf_counter()
    with server.client.stream(
        "POST", "/api/generate", json={"model": model, "prompt": text, "options": options}
    ) as reply:
        *_, last = reply.iter_lines()
    return json.loads(last)["context"], tokens / (time.perf_counter() - began)


def speed(model: str, texts: list[str], max_tokens: int) -> None:
    with ExitStack() as stack:
        routed, single = (stack.enter_context(started(*name, model=model)) for name in ([], ["target"]))
        ratios = []
        for number, text in enumerate(["Hello.", *texts]):
            replies = {}
            if number == 1:
                before = sum(routed.process.cpu_times()[:2])
            for server in (routed, single)[:: -1 if number % 2 else 1]:
                replies[server is routed] = streamed(server, "target", text, max_tokens)
            assert replies[True][0] == replies[False][0], "the tokens differ"
            ratios.append(replies[True][1] / replies[False][1])
        print(f"Through the router, over one model's server, with the same tokens: {spread(ratios[1:])}")
        each = (sum(routed.process.cpu_times()[:2]) - before) / len(texts) / max_tokens
        print(f"The router's processor time: {1000 * each:.2f} ms a token")
        for name in ("target", *SMALL_MODELS):
            routed.client.post("/api/show", json={"model": name})
            routed.client.post("/api/generate", json={"model": name, "keep_alive": 0})
        print(f"With every model unloaded: {routed.use()}, and {len(routed.process.children())} other processes")


def sharing(model: str, texts: list[str], max_tokens: int) -> None:
    """Two replies at once, from two processes of the same model, beside the same two in turn."""
    with ExitStack() as stack:
        one, other = (stack.enter_context(started("target", model=model)) for _ in range(2))
        routed = stack.enter_context(started(model=model))
        setups = {
            "the router": [(routed, "target"), (routed, "twin")],
            "two servers": [(one, "target"), (other, "target")],
        }
        pool, ratios = stack.enter_context(ThreadPoolExecutor()), {name: [] for name in setups}
        for (number, text), (name, pairs) in itertools.product(enumerate(["Hello.", *texts]), setups.items()):
            seconds = []
            for each in (map, pool.map):
                began, salt = time.perf_counter(), f"{number} {each}"
                list(each(lambda pair: streamed(*pair, text, max_tokens, cache_salt=salt), pairs))  # noqa: B023
                seconds.append(time.perf_counter() - began)
            ratios[name].append(seconds[0] / seconds[1])
        for name, own in ratios.items():
            print(f"Two models at once, over one after the other, with {name}: {spread(own[1:])}")


def long_chat(model: str, texts: list[str], turns: int) -> None:
    with started("--max-model-len", 2048, "--full-stats", model=model) as server:
        messages, computed, in_chat = [{"role": "system", "content": "Answer in one sentence."}], 0, 0
        known, dropped = 0, 0
        for text in itertools.islice(itertools.cycle(texts), turns):
            messages.append({"role": "user", "content": text})
            body = {"model": "target", "messages": messages, "stream": False, "options": {"num_predict": 32}}
            answer = server.client.post("/api/chat", json=body).raise_for_status().json()
            messages.append(answer["message"])
            # The idle time may have been used to compute a prompt, so this counts all that no earlier request had.
            if answer["stats"]["dropped_messages"] != dropped:
                known, dropped = 0, answer["stats"]["dropped_messages"]
            computed += (
                answer["prompt_eval_count"] - min(known, answer["stats"]["cached_tokens"]) + answer["eval_count"]
            )
            known = answer["prompt_eval_count"] + answer["eval_count"]
        for message in messages:
            in_chat += server.client.post("/tokenize", json={"model": "target", "content": message["content"]}).json()[
                "count"
            ]
        print(f"{turns} turns; {computed} tokens computed, for {in_chat} in the chat: {computed / in_chat:.2f}")


def soak(requests: int, clients: int) -> None:
    """A model is killed halfway, just after a long reply of its has begun."""
    chooser, under_way, expected, failed, doomed = random.Random(0), {}, {}, [], set()
    asked = [(chooser.choice(SMALL_MODELS), f"The number {chooser.randrange(20)} is") for _ in range(requests)]
    with started("--max-models", 2) as server, ThreadPoolExecutor(clients) as pool:

        def kill_one(model: str) -> None:
            sizes = {one["name"]: one["size"] for one in server.client.get("/api/ps").json()["models"]}
            victim = min(server.process.children(), key=lambda one: abs(one.memory_info().rss - sizes[model]))
            doomed.update(number for number, name in list(under_way.items()) if name == model)
            victim.kill()

        def ask(number: int) -> None:
            (model, prompt), kills = asked[number], number == requests // 2
            body = {"model": model, "prompt": prompt, "raw": True, "options": {"num_predict": 500 if kills else 8}}
            under_way[number], lines = model, []
            with server.client.stream("POST", "/api/generate", json=body) as reply:
                for line in reply.iter_lines():
                    lines.append(json.loads(line))
                    if kills and len(lines) == 1:
                        kill_one(model)
            del under_way[number]
            if "error" in lines[-1]:
                failed.append(number)
            else:
                assert expected.setdefault((model, prompt), lines[-1]["context"]) == lines[-1]["context"]

        for start in range(0, requests, step := requests // 5):
            list(pool.map(ask, range(start, min(start + step, requests))))
            print(f"After {min(start + step, requests)} requests, the router has {server.use()}", flush=True)
        print(f"{len(failed)} failed, of which {len(set(failed) - doomed)} were not under way on the killed model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "sharing", "long-chat", "soak"))
    parser.add_argument("--model", default=TARGET, help="for all but soak, which takes three small ones")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--count", type=int, help="of prompts, turns or requests")
    parser.add_argument("--max-tokens", type=int, default=128)
    options = parser.parse_args()
    texts = [prompt.turns[0] for prompt in read_prompts(options.prompts) if len(prompt.turns[0]) <= SHORT]
    if options.what == "soak":
        soak(options.count or 1000, clients=8)
    elif options.what == "long-chat":
        long_chat(options.model, texts, options.count or 200)
    else:
        count = options.count or 10
        (speed if options.what == "speed" else sharing)(
            options.model, texts[:: max(len(texts) // count, 1)][:count], options.max_tokens
        )


if __name__ == "__main__":
    main()
