"""The comparison that `forerun bench` makes."""

import gc
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from forerun import machine
from forerun.bench.memory import peak_memory
from forerun.bench.prompts import Prompt
from forerun.bench.runs import Contender, Messages, Record, run_interleaved, summarise
from forerun.drafters import check_drafter, methods_of
from forerun.errors import OptionError
from forerun.llm import LLM
from forerun.notices import notice
from forerun.outputs import Completion
from forerun.planner import parse_tree
from forerun.sampling import SamplingParams

PLAIN = "plain"


def compare_drafters(
    arguments: dict[str, Any],
    drafters: Sequence[str],
    prompts: Sequence[Prompt],
    params: SamplingParams,
    *,
    turns: int,
    raw: bool,
    memory: bool,
) -> Record:
    """`arguments` are for `LLM`. All contenders share one copy of the target."""
    arguments = dict(arguments)
    settings = _settings(drafters, arguments.pop("tree"), arguments.pop("drafter_options"))
    records, longest = _time(arguments, settings, prompts, params, turns, raw)
    peaks = {}
    if memory:
        notice("measuring peak memory on the longest prompt")
        gc.collect()  # make room: the timed models are no longer needed
        peaks = {name: peak_memory(arguments | setting, longest, params) for name, setting in settings.items()}
    return {
        "version": 1,
        "machine": {"processor": machine.processor(), "threads": arguments["threads"] or machine.usable_cores()},
        "arguments": arguments,
        "contenders": settings,
        "params": {
            name: str(value) if name == "logit_bias" else value
            for name, value in asdict(params).items()
            if value is not None
        },
        "summary": summarise(records),
        "peak_memory_bytes": peaks,
        "runs": records,
    }


def _settings(drafters: Sequence[str], tree: str, options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each drafter gets the options of the methods that it uses."""
    parse_tree(tree)
    settings: dict[str, dict[str, Any]] = {PLAIN: {"drafter": "none"}}
    for drafter in drafters:
        own = {method: values for method, values in options.items() if method in methods_of(drafter)}
        check_drafter(drafter, own)
        if drafter != "none":
            settings[drafter] = {"drafter": drafter, "tree": tree, "drafter_options": own}
    if unused := set(options).difference(*map(methods_of, drafters)):
        raise OptionError(f"--drafter-option names {', '.join(sorted(unused))}, which none of the drafters uses")
    return settings


def _time(
    arguments: dict[str, Any],
    settings: dict[str, dict[str, Any]],
    prompts: Sequence[Prompt],
    params: SamplingParams,
    turns: int,
    raw: bool,
) -> tuple[list[Record], list[int]]:
    """The runs, and the longest prompt among them."""
    plain = LLM(**arguments, drafter="none")
    longest: list[int] = []

    def contender(llm: LLM) -> Contender:
        def complete(messages: Messages) -> Completion:
            nonlocal longest
            if raw:
                completion = llm.generate("".join(str(message["content"]) for message in messages), params)[0]
            else:
                completion = llm.chat(messages, params)[0]
            longest = max(longest, completion.prompt_token_ids, key=len)
            return completion

        llm.generate([[0]], replace(params, max_tokens=4, min_tokens=0))  # first use pays for fresh memory
        return complete

    contenders = {
        name: contender(plain if name == PLAIN else plain.with_drafter(**one)) for name, one in settings.items()
    }
    return run_interleaved(contenders, prompts, turns), longest
