"""Sequoia's search for the best fixed tree (Chen et al., arXiv 2402.12374).

`acceptance[k]` is the chance that a node's child of rank k is the one accepted, taken to be the same at
every node. A tree is then expected to win the sum, over its nodes and root, of the products along their paths.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from forerun.tree import ROOT


class Tuned(NamedTuple):
    parents: list[int]  # level by level, siblings in order of rank
    expected_tokens: float


class Search:
    """The best trees of up to `rows` rows and `levels` levels. Both count the root."""

    def __init__(self, acceptance: Sequence[float], rows: int, levels: int) -> None:
        alone = np.full(rows + 1, -np.inf)
        alone[1] = 1
        # By level limit, then by exact count of rows: the tokens, the root's children, and each child's rows.
        self._tokens = [alone]
        self._children = [np.zeros(rows + 1, np.int16)]
        self._shares: list[list[NDArray[np.int16]]] = [[]]
        while len(self._tokens) < min(levels, rows):
            self._add_level(acceptance[: rows - 1], alone)
            if np.array_equal(self._tokens[-1], self._tokens[-2]):
                break  # more levels would change nothing

    @property
    def levels(self) -> int:
        """Beyond this many, no tree is better."""
        return len(self._tokens)

    def _add_level(self, acceptance: Sequence[float], alone: NDArray[np.float64]) -> None:
        below, rows = self._tokens[-1], len(alone) - 1
        feasible = np.flatnonzero(below > -np.inf)[-1]  # a subtree can have from 1 to this many rows
        partial, best, children, shares = alone, alone, np.zeros(rows + 1, np.int16), []
        for rank, chance in enumerate(acceptance):
            # options[m, s - 1]: the earlier children and the root have m - s rows, and this child has s.
            padded = np.concatenate([np.full(feasible, -np.inf), partial[:-1]])
            options = sliding_window_view(padded, feasible)[:, ::-1] + chance * below[1 : feasible + 1]
            share = options.argmax(1)
            partial = options[np.arange(rows + 1), share]
            shares.append((share + 1).astype(np.int16))
            children[partial > best] = rank + 1
            best = np.maximum(best, partial)
        self._tokens.append(best)
        self._children.append(children)
        self._shares.append(shares)

    def expected_tokens(self, rows: int, levels: int) -> float:
        return float(self._tokens[min(levels, self.levels) - 1][: rows + 1].max())

    def tree(self, rows: int, levels: int) -> Tuned:
        """Of equally good trees, the smallest."""
        level = min(levels, self.levels) - 1
        parents: list[int] = []
        queue = deque([(ROOT, int(self._tokens[level][: rows + 1].argmax()), level)])
        while queue:
            node, left, level = queue.popleft()
            sizes = []
            for rank in reversed(range(self._children[level][left])):
                sizes.append(int(self._shares[level][rank][left]))
                left -= sizes[-1]
            for size in reversed(sizes):
                queue.append((len(parents), size, level - 1))
                parents.append(node)
        return Tuned(parents, self.expected_tokens(rows, levels))


def fastest_tree(
    acceptance: Sequence[float], pass_seconds: Mapping[int, float], level_seconds: float, levels: int
) -> tuple[Tuned, float]:
    """The tree with the least time for a token, and that time. Each level below the root costs `level_seconds`."""
    search = Search(acceptance, max(pass_seconds), levels)
    per_token, rows, levels = min(
        ((seconds + (level - 1) * level_seconds) / search.expected_tokens(rows, level), rows, level)
        for rows, seconds in pass_seconds.items()
        for level in range(1, search.levels + 1)
    )
    return search.tree(rows, levels), per_token
