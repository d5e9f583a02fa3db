"""A run's progress, on standard error."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_SECONDS_BETWEEN_LINES = 30  # in a log, where there is no bar


class Display:
    def __init__(self, seconds: float) -> None:
        self._console = console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self._bar.add_task("loading", total=seconds)
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def status(self, seconds: float, text: str) -> None:
        self._bar.update(self._task, completed=seconds, description=f"{_clock(seconds)} {text}")
        if not self._console.is_terminal and time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
            self.line(seconds, text)

    def line(self, seconds: float, text: str) -> None:
        self._last_line = time.monotonic()
        self._console.print(f"{_clock(seconds)} {text}")


def _clock(seconds: float) -> str:
    return f"{int(seconds // 60)}:{int(seconds % 60):02}"
