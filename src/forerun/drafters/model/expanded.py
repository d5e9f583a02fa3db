"""The rows of a growing tree that a whole model has run, which stand after the text in its cache."""

import itertools
from dataclasses import dataclass, field

from forerun.draft import Budget, Draft
from forerun.drafters.search.base import Tree
from forerun.tree import ROOT

# Other drafters' guesses run with the root. A row costs a small share of the step that it may save.
HINT_ROWS = 10
_LEAST_HINT_SCORE = 0.15


def likely_hint(budget: Budget) -> Draft:
    likely = itertools.takewhile(lambda score: score >= _LEAST_HINT_SCORE, budget.hint.scores[:HINT_ROWS])
    return budget.hint.select(range(len(list(likely))))


@dataclass
class Expanded:
    tokens: list[int] = field(default_factory=list)  # in the order of their slots
    parents: list[int] = field(default_factory=list)
    _places: dict[int, int] = field(default_factory=lambda: {ROOT: ROOT})  # among them, of each node of the tree

    def add(self, growing: Tree, nodes: list[int]) -> list[int]:
        """Returns the nodes' tokens. The root is part of the text, and is left out."""
        first = len(self.tokens)
        for node in nodes:
            if node != ROOT:
                self._places[node] = len(self.tokens)
                self.tokens.append(growing.tokens[node])
                self.parents.append(self._places[growing.parents[node]])
        return self.tokens[first:]
