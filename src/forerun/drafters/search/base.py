"""What all drafters share that have a row of logits for each node: they rank or draw its children, a step at a time."""

import functools
from abc import abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Protocol, cast

from forerun import tree
from forerun._native import CANDIDATES, RankCalibration
from forerun.draft import BaseDrafter, Budget, Draft, DrafterContext, Sequence, Step
from forerun.drafters.search.best_first import BestFirstTree
from forerun.drafters.search.calibration import SIBLING, Prior
from forerun.drafters.search.fixed_shape import FixedShapeTree, RankAcceptance, best_shape
from forerun.drafters.tenants import Tenants
from forerun.ops import Ranking
from forerun.ops.arrays import Array, HostArray, spread
from forerun.planner.policy import blended, step_pays
from forerun.sampling import SamplingRule
from forerun.sampling.rng import draw_children
from forerun.tree import ROOT


class Tree(Protocol):
    tokens: list[int]
    parents: list[int]

    def frontier(self) -> tuple[list[int], float]:
        """The nodes to expand next, and how many more tokens that should win."""

    def draft(self) -> Draft: ...


class RankedTree(Tree, Protocol):
    """It grows by the ranked children of one node at a time."""

    def width(self, node: int) -> int: ...

    def add_children(self, node: int, tokens: list[int], chances: list[float], leaves: frozenset[int]) -> None: ...


@dataclass
class TreeSearch:
    """One sequence's tree, kept until the text shows how good its rankings were."""

    tree: Tree
    start: int  # the length of the text that it follows
    draws: bool = False
    rankings: dict[int, Ranking] = field(default_factory=dict)  # what each expanded node, and ROOT, expects next

    @property
    def ranked(self) -> RankedTree:
        return cast(RankedTree, self.tree)

    def branch(self, node: int) -> list[int]:
        return tree.branch(self.tree.tokens, self.tree.parents, node)


class TreeDrafter(BaseDrafter):
    runs_model = True

    def __init__(self, context: DrafterContext, prior: Prior = SIBLING) -> None:
        self._backend, self._clock, self._prior = context.target.backend, context.clock, prior
        calibration = functools.partial(RankCalibration, *prior.start)
        self._calibrations: Tenants[dict[int, RankCalibration]] = Tenants(lambda: defaultdict(calibration))
        self._odds = Tenants(RankAcceptance)
        self._searches: dict[Sequence, TreeSearch] = {}
        self._step_seconds = 0.0
        self._tokens: HostArray | None = None  # the target's id for each logit, as int32, if it has only some

    @abstractmethod
    def _start_trees(self, budgets: dict[Sequence, Budget]) -> dict[Sequence, TreeSearch]:
        """A new tree, from `_new_search`, for each sequence that can draft."""

    @abstractmethod
    def _expand(self, frontiers: dict[Sequence, list[int]]) -> Array:
        """The logits after each node. The first frontier is the root alone."""

    @abstractmethod
    def _has_room(self, seq: Sequence, nodes: int) -> bool:
        """To expand that many more."""

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        began, self.first_step_seconds = self._clock(), 0.0
        self._searches = searches = self._start_trees(dict(zip(seqs, budgets, strict=True)))
        frontiers = {seq: [ROOT] for seq in searches}
        started, is_first = self._clock(), True
        while frontiers:
            self._grow(frontiers)
            offers = {seq: searches[seq].tree.frontier() for seq in frontiers}
            frontiers = {seq: nodes for seq, (nodes, _) in offers.items() if nodes and self._has_room(seq, len(nodes))}
            now = self._clock()
            if is_first:
                self.first_step_seconds = now - began
            self._step_seconds = blended(self._step_seconds, now - started)
            started, is_first = now, False
            if not step_pays(sum(offers[seq][1] for seq in frontiers), self._step_seconds, budgets[0]):
                break
        return [searches[seq].tree.draft() if seq in searches else Draft() for seq in seqs]

    def observe(self, step: Step) -> None:
        for advance in step.advances:
            seq = advance.seq
            if advance.draft.q:
                self._odds.of(seq).learn(advance.draft, advance.path)
            if search := self._searches.pop(seq, None):
                won = seq.tokens[search.start :]
                path = [ROOT, *tree.follow(search.tree.tokens, search.tree.parents, won)]
                for depth, (node, token) in enumerate(zip(path, won, strict=False)):
                    if ranking := search.rankings.get(node):
                        tokens, scores = ranking
                        self._calibration(seq, depth).learn(scores, tokens.index(token) if token in tokens else None)

    def release(self, seq: Sequence) -> None:
        self._searches.pop(seq, None)

    def _new_search(self, seq: Sequence, budget: Budget, batch: int) -> TreeSearch:
        shape = budget.shape
        if shape is None and budget.sampled:
            shape = best_shape(self._odds.of(seq).acceptance(), budget, budget.price_of(self._step_seconds) / batch)
        growing = BestFirstTree(budget, self._prior.child_shares) if shape is None else FixedShapeTree(shape, budget)
        return TreeSearch(growing, len(seq.tokens), draws=budget.sampled)

    def _grow(self, frontiers: dict[Sequence, list[int]]) -> None:
        """One draft step."""
        expanded = [(seq, node) for seq, nodes in frontiers.items() for node in nodes]
        self._add_children(expanded, self._expand(frontiers))

    def _add_children(self, nodes: list[tuple[Sequence, int]], logits: Array) -> None:
        """All rows are ranked in one call, which on a GPU is one wait."""
        rows, rules, counts = [], [], []
        for row, (seq, node) in enumerate(nodes):
            search = self._searches[seq]
            if search.draws:
                self._draw_children(seq, search, node, self._whole(logits[row : row + 1])[0])
            else:
                rows.append(row)
                rules.append(seq.sampler.draft_rule(search.branch(node)))
                counts.append(max(CANDIDATES, search.ranked.width(node)))
        if not rows:
            return
        rankings = self._rank(logits if len(rows) == len(nodes) else logits[rows], rules, max(counts))
        for row, count, (tokens, scores) in zip(rows, counts, rankings, strict=True):
            seq, node = nodes[row]
            search = self._searches[seq]
            search.rankings[node] = ranking = Ranking(tokens[:count], scores[:count])
            chances = self._calibration(seq, len(search.branch(node))).chances(ranking.scores)
            search.ranked.add_children(node, ranking.tokens, chances, seq.end_tokens)

    def _rank(self, logits: Array, rules: list[SamplingRule], count: int) -> list[Ranking]:
        if self._tokens is None:
            return self._backend.rank_rows(logits, rules, count)
        return self._backend.rank_among(logits, self._tokens, rules, count)

    def _whole(self, logits: Array) -> Array:
        return logits if self._tokens is None else spread(logits, self._tokens)

    def _draw_children(self, seq: Sequence, search: TreeSearch, node: int, logits: Array) -> None:
        assert isinstance(search.tree, FixedShapeTree)
        assert seq.sampler.rng
        q = self._backend.distribution(logits, seq.sampler.rule(search.branch(node)))
        if q is not None:
            search.tree.q[node] = q
            tokens = draw_children(q, search.tree.width(node), seq.sampler.replacement, seq.sampler.rng)
            search.tree.add_children(
                node, tokens, self._odds.of(seq).acceptance() + [0.0] * len(tokens), seq.end_tokens
            )

    def _calibration(self, seq: Sequence, depth: int) -> RankCalibration:
        return self._calibrations.of(seq)[min(depth, self._prior.depths - 1)]
