"""For a model that can check a chain of draft tokens, but no tree. It runs each sequence by itself."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.draft import Budget, Draft
from forerun.planner.base import Kept, Load, Planner


class ChainPlanner:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner

    def budget(self, contexts: Sequence[int], load: Load) -> Budget:
        budget = self._planner.budget(contexts[:1], _alone(sum(contexts) // len(contexts)))
        return replace(budget, width=1, shape=None, pass_seconds=budget.pass_seconds * load.sequences)

    def choose(self, drafts: list[Draft], probes: list[Draft], contexts: Sequence[int], load: Load) -> list[Kept]:
        """No probe is kept, since it would be a branch."""
        pairs = zip(drafts, contexts, strict=True)
        return [self._planner.choose([draft], [Draft()], [context], _alone(context))[0] for draft, context in pairs]

    def likely_saving(self, sequences: int, context: int) -> float:
        return self._planner.likely_saving(1, context)

    def observe(self, load: Load, pass_seconds: float, tokens: float, step_seconds: float) -> None:
        count = load.sequences
        usual = Load(round(load.rows / count), load.cached // count, load.pairs // count)
        self._planner.observe(usual, pass_seconds / count, tokens / count, step_seconds / count)


def _alone(context: int) -> Load:
    return Load(1, context, context)
