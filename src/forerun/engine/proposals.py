"""Asks the drafter for trees, and fits what it returns to the budget and the cache."""

import operator
from dataclasses import replace

from forerun.cache import KVCache
from forerun.draft import MAX_TREE_ROWS, Budget, Draft, Drafter
from forerun.engine.scheduler import Work
from forerun.errors import DrafterError, one_line
from forerun.planner import Planner
from forerun.tree import ROOT


def add_drafts(work: list[Work], drafter: Drafter, planner: Planner, cache: KVCache, vocabulary: int) -> None:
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
    try:
        drafts = [_checked(draft, budget, vocabulary) for draft, budget in zip(proposed, budgets, strict=True)]
    except (AttributeError, TypeError, ValueError) as error:
        raise DrafterError(
            f"{type(drafter).__name__}.propose must return one valid Draft for each sequence: {one_line(error)}"
        ) from error
    for item, draft, count in zip(decoding, drafts, planner.choose(drafts, rows), strict=True):
        count = min(count, cache.capacity(item.slots) - item.end)
        cache.reserve(item.slots, item.end + count)
        item.draft = draft.select(range(count))


def _checked(draft: Draft, budget: Budget, vocabulary: int) -> Draft:
    tokens, parents = list(map(operator.index, draft.tokens)), list(map(operator.index, draft.parents))
    scores = list(map(float, draft.scores))
    if not len(tokens) == len(parents) == len(scores):
        raise ValueError(f"it has {len(tokens)} tokens, {len(parents)} parents and {len(scores)} scores")
    for node, (token, parent, score) in enumerate(zip(tokens, parents, scores, strict=True)):
        if not 0 <= token < vocabulary:
            raise ValueError(f"token {token} is outside the vocabulary of {vocabulary}")
        if not ROOT <= parent < node:
            raise ValueError(f"node {node} has the parent {parent}, which does not come before it")
        if not 0 <= score <= 1:
            raise ValueError(f"the score {score} is not a chance from 0 to 1")
    return Draft(tokens, parents, scores).within(budget)
