"""Costs that must not grow: a prompt's with the number of prompts, and a token's with the stop strings."""

import argparse
import random
import string
import sys
import tempfile
import time
from pathlib import Path

from ratios import spread

from forerun import LLM, SamplingParams

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import tiny


def seconds_a_prompt(llm: LLM, count: int, seed: int) -> float:
    chance = random.Random(seed)
    prompts = [[chance.randrange(256) for _ in range(12)] for _ in range(count)]
    llm.reset()
    began = time.process_time()
    llm.generate(prompts, SamplingParams(max_tokens=2, ignore_eos=True))
    return (time.process_time() - began) / count


def seconds_a_token(llm: LLM, stops: list[str] | None, seed: int) -> float:
    params = SamplingParams(max_tokens=400, ignore_eos=True, temperature=1, seed=seed, stop=stops, speculate=False)
    began = time.perf_counter()
    [reply] = llm.generate("Hello", params)
    return (time.perf_counter() - began) / len(reply.token_ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = range(parser.parse_args().rounds)
    with tempfile.TemporaryDirectory() as folder:
        llm = LLM(tiny.save(folder), threads=1)
        seconds_a_prompt(llm, 100, 0)
        ratios = [seconds_a_prompt(llm, 10_000, seed) / seconds_a_prompt(llm, 1000, seed) for seed in rounds]
        print(f"Processor time for each prompt, at 10,000 prompts over 1,000: {spread(ratios)}")
        stops = ["".join(random.Random(seed).choices(string.printable, k=1000)) for seed in range(64)]
        ratios = [seconds_a_token(llm, stops, seed) / seconds_a_token(llm, None, seed) for seed in range(21)]
        print(f"Time for each token, with 64 stop strings of 1,000 characters over none: {spread(ratios)}")


if __name__ == "__main__":
    main()
