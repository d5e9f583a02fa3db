"""`forerun check`."""

import json
from typing import Annotated, Any

import typer
from typer import Option

from forerun.cli.options import DRAFTER_HELP, AsJson, ModelFlags, PromptFlags, SamplingFlags, with_flag_groups

_DEPTHS_SHOWN = 8


@with_flag_groups
def check(
    *,
    model: ModelFlags,
    drafter: Annotated[str, Option(help=DRAFTER_HELP)] = "auto",
    prompts: PromptFlags,
    sampling: SamplingFlags,
    as_json: AsJson = False,
) -> None:
    """Check that a drafter fits a model, changes nothing and gains something.

    With the drafter auto, it also ranks the other drafters that auto considered.

    Exits 1 if the output differs or nothing is accepted. Replies have at most 48 tokens, unless you say otherwise.
    """
    params, arguments, chosen = sampling.repeatable(max_tokens=48), model.cold_arguments(prompts.raw), prompts.read()

    from forerun.bench.check import check_drafter_on
    from forerun.bench.compare import read_only_corpus

    with read_only_corpus(arguments | {"drafter": drafter}) as arguments:
        result = check_drafter_on(arguments, chosen, params, prompts.raw)
    print(json.dumps(result) if as_json else "\n".join(_describe(result, model.model)))
    if not result["ok"]:
        raise typer.Exit(1)


def _describe(result: dict[str, Any], model: str) -> list[str]:
    lines = [f"Fit:        {result['drafter']} drafts for {model}"]
    greedily = ", when greedy; this rule keeps only the distribution of samples" if result["compared_greedily"] else ""
    lines += [
        f"Output:     {'a near tie, from rounding' if one['is_rounding'] else 'DIFFERENT'}, "
        f"at token {one['token']} of prompt {one['prompt']} (logit gap {one['logit_gap']:.2g})"
        for one in result["differences"]
    ] or [f"Output:     identical to plain decoding{greedily}"]
    lines.append(
        f"Accepted:   {result['accepted']} tokens in {result['passes']} passes of {result['mean_rows']:.1f} rows"
    )
    for depth, offered in enumerate(result["offered_by_depth"][:_DEPTHS_SHOWN]):
        accepted = sum(counts[depth] for counts in result["accepted_by_depth"].values())
        lines.append(f"  depth {depth + 1}:  {accepted / offered:.0%} of {offered}")
    low, high = result["speedup_range"]
    lines.append(
        f"Speed-up:   {result['speedup']:.2f}x ({low:.2f}-{high:.2f}); predicted {result['predicted_speedup']:.2f}x"
    )
    for place, one in enumerate(result["ranking"]):
        found = one.get("error") or f"{one['speedup']:.2f}x, {one['tokens_per_pass']:.2f} tokens a pass"
        lines.append(f"{'' if place else 'Ranking:':12}{one['drafter']}: {found}")
    return lines + [f"To change:  {advice}" for advice in result["advice"] or ["nothing"]]
