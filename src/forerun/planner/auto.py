"""Sizes each tree for the most tokens a second.

Time is priced in tokens, at the rate at which the engine now makes them. A node is worth checking
when its chance of acceptance exceeds the price of the time that its row adds to the pass.
"""

import itertools
import math
from collections.abc import Sequence

from forerun.draft import Budget, Draft
from forerun.planner.base import Kept, Load
from forerun.planner.costs import PassCosts

_USUAL_ROWS = 64  # a tree may have more only where larger passes were worth measuring
_MEMORY = 0.97  # the share of the running gain that survives a step
_LEAST_PRICE = 0.02  # tokens
_ROW_SECONDS = 2e-4  # the sampling and the Python that one more row takes
_GOOD_ACCEPTANCE = 0.75  # how often a good draft model's first draft token is right


class AutoPlanner:
    def __init__(self, costs: PassCosts) -> None:
        self.costs = costs
        # The rate is kept as a gain over plain decoding, which carries over when the batch or the context changes.
        # It starts from an estimate that a few steps outweigh.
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
        row_prices: list[float] = []
        if self.costs.experts:
            added = self._prices_of_experts(load, rate, len(contexts), len(prices))
            row_prices = [price + more for price, more in zip(prices, added, strict=True)]
            prices = [price for price in _never_falling(row_prices) if price < 1]
        size = len(prices) + 1
        return Budget(
            size, size - 1, size, prices=prices, rate=rate, pass_seconds=self.costs(load), row_prices=row_prices
        )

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
        owners: list[int] = []
        gains = [0.0]  # of the best so many offers
        for score, owner in sorted(offers, reverse=True):
            if score > (price := max(self.costs.one_more_row(rows + len(owners), contexts[owner]) * rate, least)):
                owners.append(owner)
                gains.append(gains[-1] + score - price)
        if self.costs.experts:  # a first row may not be worth its experts alone, and still be so with the next ones
            paid = itertools.accumulate(
                self._prices_of_experts(load._replace(rows=rows), rate, 1, len(owners)), initial=0
            )
            gains = [gain - price for gain, price in zip(gains, paid, strict=True)]
            del owners[gains.index(max(gains)) :]
        for owner in owners:
            counts[owner] += 1
        return counts

    def _prices_of_experts(self, load: Load, rate: float, sequences: int, rows: int) -> list[float]:
        """Of each of these further rows, when so many sequences add one at a time."""
        assert self.costs.experts
        added = self.costs.of_experts(load._replace(rows=load.rows + sequences)) - self.costs.of_experts(load)
        first, decay = added * rate / sequences, self.costs.experts.decay(sequences)
        return [first * decay**count for count in range(rows)]

    def likely_saving(self, sequences: int, context: int) -> float:
        cached = sequences * context
        plain, drafted = (self.costs(Load(rows * sequences, cached, rows * cached, sequences)) for rows in (1, 2))
        return max(plain - drafted / (1 + _GOOD_ACCEPTANCE), 0) / sequences

    def observe(self, load: Load, pass_seconds: float, tokens: float, step_seconds: float) -> None:
        self.costs.correct(load, pass_seconds)
        # Both are in units of a plain pass over the same sequences.
        plain = self.costs(Load(load.sequences, load.cached, load.cached, load.sequences))
        self._plain_seconds = _MEMORY * self._plain_seconds + tokens / load.sequences
        self._seconds = _MEMORY * self._seconds + min(step_seconds / plain, 10)


def _never_falling(prices: Sequence[float]) -> list[float]:
    """Where a price is below those before it, they are averaged."""
    runs: list[tuple[float, int]] = []  # each with its sum and its length
    for total in prices:
        count = 1
        while runs and runs[-1][0] * count > total * runs[-1][1]:
            before, length = runs.pop()
            total, count = total + before, count + length
        runs.append((total, count))
    return [total / count for total, count in runs for _ in range(count)]
