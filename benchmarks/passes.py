"""Times single passes: the target's by count of rows or of threads, or a prefill or a draft step beside llama.cpp's."""

import argparse
import itertools
import json
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

from contenders import BF16_GGUF, DRAFT, GGUF, LLAMA_CPP_BIN, PEERS, TARGET
from ratios import spread

from forerun import LLM, SamplingParams
from forerun.cache import BlockTable, KVBudget
from forerun.loader import open_checkpoint
from forerun.models import load_model
from forerun.ops import Span, WeightFormat, open_backend
from forerun.system import usable_cores

CONTEXT = 128
PREFILL = 256
# What may follow a device and a plus sign.
FORMS: dict[str, Any] = {"": {}, "compressed": {"compress": True}, "floats": {"in_floats": True}}
ROWS = (1, 2, 4, 6, 8, 12, 16, 32)


class BoundPass:
    def __init__(
        self, model: str, device: str, quantize: str | None, context: int = CONTEXT, threads: int | None = None
    ) -> None:
        device, _, form = device.partition("+")
        backend, kind = open_backend(device, threads), quantize and WeightFormat(quantize)
        self.decoder = load_model(open_checkpoint(model), backend, kind, **FORMS[form])
        cache, self._slots = self.decoder.new_cache(KVBudget(4 * 10**9, "auto")), BlockTable()
        cache.reserve(self._slots, context + CONTEXT)
        self._forward, self._context = self.decoder.bind(cache, CONTEXT), context
        self._forward.run([Span(range(CONTEXT), 0, self._slots.pages, outputs=CONTEXT)])

    def run(self, rows: int) -> None:
        self._forward.run([Span(range(rows), self._context, self._slots.pages, outputs=rows)])


def time_rows(model: str, devices: str, quantize: str | None, rounds: int) -> None:
    passes = {device: BoundPass(model, device, quantize).run for device in devices.split(",")}
    seconds: dict[tuple[str, int], list[float]] = {(device, rows): [] for device in passes for rows in ROWS}
    for _, rows, device in itertools.product(range(rounds), ROWS, passes):
        began = time.perf_counter()
        passes[device](rows)
        seconds[device, rows].append(time.perf_counter() - began)
    for (device, rows), times in seconds.items():
        ratios = [ours / one for ours, one in zip(times, seconds[device, 1], strict=True)]
        print(f"{device}, {rows:2} rows: {statistics.median(times) * 1000:6.1f} ms, over one row {spread(ratios)}")


def time_threads(model: str, device: str, quantize: str | None, rounds: int) -> None:
    counts = sorted({min(2**power, usable_cores()) for power in range(1, 10)})
    passes, sizes = {count: BoundPass(model, device, quantize, threads=count).run for count in counts}, (1, 8, CONTEXT)
    seconds: dict[tuple[int, int], list[float]] = {(count, rows): [] for count in counts for rows in sizes}
    for _, count in itertools.product(range(rounds), counts):
        passes[count](1)  # wakes its threads, while the last pool's fall asleep
        for rows in sizes:
            began = time.perf_counter()
            passes[count](rows)
            seconds[count, rows].append(time.perf_counter() - began)
    for (count, rows), times in seconds.items():
        gains = [fewest / ours for fewest, ours in zip(seconds[counts[0], rows], times, strict=True)]
        print(f"{count:3} threads, {rows:3} rows: {statistics.median(times) * 1000:6.1f} ms, a gain of {spread(gains)}")


def llama_bench(model: str | Path, prompt: int, reply: int) -> float:
    """Tokens a second, with flash attention or without, whichever is faster."""
    command = [LLAMA_CPP_BIN / "llama-bench", "-m", PEERS / model, "-t", usable_cores(), "-o", "json"]
    command += ["-p", prompt, "-n", reply, "-r", 1, "-fa", "0,1"]
    results = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
    return max(result["avg_ts"] for result in results)


def time_prefill(device: str, quantize: str | None, rounds: int) -> None:
    llm, ours = LLM(TARGET, drafter="none", quantize=quantize, device=device), []
    theirs: dict[str, list[float]] = {file: [] for file in [GGUF[quantize]] + ([BF16_GGUF] if quantize is None else [])}
    for _ in range(rounds):
        llm.reset()
        ours.append(PREFILL / llm.generate([range(PREFILL)], SamplingParams(max_tokens=1))[0].stats.prefill_seconds)
        for file, speeds in theirs.items():
            speeds.append(llama_bench(file, PREFILL, 0))
    print(f"Tokens a second, Forerun: {spread(ours)}")
    for file, speeds in theirs.items():
        ratios = [a / b for a, b in zip(ours, speeds, strict=True)]
        print(f"llama.cpp with {file}: {spread(speeds)}. Ratio: {spread(ratios)}")


def time_draft_step(device: str, quantize: str | None, rounds: int) -> None:
    """Ours is a whole step of the engine, with sampling and Python. llama-bench times the pass alone."""
    llm = LLM(DRAFT, drafter="none", quantize=quantize or "int8", device=device)
    params = SamplingParams(max_tokens=CONTEXT, ignore_eos=True)
    llm.generate([[1]], params)
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(1000 / llm.generate([[1]], params)[0].stats.tokens_per_second)
        theirs.append(1000 / llama_bench("draft-q8_0.gguf", 0, CONTEXT))
    print(f"Forerun: {spread(ours)} ms; llama.cpp Q8_0: {spread(theirs)} ms")
    print(f"Ratio: {spread([a / b for a, b in zip(ours, theirs, strict=True)])}")


def time_first_token(model: str, device: str, quantize: str | None, rounds: int) -> None:
    llm, ratios = LLM(model, quantize=quantize, device=device), []
    pair = llm, llm.with_drafter("none")
    for number in range(rounds):
        stats = {}
        for one in pair[:: -1 if number % 2 else 1]:  # each goes first in turn
            one.reset()
            stats[one] = one.generate([range(PREFILL)], SamplingParams(max_tokens=16))[0].stats
        drafted, plain = (stats[one] for one in pair)
        ratios.append(drafted.prefill_seconds / plain.prefill_seconds)
    print(f"The time to the first token with {drafted.drafter}, over plain: {spread(ratios)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    of_any_model = {"rows": time_rows, "threads": time_threads, "first-token": time_first_token}
    beside_llama_cpp = {"prefill": time_prefill, "draft-step": time_draft_step}
    parser.add_argument("what", choices=[*of_any_model, *beside_llama_cpp])
    parser.add_argument("--model", default=TARGET, help="for rows, threads and first-token")
    parser.add_argument("--device", default="cpu", help="for rows, several may take turns: cpu,cpu+floats")
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    settings = arguments.device, arguments.quantize, arguments.rounds
    if arguments.what in of_any_model:
        of_any_model[arguments.what](arguments.model, *settings)
    else:
        beside_llama_cpp[arguments.what](*settings)
