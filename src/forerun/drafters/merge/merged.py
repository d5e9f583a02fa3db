"""`a+b+c`: a drafter made of drafters. Every drafter runs inside one, if only beside those that a request brings."""

import functools
import math
from collections import abc
from dataclasses import dataclass, field, replace
from typing import Any

from forerun import tree
from forerun.draft import Advance, Budget, Draft, Drafter, Resume, Sequence, Step, propose_checked
from forerun.drafters.merge.union import Union, UnionScorer
from forerun.drafters.tenants import Tenants
from forerun.planner.backoff import Throttle
from forerun.structured.grammar import allows

# These guess from what a request itself gives. They are always tried, and get the credit for a shared guess.
REQUESTS_OWN = ("grammar", "prediction")

# A copy is confident if its best few nodes are expected to win this share of their number.
_CONFIDENT_NODES = 8
_CONFIDENT_SHARE = 0.75
_WORTH_DROPPING_Q = 1.5  # tokens; weaker guesses do not spoil a sampled tree by being merged with it
_LONG_MATCH = 4  # tokens
_USUAL_REPLY = 128.0  # tokens, until some replies have been seen


@dataclass
class _Proposal:
    """One sequence's share of a step, kept until the text shows what it was worth."""

    budget: Budget
    start: int  # the length of the text that it follows
    drafts: dict[str, Draft] = field(default_factory=dict)
    draft: Draft = field(default_factory=Draft)
    union: Union | None = None
    probe: Draft | None = None
    resume: Resume | None = None
    without_models: Draft | None = None  # None unless models were asked


@dataclass
class _Tier:
    """Sources that are asked together, and rested together when `auto` finds that they do not pay."""

    throttle: Throttle = field(default_factory=Throttle)
    seconds: float | None = None  # spent in this step; None if it was not asked
    backlog_seconds: float = 0.0  # the time that it needed, at the start of this step, to read skipped text


class MergedDrafter:
    """Asks the cheap sources first. Those that run a model are asked only if that leaves room for doubt."""

    def __init__(self, sources: dict[str, Drafter], vocabulary: int, clock: abc.Callable[[], float]) -> None:
        self.sources = sources
        self.taps = tuple(dict.fromkeys(tap for source in sources.values() for tap in source.taps))
        self.wants_prompt_logits = bool(self._having("wants_prompt_logits"))
        self._vocabulary, self._clock = vocabulary, clock
        self._scorers = Tenants(functools.partial(UnionScorer, trusted=self._having("runs_model")))
        self._cheap, self._models = _Tier(), _Tier()
        self._proposals: dict[Sequence, _Proposal] = {}
        self._attached: dict[Sequence, list[Drafter]] = {}
        self._likely_saving, self._usual_reply = math.inf, _USUAL_REPLY

    def most_cached(self, seq: Sequence, cached: int) -> int:
        for name in self._having("most_cached"):
            cached = min(cached, max(self.sources[name].most_cached(seq, cached), 0))  # type: ignore[attr-defined]
        return cached

    def attach(self, seq: Sequence, cached: int) -> None:
        self._attached[seq] = []
        for source in self.sources.values():
            self._attached[seq].append(source)
            source.attach(seq, cached)

    def release(self, seq: Sequence) -> None:
        self._proposals.pop(seq, None)
        if seq.finish_reason == "stop":
            self._usual_reply += 0.25 * (seq.generated - self._usual_reply)
        for source in self._attached.pop(seq, ()):
            source.release(seq)

    def forget(self) -> None:
        for name in self._having("forget"):
            self.sources[name].forget()  # type: ignore[attr-defined]

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        self._proposals = {seq: _Proposal(budget, len(seq.tokens)) for seq, budget in zip(seqs, budgets, strict=True)}
        overriding, models = self._having("overrides"), self._having("runs_model")
        asking = dict(zip(seqs, budgets, strict=True))
        self._cheap.seconds = self._models.seconds = None
        self._models.backlog_seconds = self._backlog_seconds(seqs)
        if self._cheap.throttle.is_awake or any(map(_brings_guesses, seqs)) or self._has_long_match(seqs):
            began = self._clock()
            self._ask(overriding, asking)
            asking = {seq: budget for seq, budget in asking.items() if not self._proposals[seq].drafts}
            self._ask([name for name in self.sources if name not in overriding + models], asking)
            for seq in seqs:
                self._merge(seq)
            self._cheap.seconds = self._clock() - began
        if models and self._models_may_pay(seqs):
            self._ask_models(models, asking)
        return [replace(one.draft, probe=one.probe, resume=one.resume) for one in self._proposals.values()]

    def observe(self, step: Step) -> None:
        self._likely_saving = step.likely_saving
        for source in self.sources.values():
            if hasattr(source, "is_resting"):
                source.is_resting = not self._models_may_pay([advance.seq for advance in step.advances])
            source.observe(step)
        judged = [(self._proposals.pop(one.seq), one) for one in step.advances if one.seq in self._proposals]
        for proposal, advance in judged:
            if proposal.union:
                proposal.union.learn(advance.seq.tokens[proposal.start :])
        if judged and judged[0][0].budget.rate:
            self._settle_accounts(judged)

    def _has_long_match(self, seqs: list[Sequence]) -> bool:
        """Finding one takes microseconds, and it is likely to go on, however badly guessing has paid so far."""
        indexes: list[Any] = [self.sources[name] for name in self._having("has_match")]
        return any(index.has_match(seq, _LONG_MATCH) for index in indexes for seq in seqs)

    def _backlog_seconds(self, seqs: list[Sequence]) -> float:
        behind: list[Any] = [self.sources[name] for name in self._having("backlog_seconds")]
        for source in behind:
            if hasattr(source, "spare_seconds") and seqs:
                source.spare_seconds = self._seconds_to_win(seqs) / len(seqs)
        return float(sum(source.backlog_seconds(seqs) for source in behind))

    def _seconds_to_win(self, seqs: list[Sequence]) -> float:
        if self._likely_saving == math.inf:
            return math.inf
        # A reply that outlasts the usual one is expected to go on for as long again.
        to_come = sum(min(seq.room - 1, max(self._usual_reply - seq.generated, seq.generated)) for seq in seqs)
        return to_come * self._likely_saving

    def _models_may_pay(self, seqs: list[Sequence]) -> bool:
        """Not if reading the text so far costs more than the rest of the replies can win back."""
        to_win = self._seconds_to_win(seqs)
        return to_win == math.inf or (self._models.throttle.is_awake and self._backlog_seconds(seqs) < to_win)

    def _settle_accounts(self, judged: list[tuple[_Proposal, Advance]]) -> None:
        """The models are credited with what the step won beyond what the cheap sources alone would have."""
        cheap = total = promise = 0.0
        for proposal, advance in judged:
            text, prices = advance.seq.tokens[proposal.start :], proposal.budget.prices
            won, paid = len(advance.path), sum(prices[: advance.draft.rows])
            total += won - paid
            if proposal.without_models is not None:
                # To push out a right guess is bad luck or a bad score, and calibration deals with that.
                would_win, paid = _alone(proposal.without_models, prices, text)
                won = min(won, would_win)
            cheap += won - paid
            if proposal.draft and not advance.draft:
                best = proposal.draft.within(proposal.budget).tokens[0]
                promise += (1 - prices[0]) * (text[:1] == [best])
        budget = judged[0][0].budget
        token = 1 / (budget.rate * budget.pass_seconds)  # in plain passes
        for tier, tokens in ((self._cheap, cheap), (self._models, total - cheap)):
            behind = tier.backlog_seconds / budget.pass_seconds
            if tier.seconds is None:
                tier.throttle.rest(behind)
            else:
                spent = tier.seconds / budget.pass_seconds
                tier.throttle.record(tokens * token - spent, min(behind, spent), promise * token)

    def _having(self, attribute: str) -> list[str]:
        return [name for name, source in self.sources.items() if getattr(source, attribute, False)]

    def _ask_models(self, models: list[str], asking: dict[Sequence, Budget]) -> None:
        began, budgets = self._clock(), {}
        for seq, budget in asking.items():
            proposal = self._proposals[seq]
            hint = proposal.draft.within(budget)
            nodes = min(_CONFIDENT_NODES, budget.rows - 1, budget.depth)
            if sum(hint.scores[:nodes]) >= _CONFIDENT_SHARE * nodes:
                continue
            proposal.without_models = hint
            # Decided before any token is drawn, so that it cannot favour some tokens.
            if budget.sampled and len(models) == 1 and sum(hint.scores) < _WORTH_DROPPING_Q:
                proposal.drafts, budgets[seq] = {}, budget
            else:
                budgets[seq] = replace(budget, hint=hint, sampled=False)
        if budgets:
            self._ask(models, budgets)
            for seq in budgets:
                self._merge(seq)
            self._models.seconds = self._clock() - began

    def _ask(self, names: list[str], asking: dict[Sequence, Budget]) -> None:
        for name in names if asking else ():
            proposed = propose_checked(self.sources[name], list(asking), list(asking.values()), self._vocabulary)
            for seq, draft in zip(asking, proposed, strict=True):
                proposal = self._proposals[seq]
                proposal.probe, proposal.resume = proposal.probe or draft.probe, draft.resume or proposal.resume
                if draft := _legal(seq, draft):
                    proposal.drafts[name] = draft

    def _merge(self, seq: Sequence) -> None:
        proposal = self._proposals[seq]
        proposal.union, proposal.draft = None, Draft()
        if not proposal.drafts:
            return
        name, draft = next(iter(proposal.drafts.items()))
        # Scores matter when they are weighed against another source's, or against a price.
        needs_scores = len(self.sources) > 1 + len(REQUESTS_OWN) or _brings_guesses(seq) or proposal.budget.rate
        if len(proposal.drafts) == 1 and (draft.stays_whole or not needs_scores):
            proposal.draft = replace(draft, sources=draft.sources or [name] * len(draft))
        else:
            proposal.union = Union(proposal.drafts, self._scorers.of(seq), REQUESTS_OWN)
            proposal.draft = proposal.union.draft


def _brings_guesses(seq: Sequence) -> bool:
    return bool(seq.prediction or seq.sampler.grammar)


def _legal(seq: Sequence, draft: Draft) -> Draft:
    """Without the nodes that the request's grammar rules out. A sampled tree may not be cut by its tokens."""
    grammar = seq.sampler.grammar
    if grammar is None or draft.q:
        return draft
    branches, legal = tree.branches(draft.tokens, draft.parents), [tree.ROOT]
    for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
        if parent in legal and allows(grammar.allowed(branches[parent]), token):
            legal.append(node)
    return draft.select(legal[1:])


def _alone(draft: Draft, prices: abc.Sequence[float], text: list[int]) -> tuple[int, float]:
    """The tokens that this draft would have won by itself, and the price of its rows. It is best node first."""
    paid = [price for score, price in zip(draft.scores, prices, strict=False) if score > price]
    draft = draft.select(range(len(paid)))
    return len(tree.follow(draft.tokens, draft.parents, text)), sum(paid)
