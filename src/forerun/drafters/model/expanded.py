"""The rows of a growing tree that a whole model has run, which stand after the text in its cache."""

from dataclasses import dataclass, field
from typing import Protocol

from forerun.tree import ROOT


class Nodes(Protocol):
    tokens: list[int]
    parents: list[int]


@dataclass
class Expanded:
    tokens: list[int] = field(default_factory=list)  # in the order of their slots
    parents: list[int] = field(default_factory=list)
    _places: dict[int, int] = field(default_factory=lambda: {ROOT: ROOT})  # among them, of each node of the tree

    def add(self, growing: Nodes, nodes: list[int]) -> list[int]:
        """Returns the nodes' tokens. The root is part of the text, and is left out."""
        first = len(self.tokens)
        for node in nodes:
            if node != ROOT:
                self._places[node] = len(self.tokens)
                self.tokens.append(growing.tokens[node])
                self.parents.append(self._places[growing.parents[node]])
        return self.tokens[first:]
