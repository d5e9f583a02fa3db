"""How deep a drafter should look, if it pays for every depth before its tree grows."""

from forerun import tree
from forerun.draft import Budget, Step

_SPARE = 2  # levels beyond what recent trees have reached
_FADING = 0.25  # levels, at each step


class UsefulDepth:
    def __init__(self, most: int) -> None:
        self._most, self._reached = most, float(most)

    def within(self, budget: Budget) -> int:
        affordable = round(self._reached) + _SPARE if budget.is_auto else self._most
        return max(min(affordable, self._most, budget.depth, budget.rows - 1), 1)

    def observe(self, step: Step) -> None:
        deepest = (max(tree.depths(advance.draft.parents), default=0) for advance in step.advances)
        self._reached = min(max(self._reached - _FADING, *deepest, 0), self._most)
