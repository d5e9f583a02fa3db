"""`forerun bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from forerun.cli.options import DRAFTER_HELP, AsJson, ModelFlags, SamplingFlags, with_flag_groups


@with_flag_groups
def bench(
    *,
    model: ModelFlags,
    drafter: Annotated[list[str] | None, Option(help=f"{DRAFTER_HELP} Repeat it to compare several.")] = None,
    prompts: Annotated[Path | None, Option(help="JSONL, a JSON array, or text with a prompt on each line.")] = None,
    start: Annotated[int, Option(min=0, help="Skip this many prompts.")] = 0,
    end: Annotated[int | None, Option(min=1, help="Stop before this prompt, counting from 0.")] = None,
    every: Annotated[int, Option(min=1, help="Of those, take every Nth prompt.")] = 1,
    turns: Annotated[int, Option(min=1, help="The most turns to run of each conversation.")] = 1,
    raw: Annotated[bool, Option("--raw", help="Continue the prompts as they are, with no chat template.")] = False,
    warm: Annotated[bool, Option("--warm", help="Let drafters and the cache keep what earlier prompts left.")] = False,
    memory: Annotated[bool, Option(help="Measure peak memory, in a fresh process for each drafter.")] = True,
    sampling: SamplingFlags,
    as_json: AsJson = False,
) -> None:
    """Compare drafters with plain decoding, on your prompts or a built-in set.

    Replies have at most 128 tokens and the seed is 17, unless you say otherwise. A corpus is never written to.
    """
    defaults = {"max_tokens": max(128, sampling.min_tokens or 0), "seed": 17}
    params = sampling.params(**{name: value for name, value in defaults.items() if getattr(sampling, name) is None})
    arguments = model.arguments()

    from forerun.bench.prompts import read_prompts

    chosen = read_prompts(prompts, start, end)[::every]

    from forerun.bench.compare import Method, compare_drafters
    from forerun.bench.tables import print_report

    report = compare_drafters(arguments, drafter or ["auto"], chosen, params, Method(turns, raw, warm), memory)
    if as_json:
        print(json.dumps(report))
    else:
        print_report(report)
    if any(run["exact"] and not run["same_text"] for run in report["runs"]):
        raise typer.Exit(1)
