"""A quantised copy of the target drafts from the target's own keys and values.

So it reads no prompt, never falls behind, and errs only by what its last few rows round off.
"""

from torch import Tensor

from forerun.cache import Slots
from forerun.draft import MAX_SEQUENCES, MAX_TREE_ROWS, Budget, Draft, Sequence, Setting, Tap
from forerun.drafters.model.expanded import HINT_ROWS, Expanded, likely_hint
from forerun.drafters.search.base import Expander, Growth
from forerun.drafters.search.calibration import OWN_COPY
from forerun.models import Decoder
from forerun.ops import Span
from forerun.tree import ROOT


class OwnCopyDrafter(Expander):
    taps: tuple[Tap, ...] = ()

    def __init__(self, model: Decoder, setting: Setting) -> None:
        super().__init__(setting, OWN_COPY)
        self._model, self._cache, self._slots = model, setting.cache, setting.slots
        self._forward = model.bind(setting.cache, MAX_SEQUENCES * (1 + HINT_ROWS) + MAX_TREE_ROWS)
        self._forks: dict[Sequence, tuple[Slots, Expanded]] = {}

    def attach(self, seq: Sequence, cached: int) -> None:
        """It has nothing to read."""

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        self._forks = {}
        try:
            return super().propose(seqs, budgets)
        finally:  # the budgets have promised these pages to the target's pass
            while self._forks:
                _, (fork, _) = self._forks.popitem()
                self._cache.drop_fork(fork)

    def _plant(self, budgets: dict[Sequence, Budget]) -> dict[Sequence, Growth]:
        growths = {}
        for seq, budget in budgets.items():
            growth = self._new_growth(seq, budget, len(budgets), likely_hint(budget))
            if fork := self._cache.fork(self._slots[seq], len(seq.tokens) + len(growth.tree.tokens)):
                growths[seq], self._forks[seq] = growth, (fork, Expanded())
        return growths

    def _has_room(self, seq: Sequence, nodes: int) -> bool:
        fork, expanded = self._forks[seq]
        return self._cache.reserve(fork, len(seq.tokens) + len(expanded.tokens) + nodes)

    def _expand(self, frontiers: dict[Sequence, list[int]]) -> Tensor:
        spans = []
        for seq, nodes in frontiers.items():
            fork, expanded = self._forks[seq]
            tokens = seq.tokens[-1:] * (ROOT in nodes) + expanded.add(self._growths[seq].tree, nodes)
            start = len(seq.tokens) + len(expanded.tokens) - len(tokens)
            spans.append(Span(tokens, start, fork.pages, expanded.parents, len(nodes)))
        return self._forward.run(spans)
