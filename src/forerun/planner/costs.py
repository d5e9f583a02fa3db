"""What a pass of the target costs on this machine, by its count of rows."""

import bisect
import itertools
import time
from collections.abc import Callable, Mapping

from forerun.cache import KVCache, Slots
from forerun.models import ForwardPass
from forerun.ops import Span

_SIZES = (1, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_HOPELESS = 2.0  # no tree wins back a pass this many times dearer than one row; sizes beyond are extrapolated
_ROUNDS = 2


class PassCosts:
    """A convex curve through measured points: flat while memory sets the pace, then a line."""

    def __init__(self, seconds_by_rows: Mapping[int, float]) -> None:
        # Noise only ever adds time, so the truth is taken to be the lower hull, and never to fall.
        sizes = sorted(seconds_by_rows)
        rising = list(itertools.accumulate((seconds_by_rows[rows] for rows in reversed(sizes)), min))[::-1]
        hull: list[tuple[int, float]] = []
        for point in zip(sizes, rising, strict=True):
            while len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-1], point):
                hull.pop()
            hull.append(point)
        if len(hull) == 1:
            hull.append((2 * hull[0][0], 2 * hull[0][1]))
        self._hull = hull

    def __call__(self, rows: int) -> float:
        segment = min(max(bisect.bisect(self._hull, rows, key=lambda point: point[0]), 1), len(self._hull) - 1)
        left, right = self._hull[segment - 1 : segment + 1]
        return left[1] + (rows - left[0]) * _slope(left, right)


def _slope(left: tuple[int, float], right: tuple[int, float]) -> float:
    return (right[1] - left[1]) / (right[0] - left[0])


def measure_costs(forward: ForwardPass, cache: KVCache, clock: Callable[[], float] = time.perf_counter) -> PassCosts:
    """Times about a dozen passes."""
    slots = Slots()
    sizes = [rows for rows in _SIZES if cache.reserve(slots, rows)]
    seconds: dict[int, float] = {}
    try:
        forward.run([Span([0], 0, slots.pages, outputs=1)])  # the first pass pays for fresh memory
        for _ in range(_ROUNDS):
            for rows in sizes:
                began = clock()
                forward.run([Span([0] * rows, 0, slots.pages, outputs=rows)])
                seconds[rows] = min(clock() - began, seconds.get(rows, float("inf")))
                if rows >= 12 and seconds[rows] > _HOPELESS * seconds[1]:
                    break
    finally:
        cache.release(slots)
    return PassCosts(seconds)
