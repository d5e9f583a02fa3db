"""For a model that can check a chain of guesses, but no tree."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.draft import Budget, Draft
from forerun.planner.base import Load, Planner


class ChainPlanner:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner

    def budget(self, contexts: Sequence[int], load: Load) -> Budget:
        return replace(self._planner.budget(contexts, load), width=1, shape=None)

    def choose(self, drafts: list[Draft], contexts: Sequence[int], load: Load) -> list[int]:
        """The second half are probes, and any one of those would be a branch."""
        half = len(drafts) // 2
        return [*self._planner.choose(drafts[:half], contexts[:half], load), *[0] * half]

    def likely_saving(self, sequences: int) -> float:
        return self._planner.likely_saving(sequences)

    def observe(self, load: Load, pass_seconds: float, tokens: int, step_seconds: float) -> None:
        self._planner.observe(load, pass_seconds, tokens, step_seconds)
