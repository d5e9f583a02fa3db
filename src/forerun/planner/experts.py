"""What the rows of a pass cost in a mixture of experts, where each may make it read more weights."""

from forerun.loader.spec import ModelSpec
from forerun.planner.base import Load

_LEARNING_RATE = 0.1
_LEAST_NOVELTY = 0.05


class ExpertCosts:
    """Rows that chose independently would read total * (1 - (1 - chosen / total) ** rows) experts.

    The rows of one tree agree more than that. Each counts as `novelty` of a row, which is learnt from real passes.
    """

    def __init__(self, total: int, chosen: int, seconds: float) -> None:
        """The counts are over all layers, and `seconds` is the time to read one expert."""
        self._total, self._chosen, self._seconds = total, chosen, seconds
        self.novelty = 0.7

    @staticmethod
    def of(spec: ModelSpec, one_row_seconds: float) -> "ExpertCosts | None":
        if not spec.mixtures:
            return None
        total, chosen = map(sum, zip(*(one.routing[:2] for one in spec.mixtures), strict=True))
        share = spec.expert_parameters(only_chosen=True) / spec.active_parameters
        return ExpertCosts(total, chosen, one_row_seconds * share / chosen)

    def __call__(self, load: Load) -> float:
        """Seconds, beyond what one row's experts take."""
        return self._seconds * ((self._expected(load) if load.experts is None else load.experts) - self._chosen)

    def decay(self, rows: int) -> float:
        """What a further row adds shrinks by this factor, after so many more."""
        return float((1 - self._chosen / self._total) ** (self.novelty * rows))

    def learn(self, load: Load) -> None:
        plain = self._expected(load._replace(rows=load.sequences))
        if load.experts is not None and (added := self._expected(load) - plain) > 0.5:
            ratio = min(max((load.experts - plain) / added, 0.5), 2)
            self.novelty = min(max(self.novelty * ratio**_LEARNING_RATE, _LEAST_NOVELTY), 1)

    def _expected(self, load: Load) -> float:
        rows = load.sequences + self.novelty * (load.rows - load.sequences)
        return float(self._total * (1 - (1 - self._chosen / self._total) ** rows))
