"""Sizes each tree for the most tokens a second.

Time is priced in tokens, at the rate at which the engine now makes them. A node is worth checking
when its chance of acceptance exceeds the price of the time that its row adds to the pass.
"""

import math
from collections.abc import Sequence

from forerun.draft import Budget, Draft
from forerun.planner.backoff import Backoff
from forerun.planner.base import Kept, Load
from forerun.planner.costs import PassCosts

_USUAL_ROWS = 64  # a tree may have more only where larger passes were worth measuring
_MEMORY = 0.97  # the share of the running gain that survives a step
_LEAST_PRICE = 0.02  # tokens
_ROW_SECONDS = 2e-4  # the sampling and the Python that one more row takes
_GOOD_GUESS = 0.75  # how often a good draft model's first guess is right


class AutoPlanner:
    def __init__(self, costs: PassCosts) -> None:
        self.costs, self.backoff = costs, Backoff()
        # The rate is kept as a gain over plain decoding, which carries over when the batch or the context changes.
        # It starts from a guess that a few steps outweigh.
        self._plain_seconds, self._seconds = 3.0, 2.0

    def _rate(self, sequences: int, load: Load) -> float:
        """Prompt rows in this pass do not make time any cheaper: the next passes will not have them."""
        sequences = max(sequences, load.sequences)
        plain = self.costs(Load(sequences, load.cached, load.cached, sequences))
        return sequences / plain * max(self._plain_seconds / self._seconds, 1.0)

    def _least_price(self, rate: float) -> float:
        """A row that seems free still costs some sampling and Python. That is little beside a slow and flat pass."""
        diluted = _LEAST_PRICE * (_USUAL_ROWS / max(self.costs.points)) ** 2
        return min(max(_ROW_SECONDS * rate, diluted), _LEAST_PRICE)

    def budget(self, contexts: Sequence[int], load: Load) -> Budget:
        rate, context = self._rate(len(contexts), load), sum(contexts) / len(contexts)
        # Each sequence is priced as if the others drafted as much. `choose` then shares the rows out.
        prices: list[float] = []
        most = max(_USUAL_ROWS, max(self.costs.points) // len(contexts)) - 1
        for end, seconds in self.costs.slopes(load.rows, context):
            if seconds * rate < 1:
                count = math.ceil(min((end - load.rows) / len(contexts), most))
                prices += [max(seconds * rate, self._least_price(rate))] * (count - len(prices))
        size = len(prices) + 1
        return Budget(size, depth=size - 1, width=size, prices=prices, rate=rate, pass_seconds=self.costs(load))

    def choose(self, drafts: list[Draft], probes: list[Draft], contexts: Sequence[int], load: Load) -> list[Kept]:
        """A probe's rows are weighed as a draft's are."""
        counts = self._share_rows([*drafts, *probes], [*contexts, *contexts], load)
        return list(map(Kept, counts[: len(drafts)], counts[len(drafts) :]))

    def _share_rows(self, drafts: list[Draft], contexts: Sequence[int], load: Load) -> list[int]:
        counts = [len(draft) * draft.stays_whole for draft in drafts]
        rate, rows = self._rate(1, load), load.rows + sum(counts)
        least = self._least_price(rate)
        offers = [
            (score, owner) for owner, draft in enumerate(drafts) if not draft.stays_whole for score in draft.scores
        ]
        for score, owner in sorted(offers, reverse=True):
            if score > max(self.costs.one_more_row(rows, contexts[owner]) * rate, least):
                counts[owner] += 1
                rows += 1
        return counts

    def likely_saving(self, sequences: int) -> float:
        plain, drafted = (self.costs(Load(rows * sequences, 0, 0, sequences)) for rows in (1, 2))
        return max(plain - drafted / (1 + _GOOD_GUESS), 0) / sequences

    def observe(self, load: Load, pass_seconds: float, tokens: float, step_seconds: float) -> None:
        self.costs.correct(load, pass_seconds)
        # Both are in units of a plain pass over the same sequences.
        plain = self.costs(Load(load.sequences, load.cached, load.cached, load.sequences))
        self._plain_seconds = _MEMORY * self._plain_seconds + tokens / load.sequences
        self._seconds = _MEMORY * self._seconds + min(step_seconds / plain, 10)
