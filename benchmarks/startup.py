"""What a start costs: the processor time to a first token, and the memory that is neither weights nor KV cache."""

import argparse
import json
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from ratios import spread

PROMPT = "Why is the sea salty?"
LONG = 2000  # tokens
SMALL, LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def processor_seconds(command: list[str]) -> float:
    """Of all its threads, until it has exited."""
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"this failed: {shlex.join(command)}")
    return usage.ru_utime + usage.ru_stime


def first_token(peers: list[str], rounds: int) -> None:
    ours = [
        sys.executable,
        "-m",
        "forerun",
        "generate",
        PROMPT,
        "--model",
        SMALL,
        "--quantize",
        "int8",
        "--max-tokens",
        "1",
    ]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    commands = [ours, *map(shlex.split, peers)]
    _, *seconds = ([*map(processor_seconds, commands)] for _ in range(1 + rounds))  # the first round warms the caches
    for command, own in zip(commands, zip(*seconds, strict=True), strict=True):
        print(f"{spread(list(own))} s: {shlex.join(command)}")


def restart(model: str, prompts: Path | None, rounds: int) -> None:
    """Each run is a process of its own. The cache's files are dropped from memory, so that they come from disk."""
    from forerun.bench.prompts import read_prompts
    from forerun.loader import open_checkpoint

    tokenizer, ratios = open_checkpoint(model).tokenizer, []
    text = tokenizer.encode("\n\n".join(one.turns[0] for one in read_prompts(prompts)) * 8, verbose=False)
    for start in range(0, rounds * LONG, LONG):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            command = [sys.executable, "-m", "forerun", "generate", "-", "-m", model, "--prompt-cache", folder]
            command += ["--max-tokens", "16", "--seed", "1", "--logprobs", "0", "--json"]
            runs = []
            for _ in range(2):
                done = subprocess.run(
                    command,
                    input=tokenizer.decode(text[start : start + LONG]).encode(),
                    capture_output=True,
                    check=True,
                )
                runs.append(json.loads(done.stdout))
                for path in Path(folder).iterdir():
                    with path.open("rb") as file:
                        os.fsync(file.fileno())
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        cold, warm = (run["stats"]["prefill_seconds"] for run in runs)
        assert runs[0]["token_logprobs"] == runs[1]["token_logprobs"]
        print(f"{len(runs[0]['prompt_token_ids'])} tokens: {cold:.2f} s cold, and {warm:.2f} s after a restart")
        ratios.append(100 * warm / cold)
    print(f"The time to the first token after a restart, in percent of a cold one: {spread(ratios)}")


def memory(quantize: str | None) -> None:
    from forerun.llm import LLM, SamplingParams

    llm = LLM(LARGE, quantize=quantize, device="cpu")
    llm.chat([{"role": "user", "content": PROMPT}], SamplingParams(max_tokens=128))
    session, resident = llm.session, psutil.Process().memory_info().rss
    draft, weights, cached = session.engine.drafter.sources["model"], 0, 0
    for model, cache in ((session.target, session.engine.scheduler.cache), (draft._model, draft._cache)):
        matrices = [
            model.weights.embedding,
            model.weights.head,
            *(x for one in model.weights.layers for x in one.matrices),
        ]
        weights += sum({id(matrix): matrix.nbytes for matrix in matrices}.values())
        cached += cache._touched * cache.stores.page_bytes
    parts = {"Resident": resident, "weights": weights, "KV cache": cached, "all else": resident - weights - cached}
    print(", ".join(f"{name} {size / 1e9:.3f} GB" for name, size in parts.items()))


def gguf_memory(file: Path) -> None:
    """The peak of this process, through loading and one reply. A draft model would add its own weights."""
    from forerun.llm import LLM, SamplingParams

    began = time.perf_counter()
    llm = LLM(file, "none", device="cpu")
    loading = time.perf_counter() - began
    llm.chat([{"role": "user", "content": PROMPT}], SamplingParams(max_tokens=128))
    cache, size = llm.session.engine.scheduler.cache, file.stat().st_size
    cached = cache._touched * cache.stores.page_bytes
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"Loading {loading:.2f} s. Peak {peak / 1e9:.3f} GB, file {size / 1e9:.3f} GB, KV cache {cached / 1e9:.3f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("time", "memory", "restart"))
    parser.add_argument("--peer", action="append", default=[], help="another command to time, in turn with Forerun's")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--quantize", choices=("int8", "int4"), help="for memory")
    parser.add_argument("--model", type=Path, help="for memory, a GGUF file; for restart, any model")
    parser.add_argument("--prompts", type=Path, help="for restart")
    options = parser.parse_args()
    if options.what == "time":
        first_token(options.peer, options.rounds)
    elif options.what == "restart":
        restart(str(options.model or LARGE), options.prompts, options.rounds)
    elif options.model:
        gguf_memory(options.model)
    else:
        memory(options.quantize)


if __name__ == "__main__":
    main()
