"""Values the parts of a window, whose work pays off in later passes and so cannot be judged token by token."""

import math
from dataclasses import dataclass

_MEMORY = 0.98
_HOPE, _HOPE_PASSES = 0.15, 10.0  # the tokens that a window of one part is taken to win in a pass, until it has shown


@dataclass
class WindowGain:
    """Each further part adds less: what a window wins is taken to go as the root of its size."""

    tokens: float = _HOPE * _HOPE_PASSES
    effort: float = _HOPE_PASSES

    def record(self, tokens: int, size: int) -> None:
        # It fades towards the first hope, so a window that was closed gets another trial.
        self.tokens = _MEMORY * self.tokens + (1 - _MEMORY) * _HOPE * _HOPE_PASSES + tokens
        self.effort = _MEMORY * self.effort + (1 - _MEMORY) * _HOPE_PASSES + math.sqrt(size)

    def of_part(self, number: int) -> float:
        return self.tokens / self.effort * (math.sqrt(number + 1) - math.sqrt(number))
