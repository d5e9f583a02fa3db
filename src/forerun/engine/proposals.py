"""Asks the drafter for trees, and fits what it returns to the budget and the cache."""

from dataclasses import replace

from forerun.cache import KVCache
from forerun.draft import MAX_TREE_ROWS, Drafter
from forerun.engine.scheduler import Work
from forerun.ops import PAGE_SLOTS
from forerun.planner import Load, Planner


def load_of(work: list[Work]) -> Load:
    rows = [item.end - item.slots.length + len(item.draft) for item in work]
    pairs = sum(count * item.end for count, item in zip(rows, work, strict=True))
    return Load(sum(rows), sum(item.end for item in work), pairs, len(work))


def add_drafts(work: list[Work], drafter: Drafter, planner: Planner, cache: KVCache) -> None:
    # The last token of a reply needs no guess: any pass yields one token.
    decoding = [item for item in work if item.is_decoding and item.seq.speculates and item.seq.room > 1]
    if not decoding:
        return
    contexts, load = [item.end for item in decoding], load_of(work)
    shared = planner.budget(contexts, load)
    # Every limit is set before a token is drawn: cutting a sampled tree afterwards could bias it.
    spare_slots = cache.spare_pages // len(decoding) * PAGE_SLOTS
    budgets = {}
    for item in decoding:
        rows = min(
            shared.rows, MAX_TREE_ROWS // len(decoding), 1 + len(item.slots.pages) * PAGE_SLOTS - item.end + spare_slots
        )
        depth, sampled = min(shared.depth, item.seq.room - 1), item.seq.sampler.dice is not None
        budgets[item.seq] = replace(shared, rows=rows, depth=depth, sampled=sampled)
    decoding = [item for item in decoding if budgets[item.seq].rows > 1]
    if not decoding:
        return
    seqs = [item.seq for item in decoding]
    proposed = drafter.propose(seqs, [budgets[seq] for seq in seqs])
    drafts = [draft.within(budgets[seq]) for draft, seq in zip(proposed, seqs, strict=True)]
    for item, draft, count in zip(
        decoding, drafts, planner.choose(drafts, [item.end for item in decoding], load), strict=True
    ):
        cache.reserve(item.slots, item.end + count)
        item.draft = draft if count == len(draft) else draft.select(range(count))
