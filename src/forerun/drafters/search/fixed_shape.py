"""Fills a tree whose shape is fixed before its tokens are known, as the rejection rules need."""

import heapq
import itertools
import operator
from collections.abc import Sequence

from forerun import tree
from forerun.draft import Budget, Draft
from forerun.sampling.rng import Distribution
from forerun.tree import ROOT

_RANKS = 16
_MEMORY = 0.995


class RankAcceptance:
    """The running chance that a sampled child of each rank is the accepted one."""

    def __init__(self) -> None:
        # Of the times that the rank was reached. They start from an estimate, worth ten trials.
        self._trials = [10.0] * _RANKS
        self._wins = [7.0 / (1 + rank) for rank in range(_RANKS)]

    def acceptance(self) -> list[float]:
        hazards = list(map(operator.truediv, self._wins, self._trials))
        reached = itertools.accumulate((1 - hazard for hazard in hazards), operator.mul, initial=1.0)
        return list(itertools.accumulate(map(operator.mul, hazards, reached), min))

    def learn(self, draft: Draft, path: list[int]) -> None:
        children = tree.children_of(draft.parents)
        for parent, accepted in zip([ROOT, *path], [*path, None], strict=True):
            for rank, child in enumerate(children[parent][:_RANKS]):
                self._trials[rank] = _MEMORY * self._trials[rank] + 1
                self._wins[rank] = _MEMORY * self._wins[rank] + (child == accepted)
                if child == accepted:
                    break


def best_shape(acceptance: Sequence[float], budget: Budget, level_price: float) -> list[int]:
    """The likeliest nodes that pay for their rows, down to the last level that pays for its draft step."""
    best, most = [ROOT], -float("inf")
    for depth in range(1, budget.depth + 1):
        parents: list[int] = []
        scores: list[float] = []
        offers = [(-acceptance[0], ROOT, 0, 1)]  # minus the score, the parent, the rank and the depth
        while offers and len(parents) < budget.rows - 1:
            if budget.is_auto and -offers[0][0] <= budget.prices[len(parents)]:
                break
            score, parent, rank, level = heapq.heappop(offers)
            if rank + 1 < min(budget.width, len(acceptance)):
                above = 1.0 if parent == ROOT else scores[parent]
                heapq.heappush(offers, (-above * acceptance[rank + 1], parent, rank + 1, level))
            if level < depth:
                heapq.heappush(offers, (score * acceptance[0], len(parents), 0, level + 1))
            parents.append(parent)
            scores.append(-score)
        worth = budget.worth(scores) - depth * level_price
        if worth <= most:
            break
        best, most = parents or best, worth
    return best


class FixedShapeTree:
    """It grows a level at a time. A node may get fewer children than its shape has, and never more."""

    def __init__(self, shape: Sequence[int], budget: Budget) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.q: dict[int, Distribution] = {}
        self._scores: list[float] = []
        self._places = {ROOT: ROOT}  # of each node in the shape
        self._shape = tree.children_of(tree.clip(shape, budget.rows - 1, budget.depth))
        self._open: list[int] = []

    def width(self, node: int) -> int:
        return len(self._shape[self._places[node]])

    def add_children(self, node: int, tokens: Sequence[int], chances: Sequence[float], leaves: frozenset[int]) -> None:
        score = 1.0 if node == ROOT else self._scores[node]
        for place, token, chance in zip(self._shape[self._places[node]], tokens, chances, strict=False):
            self._places[len(self.tokens)] = place
            if self._shape[place] and token not in leaves:
                self._open.append(len(self.tokens))
            self.tokens.append(token)
            self.parents.append(node)
            self._scores.append(score * chance)

    def frontier(self) -> tuple[list[int], float]:
        nodes, self._open = self._open, []
        return nodes, float("inf")  # the shape has been paid for

    def draft(self) -> Draft:
        return Draft(self.tokens, self.parents, self._scores, q=self.q)
