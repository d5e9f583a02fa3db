"""`forerun bench`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from forerun.cli.options import DRAFTER_HELP, AsJson, ModelFlags, PromptFlags, SamplingFlags, with_flag_groups
from forerun.errors import OptionError


@with_flag_groups
def bench(
    *,
    model: ModelFlags,
    drafter: Annotated[list[str] | None, Option(help=f"{DRAFTER_HELP} Repeat it to compare several.")] = None,
    prompts: PromptFlags,
    prompt_tokens: Annotated[int | None, Option(min=1, help="With --raw: cut each prompt to this many tokens.")] = None,
    turns: Annotated[int, Option(min=1, help="The most turns to run of each conversation.")] = 1,
    warm: Annotated[bool, Option("--warm", help="Let drafters and the cache keep what earlier prompts left.")] = False,
    memory: Annotated[bool, Option(help="Measure peak memory, in a fresh process for each drafter.")] = True,
    sampling: SamplingFlags,
    report: Annotated[Path | None, Option(metavar="DIR", help="Write report.json and report.html here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare drafters with plain decoding, on your prompts or a built-in set.

    Replies have at most 128 tokens and the seed is 17, unless you say otherwise. A corpus is never written to.
    """
    if prompt_tokens and not prompts.raw:
        raise OptionError("--prompt-tokens would cut the chat template; add --raw")
    params, arguments, chosen = sampling.repeatable(max_tokens=128), model.cold_arguments(prompts.raw), prompts.read()

    from forerun.bench.compare import Method, compare_drafters
    from forerun.bench.report import prepare_folder, write_report
    from forerun.bench.tables import print_report

    if report:
        prepare_folder(report)
    method = Method(turns, prompts.raw, prompt_tokens, warm)
    results = compare_drafters(arguments, drafter or ["auto"], chosen, params, method, memory)
    if as_json:
        print(json.dumps(results))
    else:
        print_report(results)
    if report:
        print(f"The report is {write_report(report, results)}", file=sys.stderr)
    if any(run["exact"] and not run["same_text"] for run in results["runs"]):
        raise typer.Exit(1)
