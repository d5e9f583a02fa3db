"""Keeps a CPU's offloaded layers in a file, packed as the kernels want them.

The file goes with the process. It bypasses the system's cache: a pass reads more than memory holds,
so nothing would be found there, and everything else would be pushed out.
"""

import contextlib
import itertools
import os
import shutil
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from forerun import _native, system
from forerun.errors import ModelError
from forerun.ops.arrays import HostArray
from forerun.ops.base import Matrix
from forerun.ops.cpu import parts_of
from forerun.utils import forks
from forerun.utils.files import cache_folder

_ALIGNMENT = 16384  # of addresses, offsets and sizes, as a direct read needs
_MOST_AT_ONCE = 2**30


class DiskStore:
    def __init__(self, expected_bytes: float) -> None:
        self._starts = [0]  # of each layer in the file, and its end
        self._staging = np.empty(0, np.uint8)  # from which a layer is written
        self._reads: dict[int, _Read] = {}  # the latest into each buffer
        with _disk_errors():
            cache_folder().mkdir(parents=True, exist_ok=True)
            if (free := shutil.disk_usage(cache_folder()).free) < expected_bytes:
                raise OSError(0, f"they need {expected_bytes / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free")
            self._file = system.open_uncached(cache_folder())
            weakref.finalize(self, os.close, self._file)

    def keep(self, matrices: Sequence[Matrix]) -> int:
        size = _aligned(sum(_sizes(matrices)))
        if len(self._staging) < size:
            self._staging = self.buffer(size)
        self.point_into(self._staging, matrices, copies=True)
        with _disk_errors():
            _transfer(system.write_at, self._file, self._staging[:size], self._starts[-1])
        self._starts.append(self._starts[-1] + size)
        return size

    def buffer(self, size: int) -> HostArray:
        self._staging = np.empty(0, np.uint8)  # the matrices hold it for as long as they point into it
        return _native.map_memory(size, huge_pages=True)

    def point_into(self, buffer: HostArray, matrices: Sequence[Matrix], copies: bool = False) -> None:
        for part, start in zip(_parts(matrices), itertools.accumulate(_sizes(matrices), initial=0), strict=False):
            place = buffer[start : start + part.nbytes]
            if copies:
                place[:] = part.packed
            part.point_at(place)

    def fetch(self, layer: int, buffer: HostArray) -> Callable[[], None]:
        start, end = self._starts[layer : layer + 2]
        if earlier := self._reads.get(id(buffer)):  # a pass that ended early may have left it running
            earlier.cancel()
        self._reads[id(buffer)] = read = _Read(
            lambda: _transfer(system.read_at, self._file, buffer[: end - start], start)
        )
        threading.Thread(target=read.try_ahead, name="forerun-offload", daemon=True).start()
        return read.finish


class _Read:
    """Whoever gets the lock first reads. So a pass does it itself if the thread has failed, or was lost in a fork."""

    def __init__(self, transfer: Callable[[], None]) -> None:
        self._transfer, self._guard, self._is_wanted = transfer, forks.Guard(), True

    def finish(self) -> None:
        with self._guard.lock, _disk_errors():
            if self._is_wanted:
                self._transfer()
                self._is_wanted = False

    def try_ahead(self) -> None:
        with contextlib.suppress(ModelError):
            self.finish()

    def cancel(self) -> None:
        with self._guard.lock:
            self._is_wanted = False


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(
            f"offloaded layers cannot be kept in {cache_folder()} ({error.strerror}); "
            "set FORERUN_CACHE_DIR to a folder on a fast local disk"
        ) from error


def _transfer(call: Callable[[int, memoryview, int], int], file: int, data: HostArray, start: int) -> None:
    done = 0
    while done < len(data):
        if not (count := call(file, data[done : done + _MOST_AT_ONCE].data, start + done)):
            raise OSError(0, "their file ends early")
        done += count


def _parts(matrices: Sequence[Matrix]) -> list[_native.Matrix]:
    return [part for matrix in matrices for part in parts_of(matrix)]


def _sizes(matrices: Sequence[Matrix]) -> list[int]:
    return [_aligned(part.nbytes, 64) for part in _parts(matrices)]


def _aligned(size: int, multiple: int = _ALIGNMENT) -> int:
    return size + -size % multiple
