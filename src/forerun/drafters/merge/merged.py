"""`a+b+c`: a drafter made of drafters. Every drafter runs inside one, if only beside those that a request brings."""

import functools
from collections import abc
from dataclasses import dataclass, field, replace

from forerun import tree
from forerun.draft import BaseDrafter, Budget, Draft, Resume, Sequence, Step, Tap, propose_checked
from forerun.drafters.merge.union import Union, UnionScorer
from forerun.drafters.tenants import Tenants
from forerun.planner.policy import DraftingTime, DraftPolicy, Outcome
from forerun.structured.grammar import allows

# These draft from what a request itself gives. They are always tried, and get the credit for a shared token.
REQUESTS_OWN = ("grammar", "prediction")

_WORTH_DROPPING_Q = 1.5  # tokens; weaker draft tokens do not spoil a sampled tree by being merged with it
_NO_DRAFT = Draft()


@dataclass
class _Proposal:
    """One sequence's share of a step, kept until the text shows what it was worth."""

    budget: Budget
    start: int  # the length of the text that it follows
    drafts: dict[str, Draft] = field(default_factory=dict)
    draft: Draft = _NO_DRAFT
    union: Union | None = None
    probe: Draft | None = None
    resume: Resume | None = None
    without_models: Draft | None = None  # None unless models were asked

    def whole(self) -> Draft:
        is_plain = self.probe is self.draft.probe and self.resume is self.draft.resume
        return self.draft if is_plain else replace(self.draft, probe=self.probe, resume=self.resume)


class MergedDrafter(BaseDrafter):
    """Asks the cheap sources first, and then those that run a model. The policy says which are asked at all."""

    def __init__(
        self, sources: dict[str, BaseDrafter], vocabulary: int, policy: DraftPolicy, clock: abc.Callable[[], float]
    ) -> None:
        self.sources, self.taps = sources, taps_of(sources.values())
        self.wants_prompt_logits = any(source.wants_prompt_logits for source in sources.values())
        self._vocabulary, self._policy, self._clock = vocabulary, policy, clock
        self._scorers = Tenants(functools.partial(UnionScorer, trusted=self._models))
        self._proposals: dict[Sequence, _Proposal] = {}
        self._attached: dict[Sequence, list[BaseDrafter]] = {}
        self._time = DraftingTime()

    def most_cached(self, seq: Sequence, cached: int) -> int:
        for source in self._sources_for(seq):
            cached = min(cached, max(source.most_cached(seq, cached), 0))
        return cached

    def attach(self, seq: Sequence, cached: int) -> None:
        self._attached[seq] = []
        for source in self._sources_for(seq):
            self._attached[seq].append(source)
            source.attach(seq, cached)

    def release(self, seq: Sequence) -> None:
        self._proposals.pop(seq, None)
        self._policy.finish(seq)
        for source in self._attached.pop(seq, ()):
            source.release(seq)

    def forget(self) -> None:
        for source in self.sources.values():
            source.forget()

    def read_prompts(self, seqs: list[Sequence]) -> bool:
        return any(source.read_prompts([seq]) for seq in seqs for source in self._sources_for(seq))

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        self._proposals = {seq: _Proposal(budget, len(seq.tokens)) for seq, budget in zip(seqs, budgets, strict=True)}
        overriding, models = [name for name, source in self.sources.items() if source.overrides], self._models
        asking, lookup_seconds, model_seconds = dict(zip(seqs, budgets, strict=True)), None, None
        policy, sources = self._policy, self.sources.values()
        policy.start_step(budgets[0])
        catching_up = policy.catch_up_seconds(sources, seqs)
        if (new := [seq for seq in seqs if seq.generated == 1]) and policy.asks_models(seqs, catching_up):
            for source in sources:
                source.read_prompts(new)
            catching_up = policy.catch_up_seconds(sources, seqs)
        if policy.asks_lookups(sources, seqs):
            unused = () if any(seq.brings_drafts for seq in seqs) else REQUESTS_OWN
            began, skipped = self._clock(), (*overriding, *models, *unused)
            self._ask(overriding, asking)
            asking = {seq: budget for seq, budget in asking.items() if not self._proposals[seq].drafts}
            self._ask([name for name in self.sources if name not in skipped], asking)
            for seq in seqs:
                self._merge(seq)
            lookup_seconds = self._clock() - began
        if models and policy.asks_models(seqs, catching_up):
            model_seconds = self._ask_models(models, asking)
        self._time = DraftingTime(lookup_seconds, model_seconds, catching_up)
        return [one.whole() for one in self._proposals.values()]

    def observe(self, step: Step) -> None:
        seqs, outcomes = [advance.seq for advance in step.advances], []
        for source in self._sources_for(*seqs):
            source.observe(step)
        for advance in step.advances:
            if proposal := self._proposals.pop(advance.seq, None):
                text = advance.seq.tokens[proposal.start :]
                outcomes.append(Outcome(proposal.budget, proposal.draft, proposal.without_models, advance, text))
                if proposal.union:
                    proposal.union.learn(text)
        self._policy.record(outcomes, self._time)

    @property
    def _models(self) -> list[str]:
        return [name for name, source in self.sources.items() if source.runs_model]

    def _sources_for(self, *seqs: Sequence) -> list[BaseDrafter]:
        """A sequence that generates nothing is alone in its pass, and no index of texts hears of it."""
        are_replies = all(seq.generates for seq in seqs)
        return [source for source in self.sources.values() if are_replies or source.caches_prefixes]

    def _ask_models(self, models: list[str], asking: dict[Sequence, Budget]) -> float | None:
        """Returns the seconds that they took, unless none was asked."""
        began, hints = self._clock(), {}
        for seq, budget in asking.items():
            draft = self._proposals[seq].draft
            hints[seq] = draft.within(budget) if draft else _NO_DRAFT, budget
        wanted = {name: self._policy.sequences_for(name, self.sources[name], hints) for name in models}
        budgets = {}
        for seq in dict.fromkeys(seq for seqs in wanted.values() for seq in seqs):
            proposal, (hint, budget) = self._proposals[seq], hints[seq]
            proposal.without_models = hint
            # Decided before any token is drawn, so that it cannot favour some tokens.
            if budget.sampled and len(models) == 1 and sum(hint.scores) < _WORTH_DROPPING_Q:
                proposal.drafts, budgets[seq] = {}, budget
            else:
                budgets[seq] = replace(budget, hint=hint, sampled=False) if hint or budget.sampled else budget
        for name, seqs in wanted.items():
            if seqs:
                self._ask([name], {seq: budgets[seq] for seq in seqs})
                if seconds := self.sources[name].first_step_seconds:
                    self._policy.record_first_step(name, seconds)
        for seq in budgets:
            self._merge(seq)
        return self._clock() - began if budgets else None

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
        proposal.union, proposal.draft = None, _NO_DRAFT
        if not proposal.drafts:
            return
        name, draft = next(iter(proposal.drafts.items()))
        # Scores matter when they are weighed against another source's, or against a price.
        needs_scores = len(self.sources) > 1 + len(REQUESTS_OWN) or seq.brings_drafts or proposal.budget.is_auto
        if len(proposal.drafts) == 1 and (draft.stays_whole or not needs_scores):
            proposal.draft = replace(draft, sources=draft.sources or [name] * len(draft))
        else:
            proposal.union = Union(proposal.drafts, self._scorers.of(seq), REQUESTS_OWN)
            proposal.draft = proposal.union.draft


def taps_of(sources: abc.Iterable[BaseDrafter]) -> tuple[Tap, ...]:
    return tuple(dict.fromkeys(tap for source in sources for tap in source.taps))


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
