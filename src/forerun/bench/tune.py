"""Sequoia's three steps on the user's machine: measure acceptance, measure costs, and search for the best tree."""

from collections.abc import Sequence
from typing import Any

from forerun.bench.prompts import Prompt
from forerun.bench.runs import check_prompts, complete, with_progress
from forerun.bench.trace import Trace
from forerun.errors import DrafterError, OptionError
from forerun.llm import LLM
from forerun.planner import Load
from forerun.planner.sequoia import Tuned, fastest_tree
from forerun.sampling import SamplingParams


def tune_on_model(
    arguments: dict[str, Any],
    prompts: Sequence[Prompt],
    params: SamplingParams,
    raw: bool,
    width: int,
    rows: int,
    levels: int,
) -> tuple[Tuned, dict[str, Any]]:
    """It decodes with trees of one level and `width` children, and counts which child is accepted."""
    if arguments["drafter"] == "none":
        raise OptionError("the drafter is none, so there is no tree to tune")
    arguments = arguments | {"tree": str(width)}
    llm = LLM(**arguments)
    check_prompts(llm, prompts, params, raw)
    trace, completions = Trace(llm), []
    for prompt in with_progress(prompts, "Measuring acceptance"):
        llm.reset()
        completions.append(complete(llm, [*prompt.history, {"role": "user", "content": prompt.turns[0]}], params, raw))
    drafter = completions[0].stats.drafter
    if not trace.first_ranks:
        raise DrafterError(
            f"{drafter} had no token accepted in {trace.passes} passes; "
            f"try --drafter {llm.session.advice.alternative().name}, or more --max-tokens"
        )

    # A reply's last pass has no draft, as it needs none.
    trials = max(trace.passes - sum(c.finish_reason == "length" for c in completions), trace.offered[1])
    acceptance = [trace.first_ranks[rank] / trials for rank in range(width)]
    level_seconds = sum(completion.stats.draft_seconds for completion in completions) / trials
    context = sum(len(c.prompt_token_ids) + len(c.token_ids) // 2 for c in completions) // len(completions)
    pass_seconds = {size: trace.costs(Load(size, context, size * context)) for size in range(1, rows + 1)}
    tuned, per_token = fastest_tree(acceptance, pass_seconds, level_seconds, levels)
    return tuned, {
        "predicted_speedup": pass_seconds[1] / per_token,
        "acceptance": acceptance,
        "draft_seconds": level_seconds,
        "model": arguments["model"],
        "drafter": drafter,
        "verify": arguments["verify"],
    }
