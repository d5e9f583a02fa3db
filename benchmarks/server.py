"""Measures `forerun serve`: beside llama-server, beside the library, on a second turn, and on the worst requests."""

import argparse
import functools
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import openai
from contenders import LLAMA_CPP, SHORT, TARGET, Task, label_of, server_command, start_llama_cpp, start_server
from ratios import spread
from worst_requests import worst_requests

from forerun import LLM, SamplingParams
from forerun.bench.prompts import read_prompts

Contender = Callable[[str], int]  # answers a prompt, and returns the count of tokens


def start_forerun(resources: ExitStack, *flags: str, file: Path | None = None) -> str:
    command = [sys.executable, "-m", "forerun", "serve", str(file or TARGET), "--port", "0", *flags]
    command += ["--served-model-name", TARGET]
    server = resources.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    resources.callback(server.terminate)
    for line in server.stderr:
        if address := re.search(r"serving .* at (\S+)", line):
            threading.Thread(target=server.stderr.read, daemon=True).start()  # or a full pipe would stop it
            return address[1]
    raise SystemExit("forerun serve did not start")


def chat_at(address: str) -> Callable[..., openai.Stream]:
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{address}/v1", api_key="-", http_client=direct, max_retries=0)
    return functools.partial(
        client.chat.completions.create, model=TARGET, temperature=0, stream=True, stream_options={"include_usage": True}
    )


def open_contender(name: str, clients: int, task: Task, resources: ExitStack) -> Contender:
    (engine, _, setting), max_tokens = name.partition("/"), task.max_tokens
    if engine == "library":
        llm, params = LLM(task.file or TARGET, setting), SamplingParams(max_tokens=max_tokens, temperature=0)
        return lambda text: len(llm.chat([{"role": "user", "content": text}], params)[0].token_ids)
    if command := server_command(name):
        chat = chat_at(start_server(command, resources, clients, task))
    elif engine == "llama.cpp" and setting in LLAMA_CPP:
        chat = chat_at(start_llama_cpp(setting, resources, clients, task))
    elif engine == "forerun":
        chat = chat_at(start_forerun(resources, "--drafter", setting, file=task.file))
    else:
        raise SystemExit(f"there is no contender {name}; see --help")

    def ask(text: str) -> int:
        *_, last = chat(messages=[{"role": "user", "content": text}], max_tokens=max_tokens)
        return last.usage.completion_tokens

    return ask


def throughput(contenders: dict[str, Contender], texts: list[str], clients: int, rounds: int) -> None:
    """In a round, each client asks one question that no server has seen. Prefill counts."""
    if len(texts) < clients * rounds:
        raise SystemExit(f"that takes {clients * rounds} short prompts, and there are {len(texts)}")
    texts = texts[:: len(texts) // (clients * rounds)]
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for contender in contenders.values():
        contender("Say only the word hello.")  # to warm up
    with ThreadPoolExecutor(clients) as pool:
        for number in range(rounds):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                began = time.perf_counter()
                tokens = sum(pool.map(contenders[name], texts[number::rounds][:clients]))
                speeds[name].append(tokens / (time.perf_counter() - began))
            print(", ".join(f"{name} {own[-1]:.1f}" for name, own in speeds.items()), file=sys.stderr, flush=True)
    first, *others = speeds
    print(f"{clients} clients, {first}: {statistics.median(speeds[first]):.1f} tokens a second")
    for name in others:
        ratios = [ours / theirs for ours, theirs in zip(speeds[first], speeds[name], strict=True)]
        print(f"  over {name} ({statistics.median(speeds[name]):.1f}): {spread(ratios)}")


def second_turn(address: str, texts: list[str], rounds: int) -> None:
    from transformers import AutoTokenizer

    tokenizer, chat, ratios = AutoTokenizer.from_pretrained(TARGET), chat_at(address), []
    tokens = tokenizer.encode("\n\n".join(texts), verbose=False)

    def ask(messages: list[dict[str, str]]) -> tuple[float, str]:
        began, times, reply = time.perf_counter(), [], ""
        for chunk in chat(messages=messages, max_tokens=24):
            if chunk.choices and chunk.choices[0].delta.content:
                times.append(time.perf_counter() - began)
                reply += chunk.choices[0].delta.content
        print(f"{chunk.usage.prompt_tokens} tokens: {times[0]:.2f} s", file=sys.stderr, flush=True)
        return times[0], reply

    for start in range(0, 1470 * rounds, 1470):
        messages = [{"role": "user", "content": tokenizer.decode(tokens[start : start + 1470])}]
        first, reply = ask(messages)
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Now say that more simply."}]
        ratios.append(100 * ask(messages)[0] / first)
    print(f"Time to the second turn's first token, in percent of the first's: {spread(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("throughput", "second-turn", "worst-requests"))
    parser.add_argument(
        "contenders", nargs="*", help="forerun/DRAFTER, library/DRAFTER, llama.cpp/SETTING or LABEL=COMMAND"
    )
    parser.add_argument("--model", type=Path, help="a GGUF file that all contenders run; for worst-requests, any model")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--chat-template", help="for worst-requests, one that takes tools")
    parser.add_argument("--only", action="append", default=[], help="for worst-requests, words of a request's name")
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=128)
    options = parser.parse_args()
    if options.what == "worst-requests":
        worst_requests(str(options.model or TARGET), options.chat_template, options.only)
        return
    if not options.prompts:
        parser.error(f"{options.what} needs --prompts")
    texts = [prompt.turns[0] for prompt in read_prompts(options.prompts)]
    task = Task(options.max_tokens, file=options.model)
    with ExitStack() as resources:
        if options.what == "second-turn":
            second_turn(
                start_forerun(resources, file=task.file), [text for text in texts if len(text) > SHORT], options.rounds
            )
        else:
            contenders = {
                label_of(name): open_contender(name, options.clients, task, resources) for name in options.contenders
            }
            throughput(contenders, [text for text in texts if len(text) <= SHORT], options.clients, options.rounds)


if __name__ == "__main__":
    main()
