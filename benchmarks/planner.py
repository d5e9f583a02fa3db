"""Measures the planner: against fixed trees, where speculation loses, and the papers' claims about trees."""

import argparse
import itertools
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from contenders import DRAFT, SHORT, TARGET, forget_text
from ratios import spread

from forerun import LLM, SamplingParams, Stats
from forerun.bench.prompts import read_prompts
from forerun.bench.runs import is_looping
from forerun.bench.trace import Trace
from forerun.draft import ROOT, BaseDrafter, Budget, Draft, Sequence
from forerun.planner.sequoia import Search
from forerun.planner.tree_files import write_tree
from forerun.sampling import VERIFY_RULES

SMALL_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
Conversations = list[list[dict[str, str]]]


class Useless(BaseDrafter):
    """Sure of itself, always wrong, and as slow as one step of the draft model."""

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        time.sleep(0.004)
        return [Draft([3] * 6, range(ROOT, 5), [0.9**depth for depth in range(1, 7)]) for _ in seqs]


def race(
    llms: dict[str, LLM],
    conversations: Conversations,
    params: SamplingParams,
    baselines: int = 1,
    keeps_prefix: bool = False,
    predicts_prompt: bool = False,
    **template_kwargs: Any,
) -> None:
    """Prints each one's speed over the first's, and over that of any further baselines.

    Memory bandwidth wanders from second to second on a shared machine, so they take turns pass by pass:
    whichever has made fewest tokens goes next.
    """
    replies: dict[str, list[dict[str, Stats]]] = {"that loop": [], "that do not loop": []}
    for conversation in conversations:
        for llm in llms.values():
            forget_text(llm, keeps_prefix)
        if predicts_prompt:
            params = replace(params, prediction=conversation[-1]["content"])
        streams = {
            name: llm.stream(conversation, params, chat_template_kwargs=template_kwargs) for name, llm in llms.items()
        }
        made, done = dict.fromkeys(llms, 0), {}
        while made:
            name = min(made, key=made.__getitem__)
            chunk = next(streams[name])
            made[name] += len(chunk.token_ids)
            if chunk.completion:
                done[name] = chunk.completion
                del made[name]
        if not all(one.stats.target_passes for one in done.values()):
            print("A reply of one token is left out")
            continue
        loops = any(is_looping(one.token_ids) for one in done.values())
        replies["that loop" if loops else "that do not loop"].append({name: done[name].stats for name in llms})
    for kind, each in replies.items():
        if each:
            print(f"Replies {kind}: {len(each)}")
            report_replies({name: [reply[name] for reply in each] for name in llms}, baselines)


def report_replies(stats: dict[str, list[Stats]], baselines: int) -> None:
    for name, each in stats.items():
        speed = statistics.median(one.tokens_per_second for one in each)
        gain = statistics.median(one.tokens_per_pass for one in each)
        rows = 1 + sum(one.drafted for one in each) / sum(one.target_passes for one in each)
        drafting = statistics.mean(one.draft_seconds / one.decode_seconds for one in each)
        print(f"{name}: {speed:.1f} tokens a second, {gain:.2f} a pass of {rows:.1f} rows, {drafting:.1%} drafting")
    for first, name in itertools.combinations(stats, 2):
        if first in list(stats)[:baselines]:
            pairs = list(zip(stats[first], stats[name], strict=True))
            decoding = [ours.tokens_per_second / theirs.tokens_per_second for theirs, ours in pairs]
            whole = [
                (theirs.prefill_seconds + theirs.decode_seconds) / (ours.prefill_seconds + ours.decode_seconds)
                for theirs, ours in pairs
            ]
            print(f"{name} over {first}: {spread(decoding)}, and {spread(whole)} with the prompt", flush=True)


def race_batches(llms: dict[str, LLM], conversations: Conversations, params: SamplingParams, rounds: int) -> None:
    """The time of a batch of 16, prefill included. They write the same text, and take turns pass by pass."""
    conversations = conversations[:: max(len(conversations) // (16 * rounds), 1)]
    seconds: dict[str, list[float]] = {name: [0.0] * rounds for name in llms}
    drafting = dict.fromkeys(llms, 0.0)
    for number in range(rounds):
        runs, batch = {}, (conversations[number::rounds] * 16)[:16]
        for name, llm in llms.items():
            llm.reset()
            choices = llm.session.chat_requests(batch, params)
            runs[name] = llm.session.run(choices), [choice.seq for choice in choices]
        while runs:
            name = min(runs, key=lambda name: seconds[name][number])
            began, (steps, seqs) = time.perf_counter(), runs[name]
            is_over = next(steps, True)
            seconds[name][number] += time.perf_counter() - began
            if is_over:
                drafting[name] += max(seq.stats.draft_seconds for seq in seqs) / seconds[name][number] / rounds
                del runs[name]
    report(seconds, drafting)


def report(seconds: dict[str, list[float]], drafting: dict[str, float]) -> None:
    first = next(iter(seconds))
    for name, own in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(seconds[first], own, strict=True)]
        print(f"{name}: {spread(ratios)} times {first}; drafting took {drafting[name]:.1%} of its time", flush=True)


def tokens_per_pass(llm: LLM, conversations: Conversations, params: SamplingParams) -> float:
    stats = [completion.stats for completion in llm.chat(conversations, params)]
    return sum(one.accepted + one.target_passes for one in stats) / sum(one.target_passes for one in stats)


def claims(conversations: Conversations, params: SamplingParams, folder: Path) -> None:
    """Counts, not times. Candidates are tested in order, so one run with 8 shows what fewer would have won."""

    def acceptance(base: LLM, asked: Conversations) -> list[float]:
        trace = Trace(llm := base.with_drafter(f"model:{DRAFT}", "8"))
        llm.chat(asked, params)
        print(f"({trace.offered[1]} passes)", end=" ")
        return [trace.first_ranks[rank] / trace.offered[1] for rank in range(8)]

    for rule in VERIFY_RULES:
        by_rank = acceptance(LLM(SMALL_TARGET, "none", verify=rule), conversations)
        rates = ", ".join(f"{count}: {sum(by_rank[:count]):.1%}" for count in (1, 2, 4, 8))
        print(f"{rule}, accepted by count of candidates: {rates}", flush=True)

    # Under the match rule every tree writes the same text. The optimal ones are fitted to other prompts.
    base, tuning = (
        LLM(SMALL_TARGET, "none"),
        [[{"role": "user", "content": one.turns[0]}] for one in read_prompts(None)],
    )
    search = Search(acceptance(base, tuning), 29, 29)
    for rows, k_config in ((7, "2x2"), (15, "2x2x2"), (29, "4x2x2")):
        write_tree(folder / "optimal.json", search.tree(rows, rows).parents, {})
        trees = {"optimal": folder / "optimal.json", "chain": f"chain:{rows - 1}", k_config: k_config}
        llms = {name: base.with_drafter(f"model:{DRAFT}", tree) for name, tree in trees.items()}
        figures = [f"{name} {tokens_per_pass(llm, conversations, params):.2f}" for name, llm in llms.items()]
        print(f"{rows} rows, tokens a pass: {', '.join(figures)}", flush=True)


def time_search() -> None:
    acceptance, times = [0.6 / (1 + rank) ** 2 for rank in range(32)], []
    for _ in range(5):
        began = time.perf_counter()
        Search(acceptance, 512, 512).tree(512, 512)
        times.append(time.perf_counter() - began)
    print(f"512 rows, 32 ranks, any depth: {statistics.median(times):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("trees", "losing", "batch", "claims", "search"))
    parser.add_argument("trees", nargs="*", help="for `trees`: the first is the baseline")
    parser.add_argument("--prompts", type=Path, help="by default, the built-in set")
    parser.add_argument("--end", type=int)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0)
    options = parser.parse_args()
    prompts = read_prompts(options.prompts, end=options.end)[:: options.every]
    conversations = [[{"role": "user", "content": prompt.turns[0]}] for prompt in prompts]
    params = SamplingParams(max_tokens=options.max_tokens, temperature=options.temperature, seed=17)

    if options.what == "search":
        time_search()
    elif options.what == "claims":
        with tempfile.TemporaryDirectory() as folder:
            claims(conversations, params, Path(folder))
    elif options.what == "trees":
        plain = LLM(TARGET, "none")
        race({tree: plain.with_drafter("auto", tree) for tree in options.trees}, conversations, params)
    elif options.what == "batch":
        plain = LLM(TARGET, "none")
        short = [one for one in conversations if len(one[0]["content"]) <= SHORT]
        race_batches({"plain": plain, "auto": plain.with_drafter("auto")}, short, params, rounds=5)
    else:
        plain = LLM(TARGET, "none")
        itself = plain.with_drafter(f"model:{TARGET}", drafter_options={"model": {"quantize": "none"}})
        race(
            {"plain": plain, "useless": plain.with_drafter(Useless()), "the target itself": itself},
            conversations,
            params,
        )


if __name__ == "__main__":
    main()
