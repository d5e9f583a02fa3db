"""How often a draft model drafts the target's next token, by how much of a long prompt it has read.

The prompts are Forerun's own manual and source, with model-written questions, so that no other benchmark is tuned on.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from forerun import LLM, SamplingParams
from forerun.cache import BlockTable, KVBudget
from forerun.loader import open_checkpoint
from forerun.models import Model, load_model
from forerun.ops import WeightFormat, open_backend

ROOT = Path(__file__).parent.parent
TASKS = {
    ("docs/trees.md", "docs/self-drafting.md", "docs/drafters.md", "docs/architecture.md"): [
        "Summarise these pages in one paragraph.",
        "How does the planner decide when to back off?",
        "What is lookahead decoding, and when would I use it?",
        "Write a short email that tells a colleague about the verification rules.",
    ],
    ("src/forerun/cache/paged.py", "src/forerun/cache/prefix_tree.py", "src/forerun/cache/budget.py"): [
        "Explain what this code does.",
        "Write a unit test for the method `reserve`.",
        "What happens when the cache is full?",
        "Write the class `BlockTable` as this code uses it.",
    ],
}
WINDOWS, STARTS = (128, 256, 512, 1024, 2048, 4096), (0, 4, 64)
MATCH = 3  # tokens. After as many that occurred before, a lookup has a draft token of its own


def write_replies(target: str, length: int) -> list[tuple[list[int], list[int]]]:
    llm, replies = LLM(target, "none", quantize="int4", kv_cache_gb=4), []
    for files, questions in TASKS.items():
        text = llm.tokenizer.decode(
            llm.tokenizer.encode("\n\n".join((ROOT / one).read_text() for one in files))[:length]
        )
        chats = [[{"role": "user", "content": f"{text}\n\n{question}"}] for question in questions]
        replies += [(one.prompt_token_ids, one.token_ids) for one in llm.chat(chats, SamplingParams(max_tokens=128))]
    return replies


def found_by_lookup(prompt: list[int], reply: list[int]) -> np.ndarray:
    text, follower, found = prompt + reply, {}, []
    for at in range(MATCH, len(text)):
        found.append(follower.get(before := tuple(text[at - MATCH : at])) == text[at])
        follower[before] = text[at]
    return np.array(found[-len(reply) :])


class Predictor:
    def __init__(self, model: Model) -> None:
        self._cache = model.new_cache(KVBudget(10**9, "auto", 10**9))
        self._forward = model.bind(self._cache, 512)

    def is_right(self, prompt: list[int], reply: list[int]) -> np.ndarray:
        text = prompt + reply[:-1]
        slots = self._cache.open(prompt[:-1], len(text)) or BlockTable()
        for start in range(slots.length, len(prompt) - 1, 512):
            self._forward.run([slots.span(prompt[:-1][start : start + 512], start)])
        logits = self._forward.run([slots.span(text[len(prompt) - 1 :], len(prompt) - 1, outputs=len(reply))])
        slots.length = len(text)
        self._cache.release(slots, text)
        return logits.argmax(1) == reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with the target's tokenizer")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--replies", type=Path, required=True, help="a file that keeps the target's replies")
    arguments = parser.parse_args()
    if not arguments.replies.exists():
        arguments.replies.write_text(json.dumps(write_replies(arguments.target, arguments.tokens)))
    replies = json.loads(arguments.replies.read_text())
    predictor = Predictor(load_model(open_checkpoint(arguments.draft), open_backend("cpu"), WeightFormat.INT8))
    by_lookup = np.concatenate([found_by_lookup(*one) for one in replies])
    print(f"{len(by_lookup)} tokens; a lookup finds {by_lookup.mean():.1%}. The draft alone, and with the lookup:")
    print("last tokens read", *(f"and the first {start:<2}" for start in STARTS), sep="   ")
    for window in WINDOWS:
        cut = max(arguments.tokens - window, 0)
        each = (
            np.concatenate(
                [predictor.is_right(prompt[: min(start, cut)] + prompt[cut:], reply) for prompt, reply in replies]
            )
            for start in STARTS
        )
        print(
            f"{window:>16}",
            *(f"{right.mean():>9.1%} {(right | by_lookup).mean():.1%}" for right in each),
            sep="    ",
            flush=True,
        )


if __name__ == "__main__":
    main()
