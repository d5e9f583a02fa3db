"""Decides when drafters are not worth their cost. Those that run a model are judged apart from the others."""

import math
from collections import abc
from typing import NamedTuple

from forerun import tree
from forerun.draft import Advance, Budget, Draft, Sequence
from forerun.planner.throttle import Throttle

_USUAL_REPLY = 128.0  # tokens, until some replies have been seen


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


class Backoff:
    """Under a fixed tree it never switches anything off."""

    def __init__(self) -> None:
        self.lookups, self.models = Throttle(), Throttle()
        self.likely_saving = math.inf  # seconds a token, as the planner last found
        self.row_prices: abc.Sequence[float] = ()  # the true ones, if the last budget's were averaged
        self._usual_reply = _USUAL_REPLY

    def spare_seconds(self, seqs: list[Sequence]) -> float:
        """What a good drafter could save in the rest of these replies."""
        if self.likely_saving == math.inf:
            return math.inf
        # A reply that outlasts the usual one is expected to go on for as long again.
        to_come = sum(min(seq.room - 1, max(self._usual_reply - seq.generated, seq.generated)) for seq in seqs)
        return to_come * self.likely_saving

    def allows_models(self, seqs: list[Sequence], catching_up: float) -> bool:
        """Not if reading the text so far costs more than the rest of the replies can save."""
        spare = self.spare_seconds(seqs)
        return spare == math.inf or (self.models.is_on and catching_up < spare)

    def finish(self, seq: Sequence) -> None:
        if seq.finish_reason == "stop":
            self._usual_reply += 0.25 * (seq.generated - self._usual_reply)

    def record(self, outcomes: abc.Sequence[Outcome], time: DraftingTime) -> None:
        """The models are credited with what was accepted beyond what the others alone would have had."""
        if not (outcomes and (budget := outcomes[0].budget).is_auto):
            return
        by_lookups = total = unchecked_gain = 0.0
        for one in outcomes:
            prices = self.row_prices or one.budget.prices
            accepted, paid = len(one.advance.path), sum(prices[: one.advance.draft.rows])
            total += accepted - paid
            if one.without_models is not None:
                # To push out a right token is bad luck or a bad score, and calibration deals with that.
                alone, paid = _alone(one.without_models, prices, one.text)
                accepted = min(accepted, alone)
            by_lookups += accepted - paid
            if one.draft and not one.advance.draft:
                unchecked_gain += (1 - prices[0]) * (one.text[:1] == [one.draft.within(one.budget).tokens[0]])
        token = 1 / budget.price_of(budget.pass_seconds)  # in plain passes
        for throttle, tokens, seconds, behind in (
            (self.lookups, by_lookups, time.lookups, 0.0),
            (self.models, total - by_lookups, time.models, time.catching_up / budget.pass_seconds),
        ):
            if seconds is None:
                throttle.skip(behind)
            else:
                spent = seconds / budget.pass_seconds
                throttle.record(tokens * token - spent, min(behind, spent), unchecked_gain * token)


def _alone(draft: Draft, prices: abc.Sequence[float], text: list[int]) -> tuple[int, float]:
    """The tokens of this draft that would have been accepted, and the price of its rows. It is best node first."""
    paid = [price for score, price in zip(draft.scores, prices, strict=False) if score > price]
    draft = draft.select(range(len(paid)))
    return len(tree.follow(draft.tokens, draft.parents, text)), sum(paid)
