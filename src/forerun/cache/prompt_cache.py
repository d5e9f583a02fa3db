"""Keeps full pages in a folder, so that a later process need not compute them again.

A file's name is a digest of the model and of all the tokens up to its page. It holds a version, a checksum and the
page's bytes. A file that is cut short or damaged is removed when it is read, and its page is computed again.
"""

import contextlib
import hashlib
import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun import system
from forerun.errors import OptionError
from forerun.ops import PAGE_SLOTS
from forerun.utils.log import notice_once

Bytes = NDArray[np.uint8]

_VERSION = 1
_HEADER = struct.Struct("<8sII")  # the magic, the version and the checksum
_MAGIC = b"forerun\0"
_OWN_NAME = re.compile(r"[0-9a-f]{40}\.(kv|state)")
_SLACK = 0.05  # the share of the limit that is freed at a time, so that the folder is seldom listed


class PromptFolder:
    """Any number of models and processes may share one. The files that were used longest ago go first."""

    def __init__(self, path: Path, limit: int) -> None:
        self.limit, self._path = limit, path
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            self._make_room(0)
        except OSError as error:
            raise OptionError(f"prompt_cache must be a folder, and {path} cannot be one: {error.strerror}") from None

    def has(self, name: str) -> bool:
        return os.path.exists(self._path / name)  # noqa: PTH110 (pathlib's raises without permission)

    def read(self, name: str, size: int) -> Bytes | None:
        try:
            with (self._path / name).open("rb") as file:
                header, data = file.read(_HEADER.size), np.frombuffer(file.read(size + 1), np.uint8)
        except OSError:
            return None
        if len(data) == size and header == _header(name, [data]):
            return data
        notice_once(f"the prompt cache in {self._path} had a damaged file, so that part is computed again")
        with contextlib.suppress(OSError):
            (self._path / name).unlink()
        return None

    def keep(self, name: str, parts: Sequence[Bytes], stamp: int, afresh: bool) -> None:
        """Writes the file if it is missing or `afresh`, and marks it as used at this time, in nanoseconds."""
        path, size = self._path / name, _HEADER.size + sum(map(len, parts))
        try:
            if afresh:
                path.unlink(missing_ok=True)
            if not self.has(name):
                self._path.mkdir(0o700, parents=True, exist_ok=True)  # it is safe to delete at any time
                if size > self._room:
                    self._make_room(size)
                if size > self._room:
                    return
                self._room -= size
                with open(path, "wb", opener=system.open_private) as file:
                    file.writelines([_header(name, parts), *(part.data for part in parts)])
            os.utime(path, ns=(stamp, stamp))
        except OSError as error:
            notice_once(f"the prompt cache in {self._path} cannot be written: {error.strerror}")
            with contextlib.suppress(OSError):
                if path.stat().st_size < size:
                    path.unlink()

    def _make_room(self, size: int) -> None:
        files = []
        for entry in os.scandir(self._path):
            with contextlib.suppress(OSError):
                if _OWN_NAME.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        free, wanted = self.limit - sum(size for _, size, _ in files), size + int(_SLACK * self.limit)
        for _, own, name in sorted(files) if free < size <= self.limit else ():
            if free >= wanted:
                break
            with contextlib.suppress(FileNotFoundError, PermissionError):  # another process may be at it
                (self._path / name).unlink()
            free += own
        self._room = min(free, wanted)  # other processes may write too


def _header(name: str, parts: Sequence[Bytes]) -> bytes:
    checksum = zlib.crc32(name.encode())
    for part in parts:
        checksum = zlib.crc32(part.data, checksum)
    return _HEADER.pack(_MAGIC, _VERSION, checksum)


def first_key(identity: str, salt: str | None) -> str:
    return _digest(ascii((_VERSION, identity, salt)))


def next_key(key: str, page: Sequence[int]) -> str:
    return _digest(f"{key} {' '.join(map(str, page))}")


def keys_of(key: str, tokens: Sequence[int]) -> Iterator[str]:
    """Of each full page that follows."""
    for end in range(PAGE_SLOTS, len(tokens) + 1, PAGE_SLOTS):
        yield (key := next_key(key, tokens[end - PAGE_SLOTS : end]))


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=20).hexdigest()
