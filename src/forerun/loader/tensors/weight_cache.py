"""Keeps a quantised model's packed matrices in a file, so that the next start maps them and quantises nothing.

The file holds the matrices, then an index in JSON, and then the index's length in 8 bytes. Whatever is wrong with it,
it is simply made again.
"""

import contextlib
import hashlib
import json
import mmap
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from forerun.errors import OptionError
from forerun.ops import Matrix
from forerun.ops.arrays import HostArray
from forerun.ops.cpu import CpuBackend, parts_of, stack_of
from forerun.ops.formats import WeightFormat
from forerun.utils.build import build_digest
from forerun.utils.files import cache_folder, remove_partial_files, write_atomically
from forerun.utils.log import notice

_VERSION = 4
_ALIGNMENT = 64
_BLOCK = 4096
_SPARE_DISK = 2  # times the file's size
_WORTH_A_NOTICE = 500_000_000
_USUAL_GB = 20  # for all files together
_STARTED = time.time()
_MONTH = 30 * 24 * 3600


def is_enabled() -> bool:
    return _limit() > 0


def _limit() -> float:
    text = os.environ.get("FORERUN_WEIGHT_CACHE_GB") or _USUAL_GB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise OptionError(f"FORERUN_WEIGHT_CACHE_GB must be a number of gigabytes, not {text!r}")


class WeightCache:
    def __init__(self, backend: CpuBackend, model: str, stamp: str) -> None:
        """`model` names the file, and `stamp` changes with the model, so a newer file replaces an older one."""
        self._backend, self._limit = backend, _limit()
        self._key = repr((_VERSION, build_digest(), backend.name, model, stamp))
        self._path = (
            cache_folder() / f"weights-{hashlib.sha256(f'{backend.name} {model}'.encode()).hexdigest()[:16]}.bin"
        )
        self._matrices = self._read()
        self._is_stale = False

    def matrix(self, name: str, make: Callable[[], Matrix]) -> Matrix:
        if name not in self._matrices:
            self._matrices[name], self._is_stale = make(), True
        return self._matrices[name]

    def save(self) -> None:
        if not self._is_stale:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            size = sum(part.nbytes for matrix in self._matrices.values() for part in parts_of(matrix))
            self._path.unlink(missing_ok=True)
            if not _make_room(self._path.parent, size, self._limit):
                notice(
                    f"the weights will be quantised at each start: FORERUN_WEIGHT_CACHE_GB allows "
                    f"{self._limit / 1e9:.3g} GB for all models, and has no room for {size / 1e9:.3g} more"
                )
                return
            if shutil.disk_usage(self._path.parent).free < _SPARE_DISK * size:
                raise OSError(0, "its disk is nearly full")
            if size >= _WORTH_A_NOTICE:
                notice(f"keeping {size / 1e9:.1f} GB of packed weights for the next start, in {self._path}")
            write_atomically(self._path, self._pieces(), is_private=True)
        except OSError as error:
            notice(
                f"the weights will be quantised at each start: {self._path.parent} cannot be written "
                f"({error.strerror}); set FORERUN_CACHE_DIR, or FORERUN_WEIGHT_CACHE_GB=0"
            )

    def _pieces(self) -> Iterator[bytes | memoryview]:
        places: dict[str, list[tuple[Any, ...]]] = {}
        parts, end = [(name, part) for name, matrix in self._matrices.items() for part in parts_of(matrix)], 0
        for name, part in parts:
            places.setdefault(name, []).append((part.format.name, part.outputs, part.inputs, end, part.nbytes))
            for piece in (part.packed.data, memoryview(bytes(-part.nbytes % _ALIGNMENT))):
                end += len(piece)
                yield piece
        checksum = _checksum(places, (part.packed for _, part in parts))
        index = {"version": _VERSION, "key": self._key, "places": places, "checksum": checksum}
        yield (text := json.dumps(index).encode()) + len(text).to_bytes(8, "little")

    def _read(self) -> dict[str, Matrix]:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            with self._path.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            end = len(mapping) - 8 - min(int.from_bytes(mapping[-8:], "little"), 2**26)
            index: Any = json.loads(mapping[end:-8])
            data = np.frombuffer(mapping, np.uint8, end)

            def mapped(kind: str, outputs: int, inputs: int, start: int, size: int) -> Matrix:
                return self._backend.packed_matrix(WeightFormat(kind), outputs, inputs, data[start : start + size])

            packed = (data[start : start + size] for parts in index["places"].values() for *_, start, size in parts)
            if index["key"] == self._key and index["checksum"] == _checksum(index["places"], packed):
                with contextlib.suppress(OSError):
                    self._path.touch()
                return {name: stack_of([mapped(*part) for part in parts]) for name, parts in index["places"].items()}
        return {}


def _make_room(folder: Path, size: int, limit: float) -> bool:
    """Removes the least recently used, any that a month has not used, and what a killed process left half-written.

    What this process has used stays, or a target and its draft model could remove each other at every start.
    """
    remove_partial_files(folder)
    stats = {}
    for path in folder.glob("weights-*.bin"):
        with contextlib.suppress(OSError):
            stats[path] = path.stat()
    in_use = sum(stat.st_size for stat in stats.values() if stat.st_mtime >= _STARTED)
    fits = in_use + size <= limit
    room = limit - in_use - size * fits
    for path, stat in sorted(stats.items(), key=lambda item: -item[1].st_mtime):
        if stat.st_mtime < _STARTED and ((room := room - stat.st_size) < 0 or _STARTED - stat.st_mtime > _MONTH):
            with contextlib.suppress(OSError):
                path.unlink()
    return fits


def _checksum(places: object, matrices: Iterable[HostArray]) -> int:
    """A CRC of the sum of each block, which takes a fraction of the time of a CRC of every byte."""
    checksum = zlib.crc32(json.dumps(places).encode())
    for packed in matrices:
        whole = len(packed) // _BLOCK * _BLOCK
        sums = packed[:whole].view(np.uint64).reshape(-1, _BLOCK // 8).sum(1)
        checksum = zlib.crc32(packed[whole:].data, zlib.crc32(sums.data, checksum))
    return checksum
