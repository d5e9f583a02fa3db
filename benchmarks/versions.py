"""Compares this Forerun with another version of it: every bit of output, or the speed.

The other one is named by its environment's Python. Each runs in a process of its own, through the public interface.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ratios import spread

from forerun.bench.prompts import read_prompts
from forerun.ops import devices

sys.path.append(str(Path(__file__).parent.parent / "tests"))

_WORKER = """
import json, sys
from forerun import LLM, SamplingParams

loaded = None
for line in sys.stdin:
    arguments, text, params = json.loads(line)
    if arguments != loaded:
        llm = None
        llm, loaded = LLM(**arguments), arguments
    llm.reset()
    [done] = (llm.generate if isinstance(text, str) else llm.chat)(text, SamplingParams(**params))
    output = done.prompt_token_ids, done.token_ids, done.text, done.token_logprobs, done.top_logprobs
    print(json.dumps([output, done.stats.prefill_seconds, done.stats.decode_seconds]), flush=True)
"""
_SAMPLING = [{"temperature": 0}, {"temperature": 0.9, "top_p": 0.95, "seed": 3}]


class Version:
    def __init__(self, python: str) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._cache = tempfile.TemporaryDirectory()  # or one version would replace the other's files
        environment = os.environ | {"FORERUN_CACHE_DIR": self._cache.name}
        self._process = subprocess.Popen([python, "-P", "-c", _WORKER], env=environment, text=True, bufsize=1, **pipes)

    def ask(self, arguments: dict[str, Any], text: Any, **params: Any) -> Any:
        """The output, and the seconds of prefill and of decoding."""
        print(json.dumps([arguments, text, params]), file=self._process.stdin)
        return json.loads(self._process.stdout.readline())


def tiny_models(folder: Path) -> list[str]:
    import torch

    from support import families, tiny

    cases = itertools.product(families.CASES.values(), (torch.bfloat16, torch.float16, torch.float32))
    return [tiny.save(folder / str(number), dtype=dtype, **case) for number, (case, dtype) in enumerate(cases)]


def compare_bits(versions: list[Version], models: list[str], kv_dtype: str | None) -> None:
    count, text = 0, read_prompts(None)[0].turns[0]
    for model, quantize, device in itertools.product(models, (None, "int8", "int4"), devices()[:-1]):
        arguments = {"model": model, "drafter": "none", "quantize": quantize, "device": device}
        arguments |= {"kv_dtype": kv_dtype} if kv_dtype else {}
        for sampling in _SAMPLING:
            ours, theirs = (one.ask(arguments, text, max_tokens=24, logprobs=5, **sampling)[0] for one in versions)
            if ours != theirs:
                raise SystemExit(f"The output differs for {arguments} and {sampling}")
            count += 1
    print(f"Tokens, text and logprobs are the same in all {count} runs, of {len(models)} models")


def compare_speed(versions: list[Version], arguments: dict[str, Any], options: argparse.Namespace) -> None:
    prefill, decode = [], []
    for version in versions:
        version.ask(arguments, "Hi", max_tokens=8)
    for number, prompt in enumerate(read_prompts(options.prompts)[:: options.every]):
        messages, turn = [{"role": "user", "content": prompt.turns[0]}], -1 if number % 2 else 1
        ours, theirs = [
            one.ask(arguments, messages, max_tokens=options.max_tokens, temperature=0) for one in versions[::turn]
        ][::turn]
        prefill.append(theirs[1] / ours[1])
        if ours[0][1] != theirs[0][1]:
            print(f"The replies to {prompt.place} differ, so their speeds are those of two texts")
        if ours[2] and theirs[2]:
            decode.append((len(ours[0][1]) - 1) / ours[2] / ((len(theirs[0][1]) - 1) / theirs[2]))
    print(f"Speed over the other version: decoding {spread(decode)}, prefill {spread(prefill)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("bits", "speed"))
    parser.add_argument("python", help="of the other version")
    parser.add_argument("--model", action="append", help="for bits, by default a tiny one of each family and precision")
    parser.add_argument("--kv-dtype", help="for bits")
    parser.add_argument("--drafter", default="auto")
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--prompts", type=Path, help="by default, the built-in set")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    versions = [Version(sys.executable), Version(options.python)]
    if options.what == "speed":
        for model in options.model or ["HuggingFaceTB/SmolLM2-1.7B-Instruct"]:
            compare_speed(versions, {"model": model, "drafter": options.drafter, "quantize": options.quantize}, options)
        return
    with tempfile.TemporaryDirectory() as folder:
        compare_bits(versions, options.model or tiny_models(Path(folder)), options.kv_dtype)


if __name__ == "__main__":
    main()
