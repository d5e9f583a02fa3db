"""Sizes each tree from the measured cost of a pass.

Time is priced in tokens, at the rate at which the engine now makes them. A node is worth checking
when its chance of acceptance exceeds the price of the time that its row adds to the pass.
"""

from forerun.draft import Budget, Draft
from forerun.planner.costs import PassCosts

_MAX_ROWS = 64
_MEMORY = 0.97  # the share of the running rate that survives a step
_LEAST_PRICE = 0.02  # a row that seems free still costs some attention, sampling and Python


class AutoPlanner:
    def __init__(self, costs: PassCosts) -> None:
        self._costs = costs
        # The rate starts from a guess, two tokens a pass, that a few steps outweigh.
        self._tokens, self._seconds = 4.0, 2 * costs(1)
        self._measured = self._predicted = self._seconds  # their ratio corrects the curve as the machine's load changes

    def _price(self, rows: int) -> float:
        """Of one more row in a pass of `rows`."""
        seconds = (self._costs(rows + 1) - self._costs(rows)) * self._measured / self._predicted
        return max(seconds * self._tokens / self._seconds, _LEAST_PRICE)

    def budget(self, drafting: int, rows: int) -> Budget:
        # Each sequence is priced as if the others drafted as much. `choose` then shares the rows out.
        prices = [price for node in range(_MAX_ROWS - 1) if (price := self._price(rows + node * drafting)) < 1]
        size = len(prices) + 1
        return Budget(size, depth=size - 1, width=size, prices=prices, rate=self._tokens / self._seconds)

    def choose(self, drafts: list[Draft], rows: int) -> list[int]:
        counts = [0] * len(drafts)
        offers = sorted(((score, owner) for owner, draft in enumerate(drafts) for score in draft.scores), reverse=True)
        for taken, (score, owner) in enumerate(offers):
            if score <= self._price(rows + taken):
                break
            counts[owner] += 1
        return counts

    def observe(self, rows: int, pass_seconds: float, tokens: int, step_seconds: float) -> None:
        self._tokens = _MEMORY * self._tokens + tokens
        self._seconds = _MEMORY * self._seconds + step_seconds
        self._measured = _MEMORY * self._measured + pass_seconds
        self._predicted = _MEMORY * self._predicted + self._costs(rows)
