"""Lets the models of one server take turns on the cores. Two thread pools at once would each wait for the other's."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from forerun import system
from forerun.utils.log import notice_once

_SHORTEST_TURN, _LONGEST_TURN = 0.1, 3.0  # seconds
_REPAID = 0.75  # of a wait, so that one who decodes keeps up with another's long passes, and turns then shorten again

_folder: Path | None = None


def share_cores(folder: Path) -> None:
    """With every process that names this folder. Until then, a `CoreLock` does nothing."""
    global _folder
    _folder = folder


class CoreLock:
    """For one thread. The system releases it if the process dies."""

    def __init__(self) -> None:
        self._held, self._until = ExitStack(), 0.0

    def __enter__(self) -> Self:
        self.take()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def take(self) -> None:
        """Before each pass. Once its turn is over, it goes behind any who wait."""
        if _folder is None or (began := time.monotonic()) < self._until:
            return
        self.release()
        try:
            _folder.mkdir(0o700, exist_ok=True)  # old temporary files get cleared away
            with (_folder / "next").open("a") as queue:  # without which the last holder would win every time
                system.lock(queue.fileno())
                system.lock(self._held.enter_context((_folder / "cores").open("a")).fileno())
        except OSError as error:
            notice_once(f"models that answer together will be slow, since {_folder} cannot be used: {error.strerror}")
        now = time.monotonic()
        self._until = now + min(max(_REPAID * (now - began), _SHORTEST_TURN), _LONGEST_TURN)

    def release(self) -> None:
        self._held.close()
        self._until = 0.0
