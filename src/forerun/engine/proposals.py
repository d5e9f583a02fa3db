"""Asks the drafter for trees, within what the cache has room for."""

from dataclasses import replace

from forerun.cache import KVCache
from forerun.draft import MAX_TREE_ROWS, BaseDrafter
from forerun.engine.scheduler import MAX_PASS_ROWS, ScheduledSequence
from forerun.ops import PAGE_SLOTS
from forerun.planner import Load, Planner
from forerun.planner.pruning import prune


def load_of(work: list[ScheduledSequence]) -> Load:
    rows = [item.end - item.slots.length + item.draft.rows for item in work]
    pairs = sum(count * item.end for count, item in zip(rows, work, strict=True))
    return Load(sum(rows), sum(item.end for item in work), pairs, len(work))


def add_drafts(
    work: list[ScheduledSequence], load: Load, saving: float, drafter: BaseDrafter, planner: Planner, cache: KVCache
) -> None:
    """`load` is that of the pass without drafts, and `saving` is the planner's `likely_saving`."""
    # The last token of a reply needs no draft token: any pass yields one token.
    decoding = [item for item in work if item.is_decoding and item.seq.speculates and item.seq.room > 1]
    if not decoding:
        return
    shared = planner.budget([item.end for item in decoding], load)
    # Every limit is set before a token is drawn: cutting a sampled tree afterwards could bias it.
    spare_slots = cache.pages_to_grow // len(decoding) * PAGE_SLOTS
    budgets, tree_rows = {}, min(MAX_TREE_ROWS, MAX_PASS_ROWS - load.rows)  # fewer beside a whole picture
    for item in decoding:
        most = min(tree_rows // len(decoding), 1 + len(item.slots.pages) * PAGE_SLOTS - item.end + spare_slots)
        rows = min(shared.rows, most)
        depth, sampled = min(shared.depth, item.seq.room - 1), item.seq.sampler.rng is not None
        probe_rows = min(shared.probe_rows, most - rows)
        budgets[item.seq] = replace(
            shared, rows=rows, depth=depth, sampled=sampled, probe_rows=probe_rows, likely_saving=saving
        )
    decoding = [item for item in decoding if budgets[item.seq].rows > 1]
    if not decoding:
        return
    seqs = [item.seq for item in decoding]
    own = [budgets[seq] for seq in seqs]
    for item, draft in zip(decoding, prune(planner, seqs, own, drafter.propose(seqs, own), load), strict=True):
        item.draft = draft
        cache.reserve(item.slots, item.end + draft.rows)
