"""A quantised copy of the target drafts from the target's own keys and values.

So it reads no prompt, never falls behind, and errs only by what its last few rows round off.
"""

from forerun.cache import BlockTable
from forerun.draft import MAX_SEQUENCES, MAX_TREE_ROWS, Budget, Draft, DrafterContext, Sequence
from forerun.drafters.model.expanded import Expanded
from forerun.drafters.search.base import TreeDrafter, TreeSearch
from forerun.drafters.search.calibration import OWN_COPY
from forerun.models import Decoder
from forerun.ops.arrays import Array
from forerun.tree import ROOT


class OwnCopyDrafter(TreeDrafter):
    def __init__(self, model: Decoder, context: DrafterContext) -> None:
        super().__init__(context, OWN_COPY)
        self._model, self._cache, self._slots = model, context.cache, context.slots
        self._forward = model.bind(context.cache, MAX_SEQUENCES + MAX_TREE_ROWS)
        self._forks: dict[Sequence, tuple[BlockTable, Expanded]] = {}

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        self._forks = {}
        try:
            return super().propose(seqs, budgets)
        finally:  # the budgets have promised these pages to the target's pass
            while self._forks:
                _, (fork, _) = self._forks.popitem()
                self._cache.release(fork)

    def _start_trees(self, budgets: dict[Sequence, Budget]) -> dict[Sequence, TreeSearch]:
        searches = {}
        for seq, budget in budgets.items():
            if fork := self._cache.fork(self._slots[seq], len(seq.tokens)):
                searches[seq], self._forks[seq] = self._new_search(seq, budget, len(budgets)), (fork, Expanded())
        return searches

    def _has_room(self, seq: Sequence, nodes: int) -> bool:
        fork, expanded = self._forks[seq]
        return self._cache.reserve(fork, len(seq.tokens) + len(expanded.tokens) + nodes)

    def _expand(self, frontiers: dict[Sequence, list[int]]) -> Array:
        spans = []
        for seq, nodes in frontiers.items():
            fork, expanded = self._forks[seq]
            tokens = (seq.tokens[-1:] if ROOT in nodes else []) + expanded.add(self._searches[seq].tree, nodes)
            start = len(seq.tokens) + len(expanded.tokens) - len(tokens)
            spans.append(fork.span(tokens, start, expanded.parents, len(nodes), seq.position_delta))
        return self._forward.run(spans)
