"""Tells the user of a drafter that wins next to nothing."""

from collections.abc import Sequence

from forerun.drafters import auto
from forerun.engine import Engine
from forerun.models import Model
from forerun.sequence import Stats
from forerun.utils.log import notice

_PASSES_TO_JUDGE = 32
_USELESS_ACCEPTANCE = 0.05  # accepted tokens a pass


class DrafterAdvice:
    def __init__(self, target: Model, engine: Engine, drafter: str, was_chosen: bool) -> None:
        """`was_chosen` by `auto`, and not by the user."""
        self._target, self._engine, self._drafter, self._was_chosen = target, engine, drafter, was_chosen
        self._passes = self._accepted = 0
        self._may_warn = drafter != "none"

    def observe(self, stats: Sequence[Stats]) -> None:
        """Of finished replies. It speaks once."""
        self._passes += sum(one.target_passes for one in stats)
        self._accepted += sum(one.accepted for one in stats)
        chances = self._passes - self._engine.saturated_passes
        if self._may_warn and chances >= _PASSES_TO_JUDGE and self._accepted < _USELESS_ACCEPTANCE * chances:
            self._may_warn, other = False, self.alternative()
            result = f"had {self._accepted} token{'s' * (self._accepted != 1)} accepted in {self._passes} passes"
            notice(f"the drafter {self._drafter} {result}; try the drafter {other.name}{other.needs}")

    def alternative(self) -> auto.Candidate:
        return auto.alternative(self._target, self._drafter, self._was_chosen)
