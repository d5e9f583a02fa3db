"""Files, processes and the console on Linux and macOS."""

import fcntl
import os
import resource
import select
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

DETACHED: dict[str, Any] = {"start_new_session": True}  # for a child that the terminal's Ctrl-C must not reach
NO_INPUT = "</dev/null"
_MOST_DESCRIPTORS = 10_240  # as many as macOS allows


def open_shared(path: Path) -> int:
    """For reading. Others may still rename or delete the file."""
    return os.open(path, os.O_RDONLY)


def open_private(path: str | Path, flags: int) -> int:
    """An opener that makes a file which only its user can read."""
    return os.open(path, flags, 0o600)


def open_uncached(folder: Path) -> int:
    """A new file that goes when it is closed, and bypasses the system's cache. Transfers must be aligned."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        if sys.platform == "darwin":
            fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
        else:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        return os.dup(file.fileno())


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    return os.preadv(descriptor, [buffer], offset)


def write_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    return os.pwritev(descriptor, [buffer], offset)


def native_handle(descriptor: int) -> int:
    return descriptor


def changed_ns(descriptor: int) -> int:
    """When the file last changed. A program can set the time of modification back, but not this."""
    return os.fstat(descriptor).st_ctime_ns


def copy_permissions(source: Path, target: Path) -> None:
    shutil.copymode(source, target)


def replace(source: Path, target: Path) -> None:
    source.replace(target)


def link(path: Path, target: Path) -> None:
    """Makes `path` read as `target` does."""
    path.symlink_to(target.absolute())


def lock(descriptor: int) -> None:
    """Waits, without polling, to hold the file until it is closed."""
    fcntl.flock(descriptor, fcntl.LOCK_EX)


def after_fork(in_child: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=in_child)


def stop_signals() -> list[signal.Signals]:
    """Those beside Ctrl-C that ask a server to stop. nohup has one of them ignored."""
    return [signal.SIGTERM, *([signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else [])]


def cause_of_death(status: int) -> Literal["killed", "aborted", "bad access"] | None:
    """Of a child, from its exit status. A stack that overflows is a bad access."""
    if -status in (signal.SIGSEGV, signal.SIGBUS):
        return "bad access"
    return "killed" if -status == signal.SIGKILL else "aborted" if -status == signal.SIGABRT else None


def prepare_listener(listener: socket.socket) -> None:
    """Before it is bound. A server can then restart at once, and hold as many connections as it queues."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _MOST_DESCRIPTORS:
        most = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MOST_DESCRIPTORS)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def prepare_console() -> None:
    """The locale has set it up."""


def has_unread_input() -> bool:
    return bool(select.select([sys.stdin], [], [], 0)[0])


def is_broken_pipe(error: OSError) -> bool:
    """Whether a write failed because its reader has gone."""
    return isinstance(error, BrokenPipeError)
