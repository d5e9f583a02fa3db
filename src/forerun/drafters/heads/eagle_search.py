"""EAGLE-2's own search: expand the best nodes of each level, and then rerank."""

import math

from forerun.draft import Budget, Draft, DrafterContext, Sequence
from forerun.drafters.heads.base import Head
from forerun.drafters.heads.drafter import HeadDrafter
from forerun.drafters.search.base import TreeSearch
from forerun.ops.arrays import Array
from forerun.tree import ROOT


class _Beam:
    """Expands the best `width` nodes of each level, and at the end keeps the best of all that it has seen."""

    def __init__(self, budget: Budget, width: int, expansions: int) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self._scores: list[float] = []
        self._level: list[int] = []
        self._budget, self._width, self._expansions = budget, width, min(expansions, budget.depth - 1)

    def width(self, node: int) -> int:
        return self._width

    def add_children(self, node: int, tokens: list[int], chances: list[float], leaves: frozenset[int]) -> None:
        self._level += [len(self.tokens) + place for place, token in enumerate(tokens) if token not in leaves]
        self._scores += [chance * (1.0 if node == ROOT else self._scores[node]) for chance in chances]
        self.parents += [node] * len(tokens)
        self.tokens += tokens

    def frontier(self) -> tuple[list[int], float]:
        best = sorted(self._level, key=lambda node: -self._scores[node])[: self._width]
        self._level, self._expansions = [], self._expansions - 1
        return best if self._expansions >= 0 else [], math.inf

    def draft(self) -> Draft:
        return Draft(self.tokens, self.parents, self._scores).within(self._budget)


class BeamDrafter(HeadDrafter):
    def __init__(self, head: Head, context: DrafterContext, width: int, expansions: int) -> None:
        super().__init__(head, context)
        self._width, self._expansions = width, expansions

    def _new_search(self, seq: Sequence, budget: Budget, batch: int) -> TreeSearch:
        return TreeSearch(_Beam(budget, self._width, self._expansions), len(seq.tokens))

    def _add_children(self, nodes: list[tuple[Sequence, int]], logits: Array) -> None:
        """By the head's own probabilities at temperature 1, whatever the request's settings."""
        likeliest = self._backend.likeliest(self._whole(logits), self._width)
        for (seq, node), (tokens, logprobs) in zip(nodes, likeliest, strict=True):
            chances = [min(math.exp(logprob), 1.0) for logprob in logprobs]
            self._searches[seq].ranked.add_children(node, tokens, chances, seq.end_tokens)
