"""`automaton`: drafts what followed the longest earlier match of the text's end, however long that is."""

import math
from dataclasses import dataclass

from forerun._native import SuffixAutomaton
from forerun.draft import Budget, DrafterContext, Sequence
from forerun.drafters.lookup.base import DraftBuilder, LookupDrafter
from forerun.drafters.method import Options
from forerun.errors import check_integer
from forerun.tree import ROOT

_WEIGHTS = (-1.15, 0.3, 1.55)  # as they settle on SmolLM2's replies


@dataclass(frozen=True, kw_only=True)
class AutomatonOptions(Options):
    threshold: int | None = None  # a shorter match is not used, and one this long replaces other drafters' tokens

    def check(self, method: str) -> None:
        if self.threshold is not None:
            check_integer("automaton.threshold", self.threshold, 1)


def build(argument: str, context: DrafterContext, options: AutomatonOptions) -> "AutomatonDrafter":
    return AutomatonDrafter(options.threshold)


class AutomatonDrafter(LookupDrafter):
    def __init__(self, threshold: int | None) -> None:
        super().__init__(_WEIGHTS)
        self.overrides = threshold is not None
        self._threshold = threshold or 1
        self._automata: dict[Sequence, SuffixAutomaton] = {}

    def attach(self, seq: Sequence, cached: int) -> None:
        super().attach(seq, cached)
        self._automata[seq] = SuffixAutomaton()
        self._automata[seq].append(seq.tokens[: seq.prompt_length])

    def release(self, seq: Sequence) -> None:
        super().release(seq)
        self._automata.pop(seq, None)

    def read(self, seq: Sequence, tokens: list[int]) -> None:
        self._automata[seq].append(tokens)

    def has_match(self, seq: Sequence, tokens: int) -> bool:
        return self._automata[seq].draft(0)[0] >= max(tokens, self._threshold)

    def add_nodes(self, seq: Sequence, budget: Budget, builder: DraftBuilder) -> None:
        matched, tokens = self._automata[seq].draft(min(budget.depth, budget.rows - 1))
        node: int | None = ROOT if matched >= self._threshold else None
        for depth, token in enumerate(tokens):
            if node is not None:
                node = builder.add(node, token, math.log(matched + depth))
