"""Says what a slow start is doing. The work names its steps, and a command chooses to have them reported."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from forerun.utils.log import notice

_FIRST, _EVERY = 3.0, 10.0  # seconds

_steps: list[str] = []


@contextmanager
def doing(step: str) -> Iterator[None]:
    _steps.append(step)
    try:
        yield
    finally:
        _steps.remove(step)


@contextmanager
def reported() -> Iterator[None]:
    """From a thread of its own, since a step may be one long call."""
    began, done = time.monotonic(), threading.Event()

    def report() -> None:
        wait = _FIRST
        while not done.wait(wait):
            for step in _steps[-1:]:
                notice(f"{step} ({time.monotonic() - began:.0f} s so far)")
            wait = _EVERY

    (thread := threading.Thread(target=report, name="forerun-progress", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
