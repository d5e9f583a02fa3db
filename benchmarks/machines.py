"""Machines that are not quiet and roomy: a busy neighbour, and too little memory."""

import argparse
import subprocess
import sys
from pathlib import Path

import psutil
from contenders import TARGET
from ratios import spread

from forerun import LLM, SamplingParams
from forerun.bench.prompts import read_prompts
from forerun.outputs import Completion

Conversation = list[dict[str, str]]


def reply(llm: LLM, conversation: Conversation, max_tokens: int) -> Completion:
    llm.reset()
    params = SamplingParams(max_tokens=max_tokens, temperature=0)
    return llm.chat(conversation, params, chat_template_kwargs={"enable_thinking": False})[0]


def beside_a_busy_process(model: str, conversations: list[Conversation], max_tokens: int) -> None:
    llm = LLM(model)
    for name, engine in {"auto": llm, "none": llm.with_drafter("none")}.items():
        ratios = []
        for conversation in conversations:
            alone = reply(engine, conversation, max_tokens).stats.tokens_per_second
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                try:
                    ratios.append(reply(engine, conversation, max_tokens).stats.tokens_per_second / alone)
                finally:
                    busy.kill()
        print(f"{name}, beside a busy process and over decoding alone: {spread(ratios)}")


def offloaded(llm: LLM, conversations: list[Conversation], max_tokens: int) -> None:
    ratios = []
    plain = llm.with_drafter("none")
    for conversation in conversations:
        slow, read = reply(plain, conversation, 5), psutil.Process().io_counters().read_bytes  # all passes are alike
        fast = reply(llm, conversation, max_tokens)
        read, stats = psutil.Process().io_counters().read_bytes - read, fast.stats
        assert fast.token_ids[:5] == slow.token_ids
        ratios.append(stats.tokens_per_second / slow.stats.tokens_per_second)
        print(
            f"{slow.stats.tokens_per_second:.2f} and {stats.tokens_per_second:.2f} tokens a second, "
            f"{stats.tokens_per_pass:.1f} tokens for {1 + stats.drafted / stats.target_passes:.0f} rows, "
            f"{read / (stats.target_passes + 1) / 1e9:.1f} GB from the disk for each pass",
            flush=True,
        )
    print(f"{stats.drafter}, over plain offloading: {spread(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("busy", "offload"))
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--weights-gb", type=float, default=2, help="for offload")
    parser.add_argument("--compress-weights", action="store_true", help="for offload")
    parser.add_argument("--prompts", type=Path, help="by default, the built-in set")
    parser.add_argument("--end", type=int)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    prompts = read_prompts(options.prompts, end=options.end)[:: options.every]
    conversations = [[{"role": "user", "content": prompt.turns[0]}] for prompt in prompts]
    if options.what == "busy":
        beside_a_busy_process(options.model, conversations, options.max_tokens)
    else:
        llm = LLM(options.model, offload=True, weights_gb=options.weights_gb, compress_weights=options.compress_weights)
        offloaded(llm, conversations, options.max_tokens)


if __name__ == "__main__":
    main()
