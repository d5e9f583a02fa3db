"""Grows a tree best-first, for any drafter that can rank the tokens after a node."""

import bisect
import math
from collections.abc import Iterable, Sequence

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
        self.scores: list[float] = []
        self._depths: list[int] = []
        self._cheap_rows = bisect.bisect(budget.prices, _CHEAP) if budget.is_auto else budget.rows
        self._open: set[int] = set()  # nodes that may yet get children

    def width(self, node: int) -> int:
        """The candidates that are worth ranking, if that is more than the usual few."""
        return min(self._cheap_rows // 16, _WIDEST)

    def add_children(self, node: int, tokens: Sequence[int], chances: Sequence[float], leaves: frozenset[int]) -> None:
        """Call it for a parent before its children. Tokens in `leaves` end the text, and get no children."""
        score, depth = (1.0, 0) if node == ROOT else (self.scores[node], self._depths[node])
        self._open.discard(node)
        bar, width = self._bar(), self.budget.width if depth < self.budget.depth else 0
        for token, chance in zip(tokens[:width], chances, strict=False):
            if score * chance <= bar:
                continue
            if depth + 1 < self.budget.depth and token not in leaves:
                self._open.add(len(self.tokens))
            self.tokens.append(token)
            self.parents.append(node)
            self.scores.append(score * chance)
            self._depths.append(depth + 1)

    def frontier(self) -> tuple[list[int], float]:
        """The nodes to expand next, and how many more tokens that should win."""
        return self.best_to_expand([(self.scores[node], node) for node in self._open])

    def best_to_expand(self, offers: Iterable[tuple[float, int]]) -> tuple[list[int], float]:
        """The same, of any nodes, each given after its score."""
        bar = self._bar()
        best = sorted((offer for offer in offers if offer[0] > bar), key=lambda offer: -offer[0])
        best = best[: max(_FRONTIER, self._cheap_rows // 8)]
        if not best:
            return [], 0.0
        hoped = [self.budget.worth(self.scores + [share * score for score, _ in best]) for share in self._child_shares]
        return [node for _, node in best], sum(hoped) / len(hoped) - self.budget.worth(self.scores)

    def draft(self) -> Draft:
        return Draft(self.tokens, self.parents, self.scores)

    def _bar(self) -> float:
        """The score that a new node must beat, to displace the worst one or to pay for a row of its own."""
        best, prices = [*sorted(self.scores, reverse=True), -1.0], self.budget.prices
        places = range(min(self.budget.rows - 1, len(best)))
        if not self.budget.is_auto:
            return best[places[-1]] if places else math.inf
        # Scores fall and prices rise, so the lowest bar is where they cross.
        crossing = bisect.bisect(places, False, key=lambda place: prices[place] >= best[place])
        return min((max(best[at], prices[at]) for at in places[max(crossing - 1, 0) : crossing + 1]), default=math.inf)
