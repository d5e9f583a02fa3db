"""What a pass of the target costs on this machine."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping

from forerun.planner.base import Load
from forerun.planner.experts import ExpertCosts

_DRIFT = 0.04  # how fast the whole model follows the machine's load
_BEND = 0.08  # and how fast one measured size follows what is seen near it
_ATTENTION = 0.4  # and how fast its two terms do, which were measured on a shorter text
_REFIT_EVERY = 8


class PassCosts:
    """A curve over rows, flat while memory sets the pace and then a line, plus attention. It corrects itself.

    Two kinds of model add a term: the experts that a pass reads, and the recurrent state of each further sequence.
    """

    def __init__(
        self,
        seconds_by_rows: Mapping[int, float],
        per_cached: float = 0.0,
        per_pair: float = 0.0,
        per_sequence: float = 0.0,
    ) -> None:
        self.points = dict(sorted(seconds_by_rows.items()))
        self.per_cached, self.per_pair, self.per_sequence = per_cached, per_pair, per_sequence
        self.experts: ExpertCosts | None = None
        self._scale = 1.0
        self._corrections = 0
        self._hull = _lower_hull(self.points)

    def __call__(self, load: Load) -> float:
        left, right = self._segment(load.rows)
        products = left[1] + (load.rows - left[0]) * _slope(left, right)
        caches = self.per_cached * load.cached + self.per_pair * load.pairs + self.per_sequence * (load.sequences - 1)
        return self._scale * (products + caches) + self.of_experts(load)

    def of_experts(self, load: Load) -> float:
        """Each row adds less to this than the one before it, so `one_more_row` and `slopes` leave it out."""
        return self._scale * self.experts(load) if self.experts else 0.0

    def one_more_row(self, rows: int, context: float) -> float:
        return self._scale * (_slope(*self._segment(rows)) + self.per_pair * context)

    def slopes(self, rows: int, context: float) -> Iterator[tuple[float, float]]:
        """What one more row costs from `rows` on, a straight piece at a time: the rows where it ends, and the cost."""
        for end, _ in self._hull[1:-1]:
            if end > rows:
                yield end, self.one_more_row(end - 1, context)
        yield math.inf, self.one_more_row(self._hull[-1][0], context)

    def correct(self, load: Load, seconds: float) -> None:
        """The more of the pass attention takes, the more of the blame. So a long text leaves the curve nearly alone."""
        expected = self(load)
        ratio = min(max(seconds / expected, 0.5), 2)  # bounded, so that a pause of the whole process teaches little
        reading, computing = (
            self._scale * term / expected for term in (self.per_cached * load.cached, self.per_pair * load.pairs)
        )
        self.per_cached *= ratio ** (_ATTENTION * reading)
        self.per_pair *= ratio ** (_ATTENTION * computing)
        ratio **= (1 - reading - computing) ** 2
        self._scale *= ratio**_DRIFT
        if self.experts:
            self.experts.learn(load)
        sizes = list(self.points)
        above = bisect.bisect_left(sizes, load.rows)
        low, high = sizes[max(min(above - 1, len(sizes) - 1), 0)], sizes[min(above, len(sizes) - 1)]
        share = (load.rows - low) / (high - low) if high > low else 1.0
        self.points[low] *= ratio ** (_BEND * (1 - share))
        self.points[high] *= ratio ** (_BEND * share)
        self._corrections += 1
        if self._corrections % _REFIT_EVERY == 0:
            self._hull = _lower_hull(self.points)

    def _segment(self, rows: int) -> list[tuple[int, float]]:
        right = min(max(bisect.bisect(self._hull, (rows, float("inf"))), 1), len(self._hull) - 1)
        return self._hull[right - 1 : right + 1]


def _lower_hull(points: Mapping[int, float]) -> list[tuple[int, float]]:
    """Noise only ever adds time, so the truth is taken to be convex, below every point, and never to fall."""
    rising = list(itertools.accumulate(reversed(list(points.values())), min))[::-1]
    hull: list[tuple[int, float]] = []
    for point in zip(points, rising, strict=True):
        while len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-1], point):
            hull.pop()
        hull.append(point)
    return hull if len(hull) > 1 else [hull[0], (2 * hull[0][0], 2 * hull[0][1])]


def _slope(left: tuple[int, float], right: tuple[int, float]) -> float:
    return (right[1] - left[1]) / (right[0] - left[0])
