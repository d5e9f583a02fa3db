"""A child process that answers questions, within limits on its time, memory and stack."""

import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Literal

import psutil

from forerun import system

Limit = Literal["time", "memory", "stack"]

_WATCH_SECONDS = 0.02


class ConfinedChild:
    """Its program prints its process id, and then a line for each line that it reads."""

    def __init__(self, program: Path, argument: str, memory: int, variables: dict[str, str]) -> None:
        threading.stack_size(stack := threading.stack_size())  # reading it resets it
        launcher, self._memory = Path(__file__).with_name("confined.py"), memory
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-S", launcher, str(memory), str(stack), program, argument],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | variables,
            **system.DETACHED,  # it ends with its input
        )
        self.exceeded: Limit | None = None
        try:
            assert self._child.stdout
            # On Windows a virtual environment's Python starts the real one as a child of its own.
            self._process = psutil.Process(int(self._child.stdout.readline()))
        except BaseException as error:
            self.end()
            if isinstance(error, ValueError | psutil.Error):
                raise OSError(f"{sys.executable} could not run {program}") from None
            raise

    @property
    def status(self) -> int | None:
        """Its exit status, once it has ended."""
        return self._child.poll()

    def ask(self, question: bytes, seconds: float) -> bytes:
        """Empty if it ended instead, perhaps for a limit that it `exceeded`. The seconds are the processor's."""
        assert self._child.stdin and self._child.stdout  # noqa: PT018
        answered, deadline = threading.Event(), self._seconds_used() + seconds
        (watcher := threading.Thread(target=self._watch, args=[answered, deadline], name="forerun-sandbox")).start()
        try:
            with contextlib.suppress(OSError):  # it has ended
                self._child.stdin.write(question + b"\n")
                self._child.stdin.flush()
            answer: bytes = self._child.stdout.readline()
        finally:
            answered.set()
            watcher.join()
        if answer.endswith(b"\n") and not self.exceeded:
            return answer
        if (cause := system.cause_of_death(self._child.wait())) in ("aborted", "bad access") and not self.exceeded:
            self.exceeded = "memory" if cause == "aborted" else "stack"  # Rust aborts when it gets no more memory
        return b""

    def end(self) -> None:
        self._child.kill()
        with contextlib.suppress(OSError), self._child:  # closes its pipes, and waits
            pass

    def disown(self) -> None:
        """After a fork, it is the parent's."""
        self._child.returncode = 0
        self.end()

    def _watch(self, answered: threading.Event, deadline: float) -> None:
        """Not every system can limit a process's memory, or its time for one question."""
        with contextlib.suppress(psutil.Error):
            while not (self.exceeded or answered.wait(_WATCH_SECONDS)):
                is_large = self._process.memory_info().rss > self._memory
                if is_large or self._seconds_used() > deadline:
                    self.exceeded = "memory" if is_large else "time"
                    self._process.kill()

    def _seconds_used(self) -> float:
        with contextlib.suppress(psutil.Error):
            return float(sum(self._process.cpu_times()[:2]))
        return 0.0
