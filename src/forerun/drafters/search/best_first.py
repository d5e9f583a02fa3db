"""Grows a tree best-first, for any drafter that can rank the tokens after a node."""

import bisect
import math
from collections.abc import Sequence

from forerun.draft import Budget, Draft
from forerun.tree import ROOT

_FRONTIER = 4  # nodes expanded in one step; a few rows cost a small model little more than one
_CHEAP = 0.03  # a price; with many rows below it, the tree will be large, and grows faster
_WIDEST = 32


class BestFirstTree:
    def __init__(self, budget: Budget, child_shares: Sequence[float]) -> None:
        self.budget, self._child_shares = budget, child_shares
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self._scores: list[float] = []
        self._depths: list[int] = []
        self._cheap_rows = bisect.bisect(budget.prices, _CHEAP) if budget.is_auto else budget.rows
        self._open: set[int] = set()  # nodes that may yet get children

    def width(self, node: int) -> int:
        """The candidates that are worth ranking, if that is more than the usual few."""
        return min(self._cheap_rows // 16, _WIDEST)

    def add_children(self, node: int, tokens: Sequence[int], chances: Sequence[float], leaves: frozenset[int]) -> None:
        """Call it for a parent before its children. Tokens in `leaves` end the text, and get no children."""
        score, depth = (1.0, 0) if node == ROOT else (self._scores[node], self._depths[node])
        self._open.discard(node)
        bar, width = self._bar(), self.budget.width if depth < self.budget.depth else 0
        for token, chance in zip(tokens[:width], chances, strict=False):
            if score * chance <= bar:
                break
            if depth + 1 < self.budget.depth and token not in leaves:
                self._open.add(len(self.tokens))
            self.tokens.append(token)
            self.parents.append(node)
            self._scores.append(score * chance)
            self._depths.append(depth + 1)

    def frontier(self) -> tuple[list[int], float]:
        """The nodes to expand next, and how many more tokens that should win."""
        bar = self._bar()
        nodes = sorted((node for node in self._open if self._scores[node] > bar), key=lambda node: -self._scores[node])
        nodes = nodes[: max(_FRONTIER, self._cheap_rows // 8)]
        children = ([share * self._scores[node] for node in nodes] for share in self._child_shares)
        hoped = [self.budget.worth(self._scores + scores) for scores in children]
        return nodes, sum(hoped) / len(hoped) - self.budget.worth(self._scores)

    def draft(self) -> Draft:
        return Draft(self.tokens, self.parents, self._scores)

    def _bar(self) -> float:
        """The score that a new node must beat, to displace the worst one or to pay for a row of its own."""
        best, prices = [*sorted(self._scores, reverse=True), -1.0], self.budget.prices
        places = range(min(self.budget.rows - 1, len(best)))
        if not self.budget.is_auto:
            return best[places[-1]] if places else math.inf
        # Scores fall and prices rise, so the lowest bar is where they cross.
        crossing = bisect.bisect(places, False, key=lambda place: prices[place] >= best[place])
        return min((max(best[at], prices[at]) for at in places[max(crossing - 1, 0) : crossing + 1]), default=math.inf)
