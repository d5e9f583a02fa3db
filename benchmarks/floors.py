"""Splits a step into target, draft, attention and Python, and sets each beside the least that this machine allows."""

import argparse
import ctypes
import functools
import os
import subprocess
import tempfile
import time
import timeit
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from contenders import TARGET, after_a_long_turn, forget_text
from passes import BoundPass
from ratios import spread

from forerun import LLM, SamplingParams
from forerun.bench.prompts import read_prompts
from forerun.cache import KVCache
from forerun.models import Decoder
from forerun.ops import PAGE_SLOTS, Program, Span
from forerun.ops.cpu import CpuProgram, parts_of
from forerun.system import usable_cores


@functools.cache
def peaks() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O2", "-std=c++17", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread"
        source = Path(__file__).with_name("peaks.cpp")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", f"{folder}/peaks.so"], check=True)
        library = ctypes.CDLL(f"{folder}/peaks.so")
    library.bytes_per_second.restype = library.multiply_adds_per_second.restype = ctypes.c_double
    return library


def bandwidth() -> float:
    """By whichever way of reading is fastest."""
    return max(peaks().bytes_per_second(usable_cores(), streams) for streams in (1, 2, 4))


def weight_bytes(model: Decoder) -> int:
    matrices = [model.weights.head, *(one for layer in model.weights.layers for one in layer.matrices)]
    return sum(part.nbytes for one in matrices for part in parts_of(one))


def plain_share(model: str, quantize: str | None, rounds: int) -> None:
    llm, shares, rates = LLM(model, "none", quantize=quantize, device="cpu"), [], []
    for _ in range(rounds):
        rates.append(bandwidth())
        stats = llm.generate([[1]], SamplingParams(max_tokens=8, ignore_eos=True))[0].stats
        shares.append(stats.tokens_per_second * weight_bytes(llm.session.target) / rates[-1])
    print(f"Bandwidth: {spread([rate / 1e9 for rate in rates])} GB/s. Plain decoding's share of it: {spread(shares)}")


def overlap(model: str, quantize: str | None, rounds: int) -> None:
    """A pass should take the longer of reading its weights and multiplying at the pace of a prompt, not their sum."""
    forward, ratios = (
        BoundPass(model, "cpu", quantize, context=0),
        {rows: list[float]() for rows in (1, 2, 4, 6, 8, 12)},
    )
    size, floors = weight_bytes(forward.decoder), []

    def seconds(rows: int) -> float:
        return timeit.timeit(lambda: forward.run(rows), number=1)

    for _ in range(rounds):
        floors.append((reading := size / bandwidth(), each_row := seconds(48) / 48))
        for rows, found in ratios.items():
            found.append(seconds(rows) / max(reading, rows * each_row))
    print("Reading takes {:.1f} ms, and multiplying {:.1f} ms a row".format(*1000 * np.median(floors, 0)))
    for rows, found in ratios.items():
        print(f"{rows:2} rows, over the larger floor: {spread(found)}")


class Meter:
    """Times one model's passes. Attention is timed by running it again alone, on a cache of its own."""

    def __init__(self, model: Decoder, cache: KVCache, program: Program) -> None:
        self.model, self._cache, self._run = model, cache, program.run
        self.passes: list[tuple[list[Span], float]] = []
        program.run = self._timed

    def _timed(self, spans: list[Span]) -> None:
        began = time.perf_counter()
        self._run(spans)
        seconds = time.perf_counter() - began
        self.passes.append(([one._replace(pages=range(256), parents=list(one.parents)) for one in spans], seconds))

    def totals(self, rate: float, peak: float) -> Counter[str]:
        spec, backend, totals = self.model.spec, self.model.backend, Counter[str]()
        qkv, out = (
            np.zeros((256, heads * spec.head_dim), np.float32) for heads in (spec.heads + 2 * spec.kv_heads, spec.heads)
        )
        [shape] = self._cache.stores.shapes.values()
        store, program = backend.kv_store(shape, 256), backend.program()
        for layer in range(spec.layers):
            program.attention(qkv, store, layer, 1.0, out)
        flush = np.ones(2**25, np.float32)  # in a real pass, the weights push the keys out of the processor's cache
        longest = max(spans[0].start for spans, _ in self.passes)
        store.move([0] * longest, range(longest))
        # Assumed, from the integers that one instruction multiplies in each lane.
        has_vnni = backend.name not in ("cpu:avx2", "cpu:avx512_bw")
        kind = self.model.weight_format
        speed = peak * (2 if self.model.plan.in_int16 else 1)
        if kind.is_quantized:
            speed = peak * (4 if has_vnni or kind.bytes_per_weight < 1 else 2)
        for [span], seconds in self.passes:
            flush.sum()
            began = time.perf_counter()
            program.run([span])
            attention, rows = time.perf_counter() - began, len(span.tokens)
            cached = span.start * self._cache.stores.page_bytes / PAGE_SLOTS
            pairs = rows * span.start * 2 * spec.layers * spec.heads * spec.head_dim
            totals.update(passes=1, rows=rows, products=seconds - attention, attention=attention)
            totals["products floor"] += max(weight_bytes(self.model) / rate, rows * spec.parameters / speed)
            totals["attention floor"] += max(cached / rate, pairs / peak)
        return totals


def timing(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def timed(*args: Any) -> Any:
        began = time.perf_counter()
        result = function(*args)
        seconds.append(time.perf_counter() - began)
        return result

    return timed


def profile(
    model: str, quantize: str | None, conversations: list[list[dict[str, str]]], max_tokens: int, keeps_prefix: bool
) -> None:
    llm = LLM(model, quantize=quantize, device="cpu")
    engine, draft, ranking = llm.session.engine, llm.session.engine.drafter.sources["model"], list[float]()
    meters = {
        "Target": Meter(llm.session.target, engine.scheduler.cache, engine._forward._program),
        "Draft": Meter(draft._model, draft._cache, draft._forward._program),
    }
    llm.session.target.backend.rank = timing(llm.session.target.backend.rank, ranking)
    logs, seconds, tokens, rates = [ranking, *(meter.passes for meter in meters.values())], 0.0, 0, []
    for conversation in conversations:
        forget_text(llm, keeps_prefix)
        lengths = list(map(len, logs))
        stream = llm.stream(conversation, SamplingParams(max_tokens=max_tokens, temperature=0))
        next(stream)
        for log, length in zip(logs, lengths, strict=True):
            del log[length:]  # the prompt's
        began = time.perf_counter()
        tokens += sum(len(chunk.token_ids) for chunk in stream)
        seconds += time.perf_counter() - began
        rates.append(bandwidth())
    rate, peak = sum(rates) / len(rates), max(peaks().multiply_adds_per_second(usable_cores()) for _ in range(5))
    steps, rest = len(meters["Target"].passes), seconds - sum(ranking)
    print(f"{rate / 1e9:.1f} GB/s, {peak / 1e9:.0f} G multiply-adds a second. A step: {tokens / steps:.2f} tokens")
    for name, meter in meters.items():
        totals = meter.totals(rate, peak)
        print(f"{name}: {totals['passes'] / steps:.2f} passes of {totals['rows'] / totals['passes']:.1f} rows")
        for part in ("products", "attention"):
            rest -= totals[part]
            print(f"  {part}: {1000 * totals[part] / steps:.1f} ms, floor {1000 * totals[f'{part} floor'] / steps:.1f}")
    print(f"Sampling: {1000 * sum(ranking) / steps:.1f} ms")
    print(f"Python: {1000 * rest / steps:.1f} ms, {rest / seconds:.1%} of the step's {1000 * seconds / steps:.1f}")


def head_steps(model: str, drafter: str, conversations: list[list[dict[str, str]]], max_tokens: int) -> None:
    """All of a head's time counts, its reading of accepted tokens too. The floor is the weights that it multiplies."""
    read, linear, run = Counter[object](), CpuProgram.linear, CpuProgram.run
    counts = Counter[str]()

    def recorded(program: CpuProgram, x: Any, weights: Any, *more: Any) -> None:
        read[program] += weights.nbytes
        linear(program, x, weights, *more)

    def counted(program: CpuProgram, spans: list[Span]) -> None:
        began = time.perf_counter()
        run(program, spans)
        if program is not llm.session.engine._forward._program:
            counts.update(bytes=read[program], kernels=time.perf_counter() - began)

    CpuProgram.linear = recorded
    llm, CpuProgram.run = LLM(model, drafter, device="cpu"), counted
    head = llm.session.engine.drafter.sources[drafter.partition(":")[0]]
    grow, steps, ratios, totals = head._grow, list[float](), [], Counter[str]()
    head._grow = timing(grow, steps)
    for conversation in conversations:
        llm.reset()
        next(stream := llm.stream(conversation, SamplingParams(max_tokens=max_tokens, temperature=0)))
        counts.clear(), steps.clear()
        stats = list(stream)[-1].completion.stats
        if steps:
            floor = counts["bytes"] / bandwidth()
            ratios.append(stats.draft_seconds / floor)
            totals.update(counts, steps=len(steps), floor=floor, all=stats.draft_seconds, passes=stats.target_passes)
    each = ", ".join(f"{part} {1000 * totals[part] / totals['steps']:.2f}" for part in ("all", "kernels", "floor"))
    print(f"{totals['steps'] / totals['passes']:.2f} draft steps a pass. In ms for each: {each}")
    print(f"A draft step takes {spread(ratios)} times its floor")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("plain", "rows", "step", "head"))
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--drafter", help="for head")
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--prompts", type=Path, help="by default, the built-in set")
    parser.add_argument("--end", type=int)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--context", type=int, default=0, help="tokens of the file's articles before each prompt")
    options = parser.parse_args()
    if options.what == "plain":
        plain_share(options.model, options.quantize, rounds=15)
        return
    if options.what == "rows":
        overlap(options.model, options.quantize, rounds=9)
        return
    prompts = read_prompts(options.prompts, end=options.end)[:: options.every]
    if options.context:
        prompts = after_a_long_turn(prompts, options.prompts, options.context)
    conversations = [[*prompt.history, {"role": "user", "content": prompt.turns[0]}] for prompt in prompts]
    if options.what == "head":
        head_steps(options.model, options.drafter, conversations, options.max_tokens)
        return
    profile(options.model, options.quantize, conversations, options.max_tokens, bool(options.context))


if __name__ == "__main__":
    main()
