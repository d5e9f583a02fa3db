"""What a drafter is given and what it returns. docs/writing-a-drafter.md shows how to write one."""

import math
import operator
import time
from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from forerun import tree
from forerun.cache import BlockTable, KVBudget, KVCache
from forerun.errors import DrafterError, one_line
from forerun.models import Model, Tap
from forerun.ops.arrays import Array
from forerun.sampling.rng import Distribution
from forerun.sequence import Sequence
from forerun.suffix.corpus import TokenArray
from forerun.tree import ROOT

__all__ = ["ROOT", "Advance", "BaseDrafter", "Budget", "Draft", "Sequence", "Step", "Tap"]

MAX_SEQUENCES = 64  # in one pass
MAX_TREE_ROWS = 1024  # in one pass, over all sequences


class Resume(NamedTuple):
    """The root and then `tokens` have been through the target's first layers, in its own cache, and stand there."""

    layer: int
    tokens: abc.Sequence[int]  # a chain
    states: Array  # [root + tokens, hidden]: what enters that layer


@dataclass(frozen=True)
class Draft:
    """A tree of draft tokens that may follow one sequence. An empty one is plain decoding."""

    tokens: abc.Sequence[int] = ()
    parents: abc.Sequence[int] = ()  # an earlier node, or ROOT for the sequence's last token
    scores: abc.Sequence[float] = ()  # the chance that the node is accepted, and so its ancestors too
    sources: abc.Sequence[str] = ()  # which drafter each node is credited to, in a merged tree
    # Only if `Budget.sampled`: what each node's children were drawn from, in the order in which they stand.
    # Whether a node exists may not depend on its own token, nor on its descendants.
    q: abc.Mapping[int, Distribution] = field(default_factory=dict)
    # A second tree, which is run and never accepted. A row's score is the tokens that running it should win later.
    # Scores may not rise, for the planner keeps the first rows.
    probe: "Draft | None" = None
    resume: Resume | None = None
    is_sized: bool = False  # the drafter has weighed its rows against `Budget.prices`, so the planner keeps them all

    def __len__(self) -> int:
        return len(self.tokens)

    def select(self, nodes: abc.Sequence[int]) -> "Draft":
        """The tree of these nodes, in this order. Each must come after its parent. It has nothing else."""
        parents = tree.subtree_parents(self.parents, nodes)
        sources = [self.sources[node] for node in nodes] if self.sources else ()
        return Draft([self.tokens[node] for node in nodes], parents, [self.scores[node] for node in nodes], sources)

    @property
    def stays_whole(self) -> bool:
        return bool(self.q) or self.is_sized

    @property
    def rows(self) -> int:
        """Beside the root."""
        return len(self) + len(self.probe or ())

    def with_probe(self) -> tuple[list[int], list[int]]:
        """The tokens and the parents of all its rows."""
        probe = self.probe or Draft()
        moved = (ROOT if parent == ROOT else len(self) + parent for parent in probe.parents)
        return [*self.tokens, *probe.tokens], [*self.parents, *moved]

    def within(self, budget: "Budget") -> "Draft":
        """The best nodes that the budget allows, best first. A whole tree that is within it stays as it is."""
        if (budget.sampled if self.q else self.is_sized) and len(self) < budget.rows:
            width = max(map(len, tree.children_of(self.parents).values()))
            if max(tree.depths(self.parents), default=0) <= budget.depth and width <= budget.width:
                return self
        if budget.shape is not None:
            return self.select(tree.fit_shape(self.parents, self.scores, budget.shape)).within(
                replace(budget, shape=None)
            )
        return self.select(tree.best_first(self.parents, self.scores, budget.depth, budget.width)[: budget.rows - 1])


@dataclass(frozen=True)
class Budget:
    """What one sequence's draft may cost. The engine prunes whatever goes beyond it."""

    rows: int  # the root is one of them
    depth: int
    width: int  # the most children of a node
    shape: abc.Sequence[int] | None = None  # the parents of a fixed tree, whose siblings stand in order of rank
    sampled: bool = False  # a rejection rule will verify, so children may be drawn from a distribution q
    # prices[k] is the least score for which a node after the best k is worth its row. They never fall.
    prices: abc.Sequence[float] = ()
    # Tokens per second at present, which is the price of time.
    rate: float = 0.0
    pass_seconds: float = 0.0  # of this pass without drafts; like the rate, 0 for a fixed tree
    # What cheaper drafters have proposed already, best first. If they are sure, a model may save its time.
    hint: Draft = field(default_factory=Draft)
    probe_rows: int = 0  # that a probe may have beyond `rows`, which it otherwise shares with the draft
    row_prices: abc.Sequence[float] = ()  # the true ones, if `prices` had to be averaged so as not to fall
    likely_saving: float = math.inf  # seconds that a good drafter might save on each token, in a batch of this size

    @property
    def is_auto(self) -> bool:
        """Whether the planner sets prices on rows and on time. Under a fixed tree, both are free."""
        return self.rate > 0

    def price_of(self, seconds: float) -> float:
        """The accepted tokens that drafting for this long must be expected to bring."""
        return self.rate * seconds

    def worth(self, scores: abc.Iterable[float]) -> float:
        """The tokens that the best of these nodes should win, less the price of their rows."""
        best = sorted(scores, reverse=True)[: self.rows - 1]
        if not self.prices:
            return sum(best)
        return sum(score - price for score, price in zip(best, self.prices, strict=False) if score > price)


class Advance(NamedTuple):
    """What a pass did for one sequence. The tokens that it generated are already in `seq.tokens`."""

    seq: Sequence
    start: int  # the position of the first kept row
    kept: list[int]  # rows of the pass that stay in the cache, for seq.tokens[start : start + len(kept)]
    draft: Draft  # as it was checked, after pruning
    path: list[int]  # the accepted nodes
    logits: Array  # [root + nodes, vocabulary]; no rows in the middle of a prompt
    prompt_logits: Array  # of the kept rows before the root; no rows unless a drafter `wants_prompt_logits`
    probe_logits: Array  # of the rows of `draft.probe`


class Step(NamedTuple):
    """One pass of the target. Its arrays are the backend's own, and the next pass overwrites them."""

    advances: list[Advance]
    taps: dict[Tap, Array]  # [rows of the pass, hidden]


class BaseDrafter(ABC):
    """Every hook that the engine calls. Only `propose` is needed. Wrong drafts cost time, and never change the text."""

    taps: tuple[Tap, ...] = ()  # the target's hidden states that it wants
    wants_prompt_logits = False  # it is given the logits of a prompt's rows
    runs_model = False  # in a merge it is asked last, with the others' draft as a hint, and only if they leave doubt
    overrides = False  # in a merge it is asked first, and any draft of its own replaces the others'
    caches_prefixes = False  # it is also given the sequences that only fill the caches, and generate nothing
    # If it runs a model, for `planner/policy.py`:
    usual_gain: float | None = None  # tokens that it wins in a pass where the others' first tokens fail, if it knows
    first_step_seconds = 0.0  # of its last `propose`, if that ran the model

    @abstractmethod
    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        """One draft for each sequence."""

    def attach(self, seq: Sequence, cached: int) -> None:
        """A sequence is admitted or resumed. No step will cover its first `cached` tokens."""

    def observe(self, step: Step) -> None:
        """Follows every pass of the target, prompt chunks included."""

    def release(self, seq: Sequence) -> None:
        """The sequence is finished, cancelled or preempted, perhaps in the middle of a step."""

    def most_cached(self, seq: Sequence, cached: int) -> int:
        """Before `attach`: of the tokens that the target has cached, how many it can do without the taps of."""
        return cached

    def has_match(self, seq: Sequence, tokens: int) -> bool:
        """Whether the last so many tokens have occurred before. If so, it is asked even while it is backed off."""
        return False

    def catch_up_seconds(self, seqs: list[Sequence], spare_seconds: float) -> float:
        """The time that it needs to read text it has skipped. Drafting may yet save `spare_seconds` a sequence."""
        return 0.0

    def read_prompts(self, seqs: list[Sequence]) -> bool | None:
        """Before their first draft, unless it is backed off. Their first tokens are out, and do not wait for this.

        Of a sequence that generates nothing it reads only a little, and returns true if it should be called again.
        """
        return None

    def forget(self) -> None:
        """Drop what it has learnt from finished requests' text."""


class DrafterContext(NamedTuple):
    """What a built-in drafter is built for."""

    target: Model
    kv: KVBudget
    cache: KVCache  # the target's
    slots: abc.Mapping[Sequence, BlockTable]  # in it, of each attached sequence
    corpus: abc.Sequence[TokenArray] = ()  # earlier replies, oldest first
    clock: abc.Callable[[], float] = time.perf_counter
    trusts_code: bool = False  # that a draft model brings
    spare_seconds: abc.Callable[[Sequence], float] = lambda seq: math.inf  # as in `catch_up_seconds`


def propose_checked(drafter: BaseDrafter, seqs: list[Sequence], budgets: list[Budget], vocabulary: int) -> list[Draft]:
    proposed = drafter.propose(seqs, budgets)
    try:
        if isinstance(proposed, Draft):
            raise TypeError("put it in a list")
        if len(drafts := list(proposed)) != len(seqs):
            raise ValueError(f"it has {len(drafts)} for {len(seqs)}; `Draft()` is an empty one")
        return [_checked(draft, vocabulary) for draft in drafts]
    except (AttributeError, TypeError, ValueError) as error:
        raise DrafterError(
            f"{type(drafter).__name__}.propose must return one valid Draft for each sequence: {one_line(error)}"
        ) from error


def _checked(draft: Draft, vocabulary: int) -> Draft:
    tokens, parents = list(map(operator.index, draft.tokens)), list(map(operator.index, draft.parents))
    scores = list(map(float, draft.scores))
    if not len(tokens) == len(parents) == len(scores):
        raise ValueError(f"it has {len(tokens)} tokens, {len(parents)} parents and {len(scores)} scores")
    for node, (token, parent, score) in enumerate(zip(tokens, parents, scores, strict=True)):
        if not 0 <= token < vocabulary:
            raise ValueError(f"token {token} is outside the vocabulary of {vocabulary}")
        if not ROOT <= parent < node:
            raise ValueError(f"node {node} has the parent {parent}, which does not come before it")
        if not 0 <= score <= 1:
            raise ValueError(f"the score {score} is not a chance from 0 to 1")
    if len(draft.sources) not in (0, len(tokens)):
        raise ValueError(f"it has {len(tokens)} tokens and {len(draft.sources)} sources")
    for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)) if draft.q else ():
        if (q := draft.q.get(parent)) is not None and not (token < len(q) <= vocabulary and q[token] > 0):
            raise ValueError(f"node {node} cannot have been drawn from its parent's q")
    if (resume := draft.resume) is not None and len(resume.states) != 1 + len(resume.tokens):
        raise ValueError(f"it resumes {len(resume.tokens)} tokens and the root from {len(resume.states)} states")
    probe = _checked(draft.probe, vocabulary) if draft.probe else None
    return Draft(tokens, parents, scores, draft.sources, draft.q if tokens else {}, probe, resume, draft.is_sized)
