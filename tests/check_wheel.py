"""Run it where a wheel is installed. It needs nothing else.

The vector kernels must be found, `forerun doctor` must pass, and speculation must change no bit and be accepted. The
bits can be saved, and compared with those of another system that has the same instruction sets.
"""

import argparse
import json
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from forerun import LLM, SamplingParams
from forerun.ops import devices

CHAT = [{"role": "user", "content": "Say this twice: the quick brown fox jumps over the lazy dog."}]
SAMPLED = {"temperature": 0.9, "min_p": 0.02, "top_p": 0.95, "seed": 1}


def bits(llm, params, chat=CHAT):
    """JSON keeps every bit of a float."""
    replies = llm.chat([chat, chat], [params, replace(params, **SAMPLED)])
    return json.loads(json.dumps([[one.token_ids, one.token_logprobs, one.top_logprobs] for one in replies]))


def of_real_model(model, tokens):
    params = SamplingParams(max_tokens=tokens, logprobs=5, ignore_eos=True, temperature=0)
    with LLM(model, "none") as plain:
        expected = bits(plain, params)
        speculating = plain.with_drafter("suffix", "rows:8")
        assert bits(speculating, params) == expected
        [again] = speculating.chat(CHAT, params)
        assert again.stats.accepted > 0
    print(f"{Path(model).name} is exact, and says {again.text!a}", flush=True)
    return expected


def of_tiny_model(folder, device):
    picture, adapter = folder / "picture.jpg", folder / "adapter"
    parts = [{"type": "image", "image": picture}] * picture.exists() + [{"type": "text", "text": "Once upon " * 20}]
    with LLM(folder, "none", device=device, lora=adapter if adapter.exists() else None) as llm:
        return bits(
            llm, SamplingParams(max_tokens=30, logprobs=5, ignore_eos=True), [{"role": "user", "content": parts}]
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--tiny", type=Path, help="a folder that support/every_family.py has filled")
    parser.add_argument("--save", type=Path)
    parser.add_argument("--same-as", type=Path)
    options = parser.parse_args()

    best = devices()[0]
    assert best != "cpu:portable", "no vector kernels were found"
    subprocess.run([sys.executable, "-m", "forerun", "doctor"], check=True)
    found = {f"{best} {Path(model).name}": of_real_model(model, options.tokens) for model in options.models}
    expected = json.loads(options.same_as.read_text()) if options.same_as else {}
    for folder in sorted(options.tiny.iterdir()) if options.tiny else ():
        for device in devices()[:-1]:
            if (key := f"{device} {folder.name}") in expected or not expected:
                found[key] = of_tiny_model(folder, device)
    if options.save:
        options.save.write_text(json.dumps(found))
    if options.same_as:
        shared = found.keys() & expected.keys()
        different = sorted(key for key in shared if found[key] != expected[key])
        assert shared, "the two have no instruction set in common"
        assert not different, different
        print(f"{platform.system()} on {platform.machine()} gives the same tokens and logprobs in {len(shared)} cases")


if __name__ == "__main__":
    main()
