"""A model's files, as they were when it was opened.

Weights are read through one descriptor, so a file that is renamed, replaced or deleted stays the one that was opened.
A file that is written in place cannot stay so, and whoever has read it asks `check` before using the result.
"""

import math
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from forerun import _native, system
from forerun.errors import ModelError
from forerun.ops.arrays import HostArray


class Version(NamedTuple):
    """Of a file's contents. Renaming the file does not change it."""

    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, stat: os.stat_result) -> "Version":
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns)


class OpenFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = system.open_shared(path)
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}") from None
        weakref.finalize(self, os.close, self._descriptor)
        stat = os.fstat(self._descriptor)
        self.size, self.modified = stat.st_size, stat.st_mtime
        self._version, self._mapper = Version.of(stat), _native.MappedFile(system.native_handle(self._descriptor))
        self.stamp = (*self._version, system.changed_ns(self._descriptor))

    def array(self, offset: int, dtype: np.dtype[Any], shape: Sequence[int]) -> HostArray:
        """It takes memory only as it is read, and leaves it again when it is dropped."""
        if not (count := math.prod(shape)):
            return np.empty(shape, dtype)
        tensor = self._mapped(self._mapper.map, offset, count * dtype.itemsize).view(dtype).reshape(shape)
        return tensor.copy() if offset % dtype.itemsize else tensor  # old writers did not align them

    def data(self) -> memoryview:
        """It cannot be written, so no system sets memory aside for it."""
        return self._mapped(self._mapper.view, self.size).data if self.size else memoryview(b"")

    def _mapped(self, method: Callable[..., HostArray], *place: int) -> HostArray:
        self.check()
        try:
            return method(*place)
        except RuntimeError as error:
            raise ModelError(f"{self.path} cannot be read: {error}") from None

    def check(self) -> None:
        """That all that has been read so far is what the file held when it was opened."""
        try:
            stat = os.fstat(self._descriptor)
        except OSError as error:  # as when a network's server has dropped it
            raise ModelError(f"{self.path} can no longer be read: {error.strerror}; load the model again") from None
        if (stat.st_size, stat.st_mtime_ns) != (self.size, self._version.modified_ns):
            raise changed(self.path)
        if self._mapper.has_lost_pages:
            raise ModelError(f"{self.path} can no longer be read from its disk; load the model again")

    def check_in_place(self) -> None:
        """For a library that has opened the path a second time."""
        self.check()
        if versions_of([self.path]).get(self.path) != self._version:
            raise changed(self.path)


class FolderListing:
    """The files that match some patterns. It is for what is read by its path, some time after the model was opened."""

    def __init__(self, folders: Sequence[Path], patterns: Sequence[str]) -> None:
        self._folders, self._patterns = folders, patterns
        self.versions = self._list()

    def check(self, may_grow: bool = False) -> None:
        now = self._list()
        for path in sorted(self.versions if may_grow else self.versions | now):
            if now.get(path) != self.versions.get(path):
                raise changed(path)

    def _list(self) -> dict[Path, Version]:
        return versions_of(path for folder in self._folders for one in self._patterns for path in folder.glob(one))


def versions_of(paths: Iterable[Path]) -> dict[Path, Version]:
    """Of those that are there."""
    versions = {}
    for path in paths:
        with suppress(OSError):
            versions[path] = Version.of(path.stat())
    return versions


def changed(path: Path) -> ModelError:
    return ModelError(f"{path} has changed since the model was opened; load the model again")
