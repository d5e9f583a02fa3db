"""Measures drafters: their speed under `auto`, early exits, and Jacobi on pictures. And plain decoding by format."""

import argparse
from pathlib import Path

from planner import Conversations, race, tokens_per_pass

from forerun import LLM, SamplingParams
from forerun.bench.prompts import read_prompts
from forerun.draft import ROOT, BaseDrafter, Budget, Draft, Sequence
from forerun.frontend.request import RequestOptions
from forerun.image.generator import ImageGenerator

PICTURES, WINDOW = 32, "chain:15"
_FIELDS = {
    "subject_area": {"enum": ["science", "history", "writing", "programming", "other"]},
    "needs_calculation": {"type": "boolean"},
    "short_summary": {"type": "string", "maxLength": 80},
}
SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}


class Neighbour(BaseDrafter):
    """Copies the token so many places back, over and over, and never looks at logits."""

    def __init__(self, places: int) -> None:
        self._places = places

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        drafts = []
        for seq, budget in zip(seqs, budgets, strict=True):
            pattern = seq.tokens[-self._places if seq.generated >= self._places else -1 :]
            tokens = (pattern * budget.depth)[: budget.depth]
            drafts.append(Draft(tokens, range(ROOT, len(tokens) - 1), [0.5] * len(tokens)))
        return drafts


def pictures(model: str) -> None:
    painters = {"none": ImageGenerator(model, drafter="none")}
    for name, places in (("left", 1), ("above", painters["none"].checkpoint.side)):
        painters[f"copying {name}"] = ImageGenerator(model, drafter=Neighbour(places), tree=WINDOW)
    for rule in ("match", "rejection"):
        for init in ("left", "above", "random"):
            options = {"jacobi": {"init": init}}
            painters[f"jacobi, {rule}, {init}"] = ImageGenerator(
                model, tree=WINDOW, verify=rule, drafter_options=options
            )
    painters["jacobi, auto"] = ImageGenerator(model)
    stats: dict[str, list] = {name: [] for name in painters}
    for seed in range(PICTURES):
        for name, generator in painters.items():
            stats[name].append(generator.paint(SamplingParams(temperature=1, seed=seed))[0].stats)
    for name, each in stats.items():
        gain = 1 + sum(one.accepted for one in each) / sum(one.target_passes for one in each)
        speed = sum(one.decode_seconds for one in stats["none"]) / sum(one.decode_seconds for one in each)
        print(f"{name}: {gain:.2f} tokens a pass, {speed:.2f} times as fast")


def exits(model: str, conversations: Conversations, params: SamplingParams) -> None:
    """Acceptance at the middle layer, and the loss on the prompts themselves, which no model wrote."""
    plain = LLM(model, "none")
    middle = plain.session.target.spec.layers // 2
    accepted = tokens_per_pass(plain.with_drafter(f"layerskip:{middle}", "chain:1"), conversations, params) - 1
    texts = [plain.tokenizer.encode(conversation[0]["content"])[:256] for conversation in conversations]
    choices = plain.session.requests(texts, SamplingParams(max_tokens=1), RequestOptions(scores_prompt=True))
    list(plain.session.run(choices))
    scores = [score for choice in choices for score, _ in choice.seq.prompt_scores]
    print(f"{model}: {accepted:.1%} accepted after {middle} layers; loss {-sum(scores) / len(scores):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "formats", "exits", "pictures"))
    parser.add_argument("model")
    parser.add_argument(
        "drafters", nargs="*", help="for `speed`: the first two are baselines. For `formats`: GGUF files"
    )
    parser.add_argument("--prompts", type=Path, help="by default, the built-in set")
    parser.add_argument("--tree", default="auto")
    parser.add_argument("--end", type=int)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--thinking", action="store_true", help="for a model that can reason")
    parser.add_argument("--predict", action="store_true", help="give each prompt as its own prediction, as for edits")
    parser.add_argument("--json", action="store_true", help="constrain each reply to a schema of three fields")
    options = parser.parse_args()
    prompts = read_prompts(options.prompts, end=options.end)[:: options.every]
    conversations = [[{"role": "user", "content": prompt.turns[0]}] for prompt in prompts]
    schema = SCHEMA if options.json else None
    params = SamplingParams(max_tokens=options.max_tokens, temperature=options.temperature, seed=0, json_schema=schema)
    if options.what == "pictures":
        pictures(options.model)
    elif options.what == "formats":
        llms = {options.model: LLM(options.model, "none", quantize=options.quantize)}
        race(
            llms | {file: LLM(file, "none") for file in options.drafters}, conversations, params, enable_thinking=False
        )
    elif options.what == "exits":
        exits(options.model, conversations, params)
    else:
        plain = LLM(options.model, "none", quantize=options.quantize)
        llms = {name: plain if name == "none" else plain.with_drafter(name, options.tree) for name in options.drafters}
        race(
            llms, conversations, params, baselines=2, predicts_prompt=options.predict, enable_thinking=options.thinking
        )


if __name__ == "__main__":
    main()
