"""Runs engines in turn on the same prompts, and prints each one's speed over the first one's."""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path

from contenders import FORERUN, LLAMA_CPP, SHORT, TRANSFORMERS, Task, label_of, open_contender
from ratios import spread

from forerun import system
from forerun.bench.prompts import read_prompts
from forerun.bench.runs import Record, run_interleaved, summarise
from forerun.bench.tables import print_report


def print_prefill(records: list[Record], names: list[str]) -> None:
    seconds = {name: [record["prefill_seconds"] for record in records if record["name"] == name] for name in names}
    for name in names[1:]:
        ratios = [theirs / ours for theirs, ours in zip(seconds[names[0]], seconds[name], strict=True)]
        print(f"Prefill speed, {name}: {spread(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    settings = f"{{{','.join(FORERUN)},drop-in}}/DRAFTER, llama.cpp/{{{','.join(LLAMA_CPP)}}}"
    settings += ", openvino/{plain,draftN,lookupN} on its own weights"
    settings += (
        f", transformers/{{{','.join(TRANSFORMERS)}}}, or LABEL='PROGRAM FLAGS' for any server like llama-server"
    )
    parser.add_argument("contenders", nargs="+", help=settings)
    parser.add_argument("--model", type=Path, help="a GGUF file that all contenders run")
    parser.add_argument("--prompts", type=Path, help="by default, the built-in set")
    parser.add_argument("--end", type=int, help="stop before this prompt")
    parser.add_argument("--every", type=int, default=1, help="use every Nth prompt")
    parser.add_argument("--short", action="store_true", help=f"and of those, the ones of at most {SHORT} characters")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--save", type=Path, help="write every run to this JSON file")
    arguments = parser.parse_args()

    prompts = read_prompts(arguments.prompts, end=arguments.end)[:: arguments.every]
    if arguments.short:
        prompts = [prompt for prompt in prompts if len(prompt.turns[0]) <= SHORT]
    task = Task(arguments.max_tokens, arguments.quantize, arguments.temperature, arguments.model)
    with ExitStack() as resources:
        contenders = {label_of(name): open_contender(name, task, resources) for name in arguments.contenders}
        for contender in contenders.values():
            contender([{"role": "user", "content": "Say only the word hello."}])  # to warm up
        records = run_interleaved(contenders, prompts)
    if arguments.save:
        arguments.save.write_text(json.dumps(records))
    where = {"processor": system.processor(), "threads": system.usable_cores()}
    print_report({"summary": summarise(records), "machine": where, "peak_memory_bytes": {}})
    lengths = [record["prompt_tokens"] for record in records]
    print(f"The prompts have {min(lengths)} to {max(lengths)} tokens.")
    print_prefill(records, list(contenders))


if __name__ == "__main__":
    main()
