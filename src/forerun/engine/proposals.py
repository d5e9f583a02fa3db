"""Asks the drafter for trees, and fits what it returns to the budget and the cache."""

from dataclasses import replace

from forerun.cache import KVCache
from forerun.draft import MAX_TREE_ROWS, Drafter
from forerun.engine.scheduler import Work
from forerun.planner import Planner


def add_drafts(work: list[Work], drafter: Drafter, planner: Planner, cache: KVCache) -> None:
    # The last token of a reply needs no guess: any pass yields one token.
    decoding = [item for item in work if item.is_decoding and item.seq.room > 1]
    if not decoding:
        return
    rows = sum(item.end - item.slots.length for item in work)
    shared = planner.budget(len(decoding), rows)
    shared = replace(shared, rows=min(shared.rows, MAX_TREE_ROWS // len(decoding)))
    if shared.rows == 1:
        return
    budgets = [replace(shared, depth=min(shared.depth, item.seq.room - 1)) for item in decoding]
    proposed = drafter.propose([item.seq for item in decoding], budgets)
    drafts = [draft.within(budget) for draft, budget in zip(proposed, budgets, strict=True)]
    for item, draft, count in zip(decoding, drafts, planner.choose(drafts, rows), strict=True):
        count = min(count, cache.capacity(item.slots) - item.end)
        cache.reserve(item.slots, item.end + count)
        item.draft = draft.select(range(count))
