"""Grows a tree of the draft model's tokens, and derives from it a tree of the target's.

Each path of the draft's tokens spells some bytes, which the target would split into a branch of its own tokens. The
path's probability is added to every node on that branch. A node's children are then ranked by these sums, as if they
were logits, so that the request's noise and penalties apply by the target's ids and positions.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from forerun.draft import Budget, Draft
from forerun.drafters.model.cross_tokenizer.mapping import TokenMapping, Tokens
from forerun.drafters.search.best_first import BestFirstTree
from forerun.ops import Ranking
from forerun.tree import ROOT

_ODD_SPLIT = 0.02  # the weight of a path that the target would have split in another way
# The chance that a token which the draft has not gone beyond is whole, and not the start of a longer one.
_WHOLE_WORD, _WHOLE_OTHER = 0.97, 0.75
_MOST_STEPS_A_LEVEL = 4  # a draft can go on spelling one token, or bytes that the target lacks, without end

Ranker = Callable[[Tokens, dict[int, float]], tuple[Ranking, list[float]]]  # of a branch's children; with their chances


@dataclass
class _Node:
    """Of the target's tokens."""

    children: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # the weight through each
    tips: dict[int, float] = field(default_factory=dict)  # the paths that end here and have not been expanded
    ranked: tuple[Ranking, list[float]] | None = None


class DraftPaths:
    """The tree of the draft's tokens. It starts as a chain of the text's last ones, which may yet be split anew."""

    def __init__(self, mapping: TokenMapping, text: Tokens, chain: Sequence[int]) -> None:
        self._mapping, self._text = mapping, text
        self.tokens, self.parents = list(chain), list(range(ROOT, len(chain) - 1))
        self.chain_length = len(chain)
        self._branches: dict[int, Tokens] = {}
        self.nodes: dict[Tokens, _Node] = defaultdict(_Node)

    def add_root(self, parent: int, token: int, piece: bytes, weight: float) -> None:
        """A token after a node of the chain, of which `piece` lies beyond the text."""
        self._add(parent, (), token, piece, weight)

    def expand(self, path: int, likeliest: Ranking, least: float) -> None:
        """A child needs the share `least` of the heaviest one's weight. What goes to no child stays where it was."""
        branch = self._branches.get(path, ())
        weight = self.nodes[branch].tips.pop(path, 1.0)
        moved = heaviest = 0.0
        for token, logprob in zip(*likeliest, strict=True):
            if (share := weight * math.exp(logprob)) < least * heaviest:
                break
            if added := self._add(path, branch, token, self._mapping.draft.pieces[token], share):
                moved, heaviest = moved + share, max(heaviest, added)
        self._weigh(branch, -moved)

    def _add(self, parent: int, above: Tokens, token: int, piece: bytes, weight: float) -> float:
        """Returns the weight that the new path got, if it has one."""
        if piece:
            branch, is_usual = self._mapping.extend(self._text, above, piece)
            weight *= 1.0 if is_usual else _ODD_SPLIT
        elif token in self._mapping.specials_to_target:
            branch = (*above, self._mapping.specials_to_target[token])
        else:
            return 0.0
        if not branch or not weight:
            return 0.0
        self._branches[len(self.tokens)] = branch
        self.nodes[branch].tips[len(self.tokens)] = weight
        self.tokens.append(token)
        self.parents.append(parent)
        self._weigh(branch, weight)
        return weight

    def _weigh(self, branch: Tokens, weight: float) -> None:
        for depth, token in enumerate(branch):
            node = self.nodes[branch[:depth]]
            node.children[token] += weight
            node.ranked = None


class TargetTree:
    """It is made afresh after each step, since a step can turn one draft token into another."""

    def __init__(self, paths: DraftPaths, budget: Budget, child_shares: Sequence[float], pieces: list[bytes]) -> None:
        self.paths, self._pieces = paths, pieces
        self._tree = BestFirstTree(budget, child_shares)
        self._budget, self._child_shares = budget, child_shares
        self._tips: list[tuple[float, int]] = []
        self._steps_left = _MOST_STEPS_A_LEVEL * budget.depth
        self.tokens, self.parents = self._tree.tokens, self._tree.parents

    def rebuild(self, rank: Ranker, leaves: frozenset[int]) -> dict[int, Ranking]:
        """Returns the ranking after each node."""
        self._tree = tree = BestFirstTree(self._budget, self._child_shares)
        self.tokens, self.parents, self._tips = tree.tokens, tree.parents, []
        self._steps_left -= 1
        rankings, nodes = {}, self.paths.nodes
        # A node, its branch, its weight, and its chance as text.
        queue: list[tuple[int, Tokens, float, float]] = [(ROOT, (), 1.0, 1.0)]
        for number, branch, weight, reached in queue:
            node = nodes[branch]
            if len(branch) < self._budget.depth and leaves.isdisjoint(branch[-1:]):
                self._tips += [(reached * min(own / weight, 1), path) for path, own in node.tips.items()]
            if not node.children or not leaves.isdisjoint(branch[-1:]):
                continue
            node.ranked = node.ranked or rank(branch, node.children)
            rankings[number], chances = node.ranked
            known, tokens, first = max(1 - sum(node.tips.values()) / weight, 0), node.ranked[0].tokens, len(tree.tokens)
            wholes = [self._whole(nodes[*branch, token], token, node.children[token]) for token in tokens]
            tree.add_children(number, tokens, [known * a * b for a, b in zip(chances, wholes, strict=True)], leaves)
            for child, token in enumerate(tree.tokens[first:], first):
                as_text = tree.scores[child] / wholes[tokens.index(token)]
                queue.append((child, (*branch, token), node.children[token], as_text))
        return rankings

    def frontier(self) -> tuple[list[int], float]:
        """Of the draft's paths."""
        return self._tree.best_to_expand(self._tips if self._steps_left > 0 else [])

    def draft(self) -> Draft:
        return self._tree.draft()

    def _whole(self, node: _Node, token: int, weight: float) -> float:
        chance = _WHOLE_WORD if self._pieces[token][-1:].isalpha() else _WHOLE_OTHER
        return 1 - (1 - chance) * min(sum(node.tips.values()) / weight, 1)
