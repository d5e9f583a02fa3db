"""A forked child has only the thread that forked. Whatever the others were holding must be set right there."""

import threading
from typing import Protocol
from weakref import WeakSet

from forerun import system


class Shared(Protocol):
    def after_fork(self) -> None: ...


_shared: WeakSet[Shared] = WeakSet()


def watch(shared: Shared) -> None:
    """Its `after_fork` is called in each child, for as long as it lives."""
    _shared.add(shared)


class Guard:
    """Its `lock` is free in a child, whichever thread held it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        watch(self)

    def after_fork(self) -> None:
        self.lock = threading.Lock()


def _in_child() -> None:
    for shared in list(_shared):
        shared.after_fork()


system.after_fork(_in_child)
