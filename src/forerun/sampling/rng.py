"""The random choices of the rejection rules. The `match` rule needs none: its noise is keyed by position."""

import math
import random
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Distribution: TypeAlias = NDArray[np.float64]
else:
    Distribution = Any  # so that the command's help need not wait for NumPy


class Rng:
    """Every call uses a fresh number. Tests replace it with one that walks through every outcome."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def flip(self, chance: float) -> bool:
        return self._random.random() < chance  # strictly, so that a chance of 0 never comes up

    def seed(self) -> int:
        return self._random.getrandbits(128)

    def draw(self, weights: Distribution) -> int:
        """An index in proportion to its weight, and never one of weight 0."""
        running = weights.cumsum()
        point = min(self._random.random() * running[-1], math.nextafter(running[-1], 0))
        return int(running.searchsorted(point, side="right"))


def draw_children(q: Distribution, count: int, replacement: bool, rng: Rng) -> list[int]:
    """In the order drawn. Without replacement, a draft that runs out of tokens has fewer children."""
    left, children = q.copy(), []
    for _ in range(count if replacement and left.any() else min(count, int((left > 0).sum()))):
        children.append(rng.draw(left))
        if not replacement:
            left[children[-1]] = 0
    return children
