"""Decides which drafters are asked in each step. Nothing else does.

The lookup drafters are asked unless their throttle has switched them off. They are asked even then if a request brings
a prediction or a grammar, or if its text ends in a long match.

A drafter that runs a model is asked unless one of these holds:

1. The models' throttle has switched them off, because they kept losing time.
2. Reading the text that they have skipped would take longer than the rest of the replies can save.
3. The lookups' draft is confident already.
4. It knows its usual gain, and that would not pay for its first step.

It then takes further steps for as long as they pay. Under a fixed tree time has no price, so only rule 3 applies.
"""

import math
from collections import abc, defaultdict
from typing import NamedTuple

from forerun import tree
from forerun.draft import Advance, BaseDrafter, Budget, Draft, Sequence
from forerun.planner.throttle import Throttle

_USUAL_REPLY = 128.0  # tokens, until some replies have been seen
_LONG_MATCH = 4  # tokens
# A draft is confident if its best few nodes are expected to win this share of their number.
_CONFIDENT_NODES, _CONFIDENT_SHARE = 8, 0.75


class Outcome(NamedTuple):
    """What was drafted for one sequence in a step, and what came of it."""

    budget: Budget
    draft: Draft  # before the planner pruned it
    without_models: Draft | None  # what the other drafters alone gave; None unless models were asked
    advance: Advance
    text: list[int]  # that really followed


class DraftingTime(NamedTuple):
    """Seconds, in one step. None is for drafters that were not asked."""

    lookups: float | None = None
    models: float | None = None
    catching_up: float = 0.0  # that the models needed at its start, to read skipped text


class DraftPolicy:
    def __init__(self) -> None:
        self._lookups, self._models = Throttle(), Throttle()
        self._likely_saving = math.inf  # seconds a token, in the batch as it is
        self._usual_reply = _USUAL_REPLY
        self._first_step_seconds = defaultdict[str, float](float)  # of each drafter, by its name

    def start_step(self, budget: Budget) -> None:
        self._likely_saving = budget.likely_saving

    def spare_seconds(self, seq: Sequence) -> float:
        """What a good drafter could save in the rest of this reply."""
        if self._likely_saving == math.inf or not seq.generates:
            return math.inf
        # A reply that outlasts the usual one is expected to go on for as long again.
        return self._likely_saving * min(seq.room - 1, max(self._usual_reply - seq.generated, seq.generated))

    def catch_up_seconds(self, drafters: abc.Iterable[BaseDrafter], seqs: list[Sequence]) -> float:
        models = (drafter for drafter in drafters if drafter.runs_model)
        return sum(model.catch_up_seconds([seq], self.spare_seconds(seq)) for model in models for seq in seqs)

    def asks_lookups(self, drafters: abc.Iterable[BaseDrafter], seqs: list[Sequence]) -> bool:
        """Finding a long match takes microseconds, and it is likely to go on, however badly drafting has done."""
        if self._lookups.is_on or any(seq.brings_drafts for seq in seqs):
            return True
        return any(drafter.has_match(seq, _LONG_MATCH) for drafter in drafters for seq in seqs)

    def asks_models(self, seqs: list[Sequence], catching_up: float) -> bool:
        """Rules 1 and 2, which are for the whole batch."""
        spare = sum(map(self.spare_seconds, seqs))
        return spare == math.inf or (self._models.is_on and catching_up < spare)

    def sequences_for(
        self, name: str, drafter: BaseDrafter, hints: dict[Sequence, tuple[Draft, Budget]]
    ) -> list[Sequence]:
        """Rules 3 and 4. Each sequence comes with what the lookups have drafted for it."""
        unsure = {seq: pair for seq, pair in hints.items() if not _is_confident(*pair)}
        if (gain := drafter.usual_gain) is None or not unsure:
            return list(unsure)
        seconds = self._first_step_seconds[name] / len(unsure)
        seqs = [seq for seq, (hint, budget) in unsure.items() if step_pays(gain * _doubt(hint), seconds, budget)]
        if not seqs:  # or an estimate that is too high could never be corrected
            self._first_step_seconds[name] *= 0.98
        return seqs

    def record_first_step(self, name: str, seconds: float) -> None:
        self._first_step_seconds[name] = blended(self._first_step_seconds[name], seconds)

    def finish(self, seq: Sequence) -> None:
        if seq.finish_reason == "stop":
            self._usual_reply += 0.25 * (seq.generated - self._usual_reply)

    def record(self, outcomes: abc.Sequence[Outcome], time: DraftingTime) -> None:
        """The models are credited with what was accepted beyond what the others alone would have had."""
        if not (outcomes and (budget := outcomes[0].budget).is_auto):
            return
        by_lookups = total = unchecked_gain = 0.0
        for one in outcomes:
            prices = one.budget.row_prices or one.budget.prices
            accepted, paid = len(one.advance.path), sum(prices[: one.advance.draft.rows])
            total += accepted - paid
            if one.without_models is not None:
                # To push out a right token is bad luck or a bad score, and calibration deals with that.
                alone, paid = _alone(one.without_models, prices, one.text)
                accepted = min(accepted, alone)
            by_lookups += accepted - paid
            if one.draft and not one.advance.draft and one.text[:1] == [one.draft.within(one.budget).tokens[0]]:
                unchecked_gain += 1 - prices[0]
        token = 1 / budget.price_of(budget.pass_seconds)  # in plain passes
        for throttle, tokens, seconds, behind in (
            (self._lookups, by_lookups, time.lookups, 0.0),
            (self._models, total - by_lookups, time.models, time.catching_up / budget.pass_seconds),
        ):
            if seconds is None:
                throttle.skip(behind)
            else:
                spent = seconds / budget.pass_seconds
                throttle.record(tokens * token - spent, min(behind, spent), unchecked_gain * token)


def step_pays(tokens: float, seconds: float, budget: Budget) -> bool:
    """Whether a draft step that should win so many tokens is worth its time."""
    return not budget.is_auto or tokens > budget.price_of(seconds)


def blended(usual: float, seconds: float) -> float:
    """A running mean that a pause of the whole process moves little."""
    return usual + 0.1 * (min(seconds, 3 * usual) - usual) if usual else seconds


def _is_confident(hint: Draft, budget: Budget) -> bool:
    nodes = min(_CONFIDENT_NODES, budget.rows - 1, budget.depth)
    return sum(hint.scores[:nodes]) >= _CONFIDENT_SHARE * nodes


def _doubt(hint: Draft) -> float:
    """The chance that none of its first tokens is accepted."""
    return max(
        1 - sum(score for score, parent in zip(hint.scores, hint.parents, strict=True) if parent == tree.ROOT), 0
    )


def _alone(draft: Draft, prices: abc.Sequence[float], text: list[int]) -> tuple[int, float]:
    """The tokens of this draft that would have been accepted, and the price of its rows. It is best node first."""
    paid = [price for score, price in zip(draft.scores, prices, strict=False) if score > price]
    draft = draft.select(range(len(paid)))
    return len(tree.follow(draft.tokens, draft.parents, text)), sum(paid)
