"""Turns a drafter's ranking of tokens into chances of acceptance, and learns from what the target picks."""

import math
from collections.abc import Sequence

_LEARNING_RATE = 0.02


class RankCalibration:
    """A softmax over the candidates' margins, with one more outcome: that the target picks none of them.

    The margins include the shared noise, so what is left uncertain is only how far the two models'
    logits differ. That makes one calibration serve every temperature.
    """

    def __init__(self) -> None:
        # Where SmolLM2-135M settles as the draft for SmolLM2-1.7B.
        self._log_sharpness = 0.2
        self._miss_logit = -3.0

    def chances(self, scores: Sequence[float]) -> list[float]:
        """`scores` are sorted, best first."""
        sharpness = math.exp(self._log_sharpness)
        weights = [math.exp(sharpness * (score - scores[0])) for score in scores]
        total = sum(weights) + math.exp(self._miss_logit)
        return [weight / total for weight in weights]

    def learn(self, scores: Sequence[float], picked: int | None) -> None:
        """One gradient step on the log-likelihood of the target's pick: a candidate's rank, or None."""
        chances = self.chances(scores)
        margins = [score - scores[0] for score in scores]
        expected = sum(chance * margin for chance, margin in zip(chances, margins, strict=True))
        gradient = ((0.0 if picked is None else margins[picked]) - expected) * math.exp(self._log_sharpness)
        self._log_sharpness = _clamp(self._log_sharpness + _LEARNING_RATE * _clamp(gradient, 5) / 2, 3)
        self._miss_logit = _clamp(self._miss_logit + 5 * _LEARNING_RATE * ((picked is None) - (1 - sum(chances))), 5)


def _clamp(value: float, size: float) -> float:
    return max(-size, min(value, size))
