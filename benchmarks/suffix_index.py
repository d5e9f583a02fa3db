"""Replays Python's standard library through the suffix index, beside Arctic Inference's or at two sizes.

A request is 500 tokens of prompt and 1,500 of reply. Each step drafts a path of up to 8 tokens, and then
appends those that match, and one more. Every measurement has a process of its own.
"""

import argparse
import importlib.util
import multiprocessing
import sys
import sysconfig
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

PEERS = Path(__file__).resolve().parent.parent / "build/peers"
PROMPT, REQUEST, DEPTH, DRAFT = 500, 2000, 64, 8
REPLAYED = 325_000


def source_tokens(count: int) -> np.ndarray:
    """The standard library's top level, its packages, and if more is needed, the installed packages."""
    saved = PEERS / f"source-tokens-{count}.npy"
    if not saved.exists():
        from transformers import AutoTokenizer

        tokenizer, tokens = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), []
        library, packages = Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))
        nested = [path for path in sorted(library.glob("*/**/*.py")) if "site-packages" not in path.parts]
        for path in [*sorted(library.glob("*.py")), *nested, *sorted(packages.rglob("*.py"))]:
            if len(tokens) < count:
                tokens += tokenizer.encode(path.read_text(errors="replace"), verbose=False)
        PEERS.mkdir(parents=True, exist_ok=True)
        np.save(saved, np.array(tokens[:count], np.int32))
    return np.load(saved)


def new_cache(engine: str) -> Any:
    if engine == "forerun":
        from forerun.suffix import SuffixDecodingCache

        return SuffixDecodingCache(DEPTH)
    sys.path.append(str(PEERS / "arctic"))
    if not importlib.util.find_spec("arctic_inference"):
        raise SystemExit("Arctic Inference is not built; run benchmarks/build_arctic.sh")
    return importlib.import_module("arctic_inference.suffix_decoding").SuffixDecodingCache(DEPTH)


def replay(engine: str, cached: int = 0, total: int = REPLAYED) -> dict[str, float]:
    """The last tokens of `total` are replayed, into an index that already has `cached` of the others."""
    tokens, cache = source_tokens(total), new_cache(engine)
    requests = [tokens[at : at + REQUEST].tolist() for at in range(total - REPLAYED, total, REQUEST)]
    memory_before = psutil.Process().memory_info().rss
    for at in range(0, cached, REQUEST):
        cache.add_cached_response(-1 - at, tokens[at : at + REQUEST])
    appending = speculating = indexing = 0.0
    steps = replied = 0
    for number, text in enumerate(requests):
        began = time.perf_counter()
        cache.start_request(number, text[:PROMPT])
        indexing += time.perf_counter() - began
        at = PROMPT
        while at < len(text):
            context = text[at - DEPTH : at]
            began = time.perf_counter()
            draft = cache.speculate(number, context, DRAFT)
            speculating += time.perf_counter() - began
            guessed = [*draft.token_ids, None]
            run = text[at : at + 1 + next(n for n, token in enumerate(guessed) if text[at + n : at + n + 1] != [token])]
            began = time.perf_counter()
            cache.add_active_response(number, run)
            appending += time.perf_counter() - began
            at, steps, replied = at + len(run), steps + 1, replied + len(run)
        began = time.perf_counter()
        cache.stop_request(number)  # counted as appending, since Forerun indexes a reply's last suffixes here
        appending += time.perf_counter() - began
    return {
        "index the prompt, us a token": 1e6 * indexing / (PROMPT * len(requests)),
        "append, us a token": 1e6 * appending / replied,
        "speculate, us": 1e6 * speculating / steps,
        "memory, bytes a cached token": (psutil.Process().memory_info().rss - memory_before) / (cached + replied),
        "tokens a step": replied / steps,
    }


def compare(contenders: dict[str, tuple[Any, ...]], rounds: int) -> None:
    results: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, arguments in contenders.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[name].append(process.submit(replay, *arguments).result())
    (first, firsts), (second, seconds) = results.items()
    for figure in firsts[0]:
        ratios = [b[figure] / a[figure] for a, b in zip(firsts, seconds, strict=True)]
        values = [median(run[figure] for run in runs) for runs in (firsts, seconds)]
        spread = f"{median(ratios):.3f} ({min(ratios):.3f}-{max(ratios):.3f})"
        print(f"{figure}: {first} {values[0]:.4g}, {second} {values[1]:.4g}, ratio {spread}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("arctic", "scaling"))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.what == "arctic":
        source_tokens(REPLAYED)
        compare({"Forerun": ("forerun",), "Arctic": ("arctic",)}, options.rounds)
    else:
        source_tokens(total := 10**7 + REPLAYED)
        compare({f"{size} million": ("forerun", size * 10**6, total) for size in (1, 10)}, options.rounds)
