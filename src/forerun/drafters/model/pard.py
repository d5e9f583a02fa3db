"""PARD: a draft model that was tuned to draft several tokens in one pass, from mask tokens after the text."""

from dataclasses import replace

from forerun.draft import Budget, DrafterContext, Sequence, Step
from forerun.drafters.model.draft_model import ModelDrafter
from forerun.drafters.model.expanded import Expanded
from forerun.drafters.search.base import TreeSearch
from forerun.drafters.search.calibration import PARALLEL
from forerun.drafters.search.depth import UsefulDepth
from forerun.models import Model
from forerun.ops.arrays import Array
from forerun.tree import ROOT

_MOST_DEPTH = 12


class ParallelDrafter(ModelDrafter):
    def __init__(self, model: Model, mask_token: int, context: DrafterContext, window: int | None) -> None:
        super().__init__(model, context, window, PARALLEL)
        self._mask_token, self._depth = mask_token, UsefulDepth(_MOST_DEPTH)
        self._first_rows: dict[Sequence, int] = {}  # of the logits, which have a row for each depth of each sequence
        self._logits: Array = None

    def observe(self, step: Step) -> None:
        super().observe(step)
        self._depth.observe(step)

    def _start_trees(self, budgets: dict[Sequence, Budget]) -> dict[Sequence, TreeSearch]:
        searches, masks, rows, self._first_rows = {}, {}, 0, {}
        for seq, budget in budgets.items():
            state, depth = self._states[seq], self._depth.within(budget)
            if self._make_room(state) and self._cache.reserve(state.slots, state.trunk - state.offset + depth - 1):
                chain = list(range(ROOT, depth - 1))
                masks[seq] = Expanded([self._mask_token] * (depth - 1), chain[:-1]), chain
                self._first_rows[seq], rows = rows, rows + depth
                searches[seq] = self._new_search(seq, replace(budget, depth=depth), len(budgets))
        if masks:
            self._logits = self._run(masks)[:, : self._target_vocabulary]
        return searches

    def _has_room(self, seq: Sequence, nodes: int) -> bool:
        return True

    def _expand(self, frontiers: dict[Sequence, list[int]]) -> Array:
        nodes = ((seq, node) for seq, own in frontiers.items() for node in own)
        return self._logits[[self._first_rows[seq] + len(self._searches[seq].branch(node)) for seq, node in nodes]]
