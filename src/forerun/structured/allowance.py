"""The processor time that one request's schemas and patterns may take together."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from forerun.errors import OptionError

_USUAL_SECONDS = 0.003  # for the sample in `slowness`. The machine that the limits were set on takes 0.0024

_shared: ContextVar["Allowance | None"] = ContextVar("allowance", default=None)


class Cancelled(BaseException):
    """Nobody waits for the result. It is no `Exception`, so that no handler takes it for a fault of the request's."""


class Allowance:
    def __init__(self, seconds: float, least: float = 0.0) -> None:
        """Other work on the request takes from the `seconds` too, until the `least` is left."""
        self.seconds = self._left = seconds
        self.is_cancelled = False  # any thread may set it
        self._least, self._mark = least, time.thread_time()

    @contextmanager
    def shared(self) -> Iterator[None]:
        """By every `Sandbox` that this thread makes within the block."""
        token, self._mark = _shared.set(self), time.thread_time()
        try:
            yield
        finally:
            _shared.reset(token)

    def spend(self, seconds: float = 0.0) -> float:
        """Those, and this thread's own since the last call. Returns what is left."""
        check_cancelled()
        self._left -= seconds + self._elapsed()
        if self._left <= 0:
            raise OptionError(f"the schema or pattern takes more than {self.seconds:g} seconds to compile; simplify it")
        return self._left

    def resume(self) -> None:
        """What this thread has done since it last spent any was other work."""
        self._left = max(self._left - self._elapsed(), min(self._left, self._least))

    def forgive(self, seconds: float) -> None:
        """Of this thread's time, which went to something that all requests share."""
        self._mark += seconds

    def _elapsed(self) -> float:
        before, self._mark = self._mark, time.thread_time()
        return self._mark - before


@functools.cache
def slowness() -> float:
    """How many times as long work takes on this machine as is usual, and at least 1."""

    def sample() -> float:
        began = time.thread_time()
        sorted(str(at * 7919 % 10_007) for at in range(10_000))
        return time.thread_time() - began

    return max(round(min(sample() for _ in range(5)) / _USUAL_SECONDS, 1), 1.0)


@contextmanager
def uncounted() -> Iterator[None]:
    """For work that is done once for a model, and only happens to fall in a request."""
    began = time.thread_time()
    try:
        yield
    finally:
        if allowance := _shared.get():
            allowance.forgive(time.thread_time() - began)


def shared_allowance() -> Allowance | None:
    return _shared.get()


def check_cancelled() -> None:
    """For any long work on a request to call between its parts."""
    if (allowance := _shared.get()) and allowance.is_cancelled:
        raise Cancelled
