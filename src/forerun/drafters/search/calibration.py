"""Turns a drafter's ranking of tokens into chances of acceptance, and learns from what the target picks."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

CANDIDATES = 8  # ranked at each node
_LEARNING_RATE = 0.02


class Prior(NamedTuple):
    """What is expected of a kind of drafter, before any of its guesses have been checked."""

    start: tuple[float, float, float]  # of a calibration: its log sharpness, and the logits of a surprise and the tail
    # A node's best child is taken to be one of these, as shares of the node's own chance. A mere mean
    # would hide the sure children, which are the ones that clear a high price.
    child_shares: tuple[float, ...] = (0.98, 0.8, 0.45)
    depths: int = 1  # that have a calibration each; the deeper ones share the last


# Where these settle: SmolLM2-135M as the draft for SmolLM2-1.7B, the former's heads, and the latter's 4-bit copy.
SIBLING = Prior((0.2, -3.0, -5.0))
OTHER_TOKENIZER = Prior((0.0, -2.5, -1.0), child_shares=(0.95, 0.7, 0.4))
PARALLEL = Prior((0.0, -2.5, 0.0), depths=6)
HEAD = Prior((0.0, -2.0, 2.5), depths=4)
OWN_COPY = Prior((0.8, -4.5, -5.0), child_shares=(0.995, 0.98, 0.85))


class RankCalibration:
    """A softmax over the candidates' margins, with two more outcomes, in which the target picks none of them.

    One is a surprise. The other is the long tail, which weighs as much as some number of the last candidate.
    The margins include the shared noise, so what is left uncertain is only how far the two models'
    logits differ. That makes one calibration serve every temperature.
    """

    def __init__(self, prior: Prior = SIBLING) -> None:
        self._log_sharpness, self._miss_logit, self._tail_logit = prior.start

    def chances(self, scores: Sequence[float]) -> list[float]:
        """`scores` are sorted, best first."""
        return self._outcomes(scores)[:-2]

    def learn(self, scores: Sequence[float], picked: int | None) -> None:
        """One gradient step on the log-likelihood of the target's pick: a candidate's rank, or None."""
        chances = self._outcomes(scores)
        seen = [float(rank == picked) for rank in range(len(scores))]
        seen += [(picked is None) * chance / sum(chances[-2:]) for chance in chances[-2:]]
        errors = [share - chance for share, chance in zip(seen, chances, strict=True)]
        margins = [score - scores[0] for score in (*scores, *scores[:1], *scores[:CANDIDATES][-1:])]
        gradient = sum(map(operator.mul, errors, margins)) * math.exp(self._log_sharpness)
        self._log_sharpness = _clamp(self._log_sharpness + _LEARNING_RATE * _clamp(gradient, 5) / 2, 3)
        self._miss_logit = _clamp(self._miss_logit + 5 * _LEARNING_RATE * errors[-2], 5)
        self._tail_logit = _clamp(self._tail_logit + 5 * _LEARNING_RATE * errors[-1], 5)

    def _outcomes(self, scores: Sequence[float]) -> list[float]:
        sharpness = math.exp(self._log_sharpness)
        weights = [math.exp(sharpness * (score - scores[0])) for score in scores]
        last = weights[CANDIDATES - 1] if len(weights) >= CANDIDATES else 0.0  # with fewer, the rest are ruled out
        weights += [math.exp(self._miss_logit), math.exp(self._tail_logit) * last]
        total = sum(weights)
        return [weight / total for weight in weights]


def _clamp(value: float, size: float) -> float:
    return max(-size, min(value, size))
