"""`forerun check`'s answers: is the output the same, what is accepted, what is gained, and what should change."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from forerun.bench.prompts import Prompt
from forerun.bench.runs import Contender, Messages, Record, check_prompts, complete, run_interleaved
from forerun.bench.trace import Trace
from forerun.drafters import auto
from forerun.drafters.config import methods_of
from forerun.errors import ForerunError, OptionError
from forerun.llm import LLM
from forerun.ops import devices
from forerun.outputs import Completion
from forerun.sampling import SamplingParams
from forerun.utils.log import notice

_NEAR_TIE = 0.01  # a logit gap that rounding can close
_CLEAR_LEAD = 1.05
_STEADY_TREE = "rows:5"


def check_drafter_on(arguments: dict[str, Any], prompts: Sequence[Prompt], params: SamplingParams, raw: bool) -> Record:
    """Loading raises if the drafter does not fit the model."""
    if arguments["drafter"] == "none":
        raise OptionError("the drafter is none, so there is nothing to check")
    llm = LLM(**arguments)
    check_prompts(llm, prompts, params, raw)
    llms = {"plain": llm.with_drafter("none"), "timed": llm}
    if arguments["tree"] == "auto":  # it backs off from a poor drafter, which would leave nothing to judge
        own = {name: arguments[name] for name in ("drafter_options", "corpus")}
        llms["steady"] = llm.with_drafter(llm.session.drafter_name, _STEADY_TREE, **own)
    judged, params = list(llms)[-1], replace(params, logprobs=2)
    rivals, missing = _rivals(llm, arguments) if arguments["drafter"] == "auto" else ({}, [])
    traces = {name: Trace(llms[name]) for name in ("timed", judged)}
    records, differences = _compare(llms | rivals, prompts, params, raw)
    runs = {name: [run for run in records if run["name"] == name] for name in traces}
    drafting = {name: sum(run["draft_seconds"] for run in runs[name]) for name in traces}
    speedups = [run["speedup"] for run in runs["timed"] if run["speedup"]]
    if not speedups:
        raise OptionError(
            "every reply ended at its first token, so nothing was drafted; raise --max-tokens or change --prompts"
        )
    result: Record = traces[judged].summary(drafting[judged]) | {
        "drafter": runs["timed"][0]["drafter"],
        "accepted": sum(run["accepted"] for run in runs[judged]),
        "draft_share": drafting[judged] / sum(run["decode_seconds"] for run in runs[judged]),
        "speedup": statistics.median(speedups),
        "speedup_range": [min(speedups), max(speedups)],
        "predicted_speedup": traces["timed"].predicted_speedup(drafting["timed"]),
        "compared_greedily": arguments["verify"] != "match" and not runs["timed"][0]["exact"],
    }
    if result["compared_greedily"]:  # a rejection rule keeps the distribution, and not the text for a seed
        pair = {name: llms[name] for name in ("plain", judged)}
        _, differences = _compare(pair, prompts, replace(params, temperature=0), raw)
    result["differences"] = differences
    result["ok"] = result["accepted"] > 0 and all(difference["is_rounding"] for difference in differences)
    result["ranking"] = _ranking(records, ["timed", *rivals]) + missing if arguments["drafter"] == "auto" else []
    return result | {"advice": _advice(result, arguments, llm.session.advice.alternative().name)}


def _rivals(llm: LLM, arguments: dict[str, Any]) -> tuple[dict[str, LLM], list[Record]]:
    """The other candidates of `auto` that may gain anything, and those of them that cannot be had."""
    session, options, rivals, missing = llm.session, arguments["drafter_options"] or {}, {}, []
    for one in auto.candidates(session.target):
        if one.speedup >= 1 and one.name != session.drafter_name:
            notice(f"also trying {one.name}{one.needs}")
            own = {method: options[method] for method in methods_of(one.name) if method in options}
            try:
                rivals[one.name] = llm.with_drafter(
                    one.name, arguments["tree"], drafter_options=own, corpus=arguments["corpus"]
                )
            except (ForerunError, MemoryError) as error:
                missing.append({"drafter": one.name, "error": str(error) or "memory ran out"})
    return rivals, missing


def _ranking(records: list[Record], names: list[str]) -> list[Record]:
    """Fastest first."""
    ranked = []
    for name in names:
        runs = [run for run in records if run["name"] == name and run["speedup"]]
        figures = {key: statistics.median(run[key] for run in runs) for key in ("speedup", "tokens_per_pass") if runs}
        ranked += [{"drafter": runs[0]["drafter"], **figures}] if runs else []
    return sorted(ranked, key=lambda one: -one["speedup"])


def _compare(
    llms: dict[str, LLM], prompts: Sequence[Prompt], params: SamplingParams, raw: bool
) -> tuple[list[Record], list[Record]]:
    """The runs, and where each prompt's reply first differs from the plain one."""
    replies: dict[str, list[Completion]] = {name: [] for name in llms}

    def contender(name: str) -> Contender:
        def run(messages: Messages) -> Completion:
            llms[name].reset()
            replies[name].append(complete(llms[name], messages, params, raw))
            return replies[name][-1]

        return run

    records, differences = run_interleaved({name: contender(name) for name in llms}, prompts), []
    for prompt, plain, *drafted in zip(prompts, *replies.values(), strict=True):
        found = filter(None, (_difference(prompt, plain, one) for one in drafted))
        differences += sorted(found, key=lambda difference: difference["is_rounding"])[:1]
    return records, differences


def _difference(prompt: Prompt, plain: Completion, drafted: Completion) -> Record | None:
    """An exact run must match in its logprobs too. Any other may part from plain where two tokens all but tie."""
    assert plain.top_logprobs
    assert drafted.top_logprobs
    exact = drafted.stats.exact
    ours, theirs = (
        list(zip(c.token_ids, c.top_logprobs or (), strict=True)) if exact else c.token_ids for c in (drafted, plain)
    )
    if ours == theirs:
        return None
    shorter = min(len(ours), len(theirs))
    at = next((index for index in range(shorter) if ours[index] != theirs[index]), shorter - 1)
    best, *others = plain.top_logprobs[at].values()
    gap = best - others[0] if others else 0.0
    return {"prompt": prompt.id, "token": at + 1, "logit_gap": gap, "is_rounding": not exact and gap < _NEAR_TIE}


def _advice(result: Record, arguments: dict[str, Any], other: str) -> list[str]:
    advice = []
    first = sum(counts[0] for counts in result["accepted_by_depth"].values()) / max(
        result["offered_by_depth"][:1] or [1]
    )
    if not all(difference["is_rounding"] for difference in result["differences"]):
        advice.append("The output differs, which is a fault in Forerun. Use --drafter none, and report this output.")
    findings = []
    if not result["accepted"]:
        findings.append("Nothing was accepted.")
    elif first < 0.4:
        findings.append(f"Only {first:.0%} of first draft tokens were accepted.")
    if result["draft_share"] > 0.4:
        findings.append(f"Steady drafting takes {result['draft_share']:.0%} of the time.")
    # Another drafter is named if it was measured to be faster, or if this one gains nothing and none was measured.
    best, gains = next(iter(result["ranking"]), None), result["accepted"] and result["speedup"] >= _CLEAR_LEAD
    if best and best["speedup"] > _CLEAR_LEAD * max(result["speedup"], 1):
        advice += [*findings, f"--drafter {best['drafter']} was faster on these prompts."]
    elif not (best or gains) and other != "none":
        advice += [*findings, f"Try --drafter {other}. With --drafter auto, this command ranks several."]
    elif not gains:
        advice += [*findings, "Speculation gains little on these prompts. --drafter none takes less memory."]
    elif findings and not best:
        advice += [*findings, "With --drafter auto, this command ranks other drafters."]
    if arguments["tree"] != "auto":
        advice.append("This tree is fixed. --tree auto sizes each one for this machine, and backs off where it loses.")
    if result["compared_greedily"]:
        advice.append("--verify match accepts about as much, and gives the same text for a seed.")
    if arguments["device"].startswith(("cpu:", "torch")) and arguments["device"] != devices()[0]:
        advice.append("--device auto uses the fastest kernels.")
    return advice
