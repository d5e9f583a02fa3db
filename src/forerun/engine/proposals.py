"""Asks the drafter for trees, and fits what it returns to the budget and the cache."""

from dataclasses import replace

from forerun import tree
from forerun.cache import KVCache
from forerun.draft import MAX_TREE_ROWS, BaseDrafter, Budget, Draft, Resume
from forerun.engine.scheduler import ScheduledSequence
from forerun.ops import PAGE_SLOTS
from forerun.planner import Load, Planner
from forerun.tree import common_length


def load_of(work: list[ScheduledSequence]) -> Load:
    rows = [item.end - item.slots.length + item.draft.rows for item in work]
    pairs = sum(count * item.end for count, item in zip(rows, work, strict=True))
    return Load(sum(rows), sum(item.end for item in work), pairs, len(work))


def add_drafts(work: list[ScheduledSequence], drafter: BaseDrafter, planner: Planner, cache: KVCache) -> None:
    # The last token of a reply needs no draft token: any pass yields one token.
    decoding = [item for item in work if item.is_decoding and item.seq.speculates and item.seq.room > 1]
    if not decoding:
        return
    contexts, load = [item.end for item in decoding], load_of(work)
    shared = planner.budget(contexts, load)
    # Every limit is set before a token is drawn: cutting a sampled tree afterwards could bias it.
    spare_slots = cache.pages_to_grow // len(decoding) * PAGE_SLOTS
    budgets = {}
    for item in decoding:
        most = min(MAX_TREE_ROWS // len(decoding), 1 + len(item.slots.pages) * PAGE_SLOTS - item.end + spare_slots)
        rows = min(shared.rows, most)
        depth, sampled = min(shared.depth, item.seq.room - 1), item.seq.sampler.rng is not None
        probe_rows = min(shared.probe_rows, most - rows)
        budgets[item.seq] = replace(shared, rows=rows, depth=depth, sampled=sampled, probe_rows=probe_rows)
    decoding = [item for item in decoding if budgets[item.seq].rows > 1]
    if not decoding:
        return
    seqs = [item.seq for item in decoding]
    proposed = drafter.propose(seqs, [budgets[seq] for seq in seqs])
    if not any(one.rows or one.resume for one in proposed):
        return
    drafts, probes = zip(
        *(_fit(one, budgets[seq], seq.room) for one, seq in zip(proposed, seqs, strict=True)), strict=True
    )
    kept = planner.choose(list(drafts), list(probes), [item.end for item in decoding], load)
    for number, item in enumerate(decoding):
        draft, probe = _first(drafts[number], kept[number].draft), _first(probes[number], kept[number].probe)
        if resume := proposed[number].resume:
            draft = _resumed(draft, resume)
        item.draft = replace(draft, probe=probe or None) if probe or draft.probe else draft
        cache.reserve(item.slots, item.end + item.draft.rows)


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
