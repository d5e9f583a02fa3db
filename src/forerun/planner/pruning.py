"""Cuts what drafters proposed down to the rows that a pass will run."""

from dataclasses import replace

from forerun import tree
from forerun.draft import Budget, Draft, Resume, Sequence
from forerun.planner.base import Load, Planner
from forerun.tree import common_length


def prune(
    planner: Planner, seqs: list[Sequence], budgets: list[Budget], proposed: list[Draft], load: Load
) -> list[Draft]:
    """First each to its budget, and then all together to what the planner finds worth its rows."""
    if not any(one.rows or one.resume for one in proposed):
        return [Draft()] * len(seqs)
    drafts, probes = map(list, zip(*map(_fit, proposed, budgets, (seq.room for seq in seqs)), strict=True))
    kept, pruned = planner.choose(drafts, probes, [len(seq.tokens) for seq in seqs], load), []
    for whole, draft, probe, counts in zip(proposed, drafts, probes, kept, strict=True):
        draft, probe = _first(draft, counts.draft), _first(probe, counts.probe)
        if whole.resume:
            draft = _resumed(draft, whole.resume)
        pruned.append(replace(draft, probe=probe or None) if probe or draft.probe else draft)
    return pruned


def _fit(draft: Draft, budget: Budget, tokens_left: int) -> tuple[Draft, Draft]:
    """The draft and the probe. No row may stand past the end of the reply, where a model may have no position."""
    if not draft.probe:
        return draft.within(budget), Draft()
    shallow = [node for node, depth in enumerate(tree.depths(draft.probe.parents)) if depth < tokens_left]
    kept, probe, room = draft.within(budget), draft.probe.select(shallow), budget.rows - 1 + budget.probe_rows
    if kept.stays_whole:
        return kept, _first(probe, min(len(probe), room - len(kept)))
    # In a fixed tree the probe has its rows. Under `auto` they go to whichever is worth more.
    worth = probe.scores if budget.is_auto else [2.0] * len(probe)
    best = sorted([(score, False) for score in kept.scores] + [(score, True) for score in worth], reverse=True)[:room]
    probed = sum(is_probe for _, is_probe in best)
    return _first(kept, len(best) - probed), _first(probe, probed)


def _first(draft: Draft, count: int) -> Draft:
    return draft if count == len(draft) else draft.select(range(count))


def _resumed(draft: Draft, resume: Resume) -> Draft:
    """Nodes that have been through the first layers go first, where their keys stand. A sampled tree stays put."""
    ran = tree.follow(draft.tokens, draft.parents, resume.tokens)
    if not draft.q:
        draft = draft.select([*ran, *(node for node in range(len(draft)) if node not in ran)])
    count = common_length(ran, range(len(ran))) if draft.q else len(ran)
    return replace(draft, resume=Resume(resume.layer, resume.tokens[:count], resume.states[: 1 + count]))
