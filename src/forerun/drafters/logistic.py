"""Online logistic regression, which turns what a drafter knows about a guess into its chance of acceptance."""

import math
from collections.abc import Sequence
from operator import mul

_LEARNING_RATE = 0.08
_SUREST = 0.995


def logit(chance: float) -> float:
    chance = min(max(chance, 1 - _SUREST), _SUREST)
    return math.log(chance / (1 - chance))


class Logistic:
    def __init__(self, weights: Sequence[float]) -> None:
        self.weights = list(weights)

    def chance(self, features: Sequence[float]) -> float:
        return _SUREST / (1 + math.exp(min(-sum(map(mul, self.weights, features)), 30)))

    def learn(self, features: Sequence[float], accepted: bool) -> None:
        # Dividing by the features' size keeps one extreme example from undoing the rest.
        step = _LEARNING_RATE * (accepted - self.chance(features)) / math.sqrt(1 + sum(map(mul, features, features)))
        self.weights = [weight + step * feature for weight, feature in zip(self.weights, features, strict=True)]
