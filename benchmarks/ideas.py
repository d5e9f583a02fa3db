"""Races other ways to draft against the default, pass by pass."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from contenders import DRAFT, TARGET, after_a_long_turn
from planner import race

from forerun import LLM, SamplingParams
from forerun.bench.prompts import read_prompts
from forerun.ops import WeightFormat

KEPT_TOKENS = 24_576  # half of the vocabulary. A tokenizer numbers its merges from the commonest on


def with_options(plain: LLM, draft: str = DRAFT, **options: object) -> LLM:
    return plain.with_drafter(f"suffix+model:{draft}", drafter_options={"model": options})


def trimmed(plain: LLM) -> LLM:
    llm = with_options(plain)
    drafter = llm._session.engine.drafter.sources["model"]
    model, spec = drafter._model, drafter._model.spec
    model.weights = model.weights._replace(
        head=model.backend.matrix([model.embeddings().head[:KEPT_TOKENS]], WeightFormat.INT8)
    )
    model.spec = replace(spec, vocabulary=KEPT_TOKENS)
    drafter._forward, model.spec = model.bind(drafter._cache, 256), spec
    return llm


IDEAS: dict[str, Callable[[LLM], LLM]] = {
    "plain": lambda plain: plain,
    "default": with_options,
    "int8-draft": lambda plain: with_options(plain, quantize="int8"),
    "int4-draft": lambda plain: with_options(plain, quantize="int4"),
    "trimmed": trimmed,
    "no-window": lambda plain: with_options(plain, window=8192),
    "window-512": lambda plain: with_options(plain, window=512),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ideas", nargs="+", choices=IDEAS, help="the first is the baseline")
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--prompts", type=Path, help="by default, the built-in set")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--context", type=int, default=0, help="tokens of the file's articles before each prompt")
    options = parser.parse_args()
    prompts = read_prompts(options.prompts)[:: options.every]
    if options.context:
        prompts = after_a_long_turn(prompts, options.prompts, options.context)
    conversations = [[*prompt.history, {"role": "user", "content": prompt.turns[0]}] for prompt in prompts]
    plain = LLM(options.model, "none", quantize=options.quantize, device="cpu")
    llms = {name: IDEAS[name](plain) for name in options.ideas}
    params = SamplingParams(max_tokens=options.max_tokens, temperature=0)
    race(llms, conversations, params, keeps_prefix=bool(options.context), enable_thinking=False)


if __name__ == "__main__":
    main()
