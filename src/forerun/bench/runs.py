"""Runs contenders in turn on each prompt, and sums up their ratios to the first of them."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.progress import track

from forerun.bench.prompts import Prompt
from forerun.errors import PromptError
from forerun.llm import LLM
from forerun.outputs import Completion
from forerun.sampling import SamplingParams
from forerun.text import encode_prompt
from forerun.utils.jsonl import text_of

Messages = list[dict[str, Any]]
Contender = Callable[[Messages], Completion]
Record = dict[str, Any]

_LOOP_NGRAM = 8


def with_progress(prompts: Sequence[Prompt], label: str) -> Iterable[Prompt]:
    return track(prompts, label, console=Console(stderr=True), refresh_per_second=1)


def check_prompts(
    llm: LLM, prompts: Sequence[Prompt], params: SamplingParams, raw: bool, cut: int | None = None
) -> None:
    """So that a bad prompt costs no measurements. A stream checks its request at once, and runs only when read."""
    for prompt in prompts:
        messages = [*prompt.history, {"role": "user", "content": prompt.turns[0]}]
        try:
            if cut:
                llm.session.requests([_cut(llm, messages, cut)], params)
            else:
                llm.stream(_raw_text(messages) if raw else messages, params)
        except PromptError as error:
            raise PromptError(f"{prompt.place}: {error}") from None


def _raw_text(messages: Messages) -> str:
    return "".join(str(text_of(message.get("content")) or "") for message in messages)


def _cut(llm: LLM, messages: Messages, tokens: int) -> list[int]:
    return encode_prompt(llm.session.checkpoint, _raw_text(messages))[:tokens]


def complete(llm: LLM, messages: Messages, params: SamplingParams, raw: bool, cut: int | None = None) -> Completion:
    """Raw text may be cut to its first `cut` tokens."""
    if not raw:
        return llm.chat(messages, params)[0]
    return llm.generate([_cut(llm, messages, cut)] if cut else _raw_text(messages), params)[0]


def run_interleaved(
    contenders: Mapping[str, Contender],
    prompts: Sequence[Prompt],
    turns: int = 1,
    between: Callable[[], None] = lambda: None,
) -> list[Record]:
    """The first contender is the baseline. The order rotates, so that a drift in the machine's speed favours none."""
    names = list(contenders)
    records: list[Record] = []
    for number, prompt in enumerate(with_progress(prompts, "Measuring")):
        between()
        messages = list(prompt.history)
        for turn, text in enumerate(prompt.turns[:turns]):
            messages.append({"role": "user", "content": text})
            first = (number + turn) % len(names)
            try:
                completions = {name: contenders[name](messages) for name in names[first:] + names[:first]}
            except PromptError as error:
                raise PromptError(f"{prompt.place}, turn {turn + 1}: {error}") from None
            baseline = completions[names[0]]
            loops = {"loops": any(is_looping(one.token_ids) for one in completions.values())}
            records += [_record(name, prompt, turn, completions[name], baseline) | loops for name in names]
            messages.append({"role": "assistant", "content": baseline.text})
    return records


def _record(name: str, prompt: Prompt, turn: int, completion: Completion, baseline: Completion) -> Record:
    stats, base = completion.stats, baseline.stats
    decodes = stats.target_passes > 0 and base.target_passes > 0  # a reply of one token has no decode speed
    return {
        "name": name,
        "prompt": prompt.id,
        "turn": turn,
        "category": prompt.category,
        "prompt_tokens": len(completion.prompt_token_ids),
        "tokens": len(completion.token_ids),
        "tokens_per_second": stats.tokens_per_second if decodes else None,
        "speedup": stats.tokens_per_second / base.tokens_per_second if decodes else None,
        "total_speedup": (base.prefill_seconds + base.decode_seconds) / (stats.prefill_seconds + stats.decode_seconds),
        "tokens_per_pass": stats.tokens_per_pass if decodes else None,
        "same_text": completion.token_ids == baseline.token_ids,
        **vars(stats),
    }


def is_looping(tokens: Sequence[int]) -> bool:
    """Whether most of a reply repeats itself, which flatters any drafter."""
    ngrams = [tuple(tokens[at : at + _LOOP_NGRAM]) for at in range(len(tokens) - _LOOP_NGRAM + 1)]
    return len(set(ngrams)) < len(ngrams) / 2


def summarise(records: Sequence[Record]) -> list[Record]:
    """Medians for each contender, by category and over all. Replies that loop are kept apart from both."""
    rows = []
    for scope, category, group in _groups(records):
        for name in dict.fromkeys(record["name"] for record in group):
            own = [record for record in group if record["name"] == name]
            row = {"scope": scope, "category": category, "name": name, "replies": len(own)}
            for figure in ("tokens_per_second", "speedup", "total_speedup", "prefill_seconds", "tokens_per_pass"):
                values = [record[figure] for record in own if record[figure] is not None]
                row[figure] = statistics.median(values) if values else None
                if figure == "speedup":
                    row["speedup_range"] = [min(values), max(values)] if values else None
            row["accepted_by_source"] = dict(sum((Counter(record["accepted_by_source"]) for record in own), Counter()))
            rows.append(row | {"same_text": sum(record["same_text"] for record in own)})
    return rows


def _groups(records: Sequence[Record]) -> Iterator[tuple[str, str, list[Record]]]:
    sound = [record for record in records if not record["loops"]]
    categories = dict.fromkeys(record["category"] for record in sound)
    for category in categories:
        yield "category", category, [record for record in sound if record["category"] == category]
    yield "all", "all", sound
    yield "loops", "replies that loop", [record for record in records if record["loops"]]
