"""Reads text as people really save it, and writes files whole or not at all."""

import json
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from forerun import system
from forerun.errors import OptionError, PromptError

STANDARD_OUTPUT = Path("/dev/stdout")  # which `open_stream` takes on any system
_PARTIAL = ".forerun-"  # starts the name of a file that is being written
_MOMENT = 60  # seconds


def expanded_path(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)


def user_path(name: str | os.PathLike[str]) -> Path:
    """With `~` expanded. A name that the system cannot even look up is refused here."""
    path = expanded_path(name)
    try:
        path.exists()
    except OSError as error:
        raise OptionError(f"{path} cannot be used: {error.strerror}") from None
    return path


def is_path(name: str) -> bool:
    """By its form, so that it cannot be a model's name."""
    return name.startswith((".", "~")) or bool(Path(name).root)


def cache_folder() -> Path:
    """For what is safe to delete."""
    if folder := os.environ.get("FORERUN_CACHE_DIR"):
        return Path(folder)
    return user_path(system.user_folder("cache"))


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, UTF-16 or UTF-32, with every kind of line end read as a newline."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = len(re.split(r"\r\n?|\n", error.object[: error.start].decode(error.encoding)))
        raise PromptError(
            f"{source}, line {line}: this is not {error.encoding.upper()} text; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise PromptError(f"{source} is binary, and not text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise PromptError(f"{path} cannot be read: {error.strerror}") from None


def open_stream(path: Path) -> BinaryIO | None:
    """For writing, if the path is a pipe, a device or one of the process's descriptors. Those must not be replaced."""
    if (descriptor := _descriptor_of(path)) is not None:
        return os.fdopen(os.dup(descriptor), "wb")
    return path.open("ab") if is_stream(path) else None


def is_stream(path: Path) -> bool:
    """Whether `open_stream` would open it. Opening a named pipe would wait for its reader."""
    return _descriptor_of(path) is not None or (path.exists() and not path.is_dir() and _is_special(path))


def _descriptor_of(path: Path) -> int | None:
    """By whatever name, and wherever the shell has sent it."""
    if path == STANDARD_OUTPUT:
        return 1
    for descriptor in (1, 2):
        with suppress(OSError):
            if (stat := path.stat()).st_ino and os.path.samestat(stat, os.fstat(descriptor)):
                return descriptor
    return None


def _is_special(path: Path) -> bool:
    return path.parent.resolve() == Path("/dev/fd").resolve() or not path.is_file()


def write_atomically(
    path: Path, data: bytes | memoryview | Iterable[bytes | memoryview], is_private: bool = False
) -> None:
    """A file that is replaced keeps its own permissions, and any link to it."""
    pieces = [data] if isinstance(data, bytes | memoryview) else data
    if stream := open_stream(path):
        with stream:
            stream.writelines(pieces)
        return
    path = Path(os.path.realpath(path))
    remove_partial_files(path.parent)
    partial = path.with_name(_PARTIAL + secrets.token_hex(8))
    try:
        with ExitStack() as stack:
            with open(partial, "xb", opener=system.open_private if is_private else None) as file:
                with suppress(OSError, NotImplementedError):  # where there are no locks, nothing is removed either
                    stack.enter_context(holding(Path(f"{partial}.lock"), wait=True))
                if path.exists():
                    system.copy_permissions(path, partial)
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            system.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Those that a killed process left. One that is still being written is locked, or is about to be."""
    for path in folder.glob(_PARTIAL + "[0-9a-f]" * 16):
        with suppress(OSError, NotImplementedError):
            if (stat := path.stat()).st_size or time.time() - stat.st_mtime > _MOMENT:
                with holding(Path(f"{path}.lock")):
                    path.unlink()
    for lock in folder.glob(_PARTIAL + "[0-9a-f]" * 16 + ".lock"):  # killed just after its file was renamed
        with suppress(OSError):
            if not lock.with_suffix("").exists():
                lock.unlink()


@contextmanager
def holding(path: Path, wait: bool = False) -> Iterator[None]:
    """A lock file, which is removed afterwards. Raises `TimeoutError` if another process has it."""
    from filelock import FileLock  # it is slow to import, and the command's help needs none

    with FileLock(path, timeout=-1 if wait else 0):
        try:
            yield
        finally:
            with suppress(OSError):  # where an open file cannot be removed, filelock removes it
                path.unlink()
