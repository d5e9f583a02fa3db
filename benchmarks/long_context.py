"""Races servers on a long document, or on a recorded agent's session, and prints each one's speed over the first's.

Each run starts its server anew, and only one is alive at a time. All times are the client's.
"""

import argparse
import itertools
import json
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from chat_servers import Program, Reply, Server, ServerError, program_of
from documents import document
from ratios import spread

from forerun import system
from forerun.bench.runs import Messages, is_looping
from forerun.loader import open_checkpoint

QUESTIONS = (
    "Summarize the first of these articles in about 150 words.",
    "Name five people in these articles, and say in a sentence or two what happened to each.",
    "Which of these stories matters most, and why? Answer in two paragraphs.",
)
CACHE_TYPES = ("f16", "bf16", "q8_0")
# By a word in the program's --help. The first that it knows is its best.
TEXT_DRAFTERS = {
    "suffix_min_match_len": ["--spec-type", "suffix:n_max=8,n_min=2,suffix_min_match_len=4"],
    "ngram-mod": ["--spec-type", "ngram-mod"],
}
FIGURES = ("prefill", "decoding", "decoding with loops", "whole")
_TEMPLATE_TOKENS, _MESSAGE_TOKENS = 512, 16  # room for what a template adds to a chat, and to each message
_LEAST_FOR_A_RATE = 8  # tokens


class Work(NamedTuple):
    chats: list[Messages]  # asked in turn
    cold: int  # how many of the first count as prefill
    tools: Any = None


class Run(NamedTuple):
    replies: list[Reply]
    loops: list[bool]
    memory: dict[str, int]


def document_work(file: Path | None, tokenizer: Any, depth: int, start: float) -> Work:
    text = tokenizer.decode(document(file, tokenizer, depth, start=start), skip_special_tokens=True)
    return Work([[{"role": "user", "content": f"{text}\n\n{question}"}] for question in QUESTIONS], cold=1)


def session_work(file: Path, turns: int | None) -> Work:
    """The recorded history before each of the assistant's messages."""
    recorded = json.loads(file.read_text())
    messages = recorded["messages"]
    chats = [messages[:at] for at, message in enumerate(messages) if at and message["role"] == "assistant"][:turns]
    if not chats:
        raise SystemExit(f"{file} has no message of the assistant's that answers another")
    return Work(chats, len(chats), recorded.get("tools"))


def run_once(program: Program, work: Work, tokenizer: Any, options: argparse.Namespace) -> Run:
    def room(chat: Messages) -> int:
        texts = (text if isinstance(text, str) else json.dumps(text) for one in chat for text in one.values())
        return sum(len(tokenizer.encode(text)) for text in texts) + _MESSAGE_TOKENS * len(chat)

    longest = room([*max(work.chats, key=lambda chat: len(json.dumps(chat))), {"tools": work.tools}])
    replies = []
    with Server(program, options.model, longest + _TEMPLATE_TOKENS + options.max_tokens, options.threads) as server:
        for number, chat in enumerate(work.chats):
            time.sleep(options.pause if number else 0)
            replies.append(server.ask(chat, options.max_tokens, work.tools))
    run = Run(replies, [is_looping(tokenizer.encode(reply.text)) for reply in replies], server.memory)
    prompts, prefill = [one.prompt_tokens for one in replies], sum(one.first_seconds for one in replies[: work.cold])
    print(
        f"{program.label}: prompts of {min(prompts)} to {max(prompts)} tokens, prefill {prefill:.2f} s, "
        f"{rate(replies):.1f} tokens a second in replies of {[one.tokens for one in replies]}, {sum(run.loops)} looping"
        f"\n  {replies[0].text[:100]!r}",
        flush=True,
    )
    return run


def rate(replies: list[Reply]) -> float:
    """Tokens a second after each reply's first. 0 if there are none."""
    seconds = sum(reply.later_seconds for reply in replies)
    return sum(reply.tokens - 1 for reply in replies) / seconds if seconds else 0.0


def seconds_of(runs: dict[str, Run], cold: int) -> dict[str, dict[str, float]]:
    """Of each figure, for each of these runs of the same work. Decoding is in seconds a token, and may be missing.

    In the whole time, every side is charged at its own pace for the mean length of all sides' replies to that turn.
    """
    lengths = [
        statistics.mean(one.tokens for one in turn) for turn in zip(*(r.replies for r in runs.values()), strict=True)
    ]
    sound = [not any(turn) for turn in zip(*(run.loops for run in runs.values()), strict=True)]
    figures = {}
    for label, (replies, *_) in runs.items():
        if not (usual := rate(replies)):
            raise SystemExit(f"{label} never gave more than one token, so its decoding cannot be timed")
        paces = [(one.tokens >= _LEAST_FOR_A_RATE and rate([one])) or usual for one in replies]
        decoding = sum((length - 1) / pace for length, pace in zip(lengths, paces, strict=True))
        figures[label] = {
            "prefill": sum(one.first_seconds for one in replies[:cold]),
            "decoding with loops": 1 / usual,
            "whole": sum(one.first_seconds for one in replies) + decoding,
        }
        if without_loops := rate(list(itertools.compress(replies, sound))):
            figures[label]["decoding"] = 1 / without_loops
    return figures


def shown(figure: str, seconds: list[float]) -> str:
    is_rate = figure.startswith("decoding")
    return f"{spread([1 / one for one in seconds])} tokens a second" if is_rate else f"{spread(seconds)} s"


def race(programs: list[Program], works: list[Work], run: Callable[[Program, Work], Run]) -> None:
    rounds, memory = [], {program.label: [] for program in programs}
    for number, work in enumerate(works):
        print(f"Round {number + 1} of {len(works)}", flush=True)
        runs = {program.label: run(program, work) for program in programs[:: -1 if number % 2 else 1]}
        rounds.append(seconds_of(runs, work.cold))
        for label, one in runs.items():
            memory[label] += [one.memory] if one.memory else []
    first = programs[0].label
    for figure in FIGURES:
        timed = [one for one in rounds if all(figure in own for own in one.values())]
        print(f"\n{figure.capitalize()}, in {len(timed)} rounds:")
        for label in memory if timed else ():
            ratios = [one[first][figure] / one[label][figure] for one in timed]
            over = f"; {spread(ratios)} times as fast as {first}" if label != first else ""
            print(f"  {label}: {shown(figure, [one[label][figure] for one in timed])}{over}")
    for label, reports in memory.items():
        if most := max(reports, key=lambda report: report["rest"], default=None):
            print(f"Memory of {label}: " + ", ".join(f"{name} {size / 1e9:.3f} GB" for name, size in most.items()))


def sweep(program: Program, work: Work, run: Callable[[Program, Work], Run], tries_all: bool) -> None:
    """Each type of cache, with and without -rtr. Then the text drafter, with the fastest of those or with all."""
    usage = subprocess.run([program.command[0], "--help"], capture_output=True, text=True, check=False)
    known = usage.stdout + usage.stderr
    repackings = [[], ["-rtr"]] if "-rtr" in known else [[]]
    drafter = next((flags for word, flags in TEXT_DRAFTERS.items() if word in known), None)
    runs: dict[str, Run] = {}

    def attempt(flags: list[str]) -> None:
        command = [*program.command, *flags]
        try:
            runs[shlex.join(flags)] = run(Program(f"{program.label} {shlex.join(flags)}", command), work)
        except ServerError as error:
            print(f"Left out: {error}", flush=True)

    def fastest() -> dict[str, tuple[float, str]]:
        figures = seconds_of(runs, work.cold)
        timed = [figure for figure in FIGURES if all(figure in own for own in figures.values())]
        return {figure: min((own[figure], flags) for flags, own in figures.items()) for figure in timed}

    for kind, repacking in itertools.product(CACHE_TYPES, repackings):
        attempt(["-ctk", kind, "-ctv", kind, *repacking])
    if not runs:
        raise SystemExit(f"{program.label} ran with no setting")
    if drafter:
        for flags in list(runs) if tries_all else dict.fromkeys(flags for _, flags in fastest().values()):
            attempt([*shlex.split(flags), *drafter])
    else:
        print(f"The --help of {program.label} names no text drafter, so none was tried")
    print(f"\nThe fastest settings of {program.label}:")
    for figure, (seconds, flags) in fastest().items():
        value = f"{1 / seconds:.2f} tokens a second" if figure.startswith("decoding") else f"{seconds:.2f} s"
        print(f"  {figure}, {value}: {shlex.quote(f'{program.label}={shlex.join(program.command)} {flags}')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "contenders",
        nargs="+",
        help="forerun, forerun/DRAFTER, LABEL='forerun FLAGS', LABEL='PYTHON -m forerun FLAGS' for another checkout, "
        "llama.cpp/SETTING as in peers.py, or LABEL='PROGRAM FLAGS' for any server like llama-server",
    )
    parser.add_argument("--model", required=True, help="what all contenders run; a peer needs a GGUF file")
    kinds = parser.add_mutually_exclusive_group(required=True)
    kinds.add_argument("--depth", type=int, help="tokens of the document, about which three questions are asked")
    kinds.add_argument("--session", type=Path, help='a JSON file with "messages", and perhaps "tools", to replay')
    parser.add_argument("--prompts", type=Path, help="Spec-Bench's questions, whose articles make the document")
    parser.add_argument("--turns", type=int, help="replay only so many of the session's")
    parser.add_argument("--pause", type=float, default=0.0, help="seconds between turns, as for a tool; not counted")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=5, help="each has a document of other articles")
    parser.add_argument("--threads", type=int, default=system.usable_cores())
    parser.add_argument(
        "--sweep",
        nargs="?",
        const="best",
        choices=("best", "all"),
        help="find each peer's fastest setting, and do not race; its text drafter is tried with the best or with all",
    )
    options = parser.parse_args()
    programs = list(map(program_of, options.contenders))
    if len({program.label for program in programs}) < len(programs):
        parser.error("each contender needs a label of its own")
    if options.sweep and any(program.is_forerun for program in programs):
        parser.error("--sweep is for peers")
    if min(options.rounds, options.max_tokens - 1, options.turns or 1) < 1 or options.pause < 0:
        parser.error("--rounds and --turns must be at least 1, --max-tokens 2 and --pause 0")

    tokenizer = open_checkpoint(options.model).tokenizer
    works = [
        session_work(options.session, options.turns)
        if options.session
        else document_work(options.prompts, tokenizer, options.depth, number / options.rounds)
        for number in range(options.rounds)
    ]

    def run(program: Program, work: Work) -> Run:
        return run_once(program, work, tokenizer, options)

    print(f"{system.processor()}, {options.threads} threads, pauses of {options.pause:g} s", flush=True)
    try:
        if options.sweep:
            for program in programs:
                sweep(program, works[0], run, tries_all=options.sweep == "all")
        else:
            race(programs, works, run)
    except (ServerError, FileNotFoundError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
