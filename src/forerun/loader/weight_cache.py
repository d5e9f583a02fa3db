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
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from forerun.ops import Matrix
from forerun.ops.arrays import HostArray
from forerun.ops.cpu import CpuBackend
from forerun.ops.formats import WeightFormat
from forerun.utils.files import cache_folder, remove_partial_files, write_atomically
from forerun.utils.log import notice

_VERSION = 3  # of the file, of the quantiser and of the kernels' layouts
_ALIGNMENT = 64
_BLOCK = 4096
_SPARE_DISK = 2  # times the file's size
_WORTH_A_NOTICE = 500_000_000
_MONTH = 30 * 24 * 3600


def is_enabled() -> bool:
    return os.environ.get("FORERUN_WEIGHT_CACHE", "1").lower() not in ("0", "false", "no", "off")


class WeightCache:
    def __init__(self, backend: CpuBackend, model: str, stamp: str) -> None:
        """`model` names the file, and `stamp` changes with the weights, so a newer file replaces an older one."""
        self._backend = backend
        self._key = repr((_VERSION, version("forerun"), backend.name, model, stamp))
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
            _tidy(self._path.parent)
            size = sum(matrix.nbytes for matrix in self._matrices.values())
            if shutil.disk_usage(self._path.parent).free < _SPARE_DISK * size:
                raise OSError(0, "its disk is nearly full")
            if size >= _WORTH_A_NOTICE:
                notice(f"keeping {size / 1e9:.1f} GB of packed weights for the next start, in {self._path}")
            write_atomically(self._path, self._pieces(), 0o600)
        except OSError as error:
            notice(
                f"the weights will be quantised at each start: {self._path.parent} cannot be written "
                f"({error.strerror}); set FORERUN_CACHE_DIR, or FORERUN_WEIGHT_CACHE=0"
            )

    def _pieces(self) -> Iterator[bytes | memoryview]:
        places, end = {}, 0
        for name, matrix in self._matrices.items():
            places[name] = matrix.format.name, matrix.outputs, matrix.inputs, end, matrix.nbytes
            for piece in (memoryview(matrix.packed), memoryview(bytes(-matrix.nbytes % _ALIGNMENT))):
                end += len(piece)
                yield piece
        checksum = _checksum(places, (matrix.packed for matrix in self._matrices.values()))
        index = {"version": _VERSION, "key": self._key, "places": places, "checksum": checksum}
        yield (text := json.dumps(index).encode()) + len(text).to_bytes(8, "little")

    def _read(self) -> dict[str, Matrix]:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            with self._path.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            end = len(mapping) - 8 - min(int.from_bytes(mapping[-8:], "little"), 2**26)
            index: Any = json.loads(mapping[end:-8])
            data = np.frombuffer(mapping, np.uint8, end)
            packed = (data[start : start + size] for *_, start, size in index["places"].values())
            if index["key"] == self._key and index["checksum"] == _checksum(index["places"], packed):
                with contextlib.suppress(OSError):
                    self._path.touch()
                return {
                    name: self._backend.packed_matrix(WeightFormat(kind), outputs, inputs, data[start : start + size])
                    for name, (kind, outputs, inputs, start, size) in index["places"].items()
                }
        return {}


def _tidy(folder: Path) -> None:
    """Removes weights that no start has used for a month, and what a killed process left half-written."""
    remove_partial_files(folder)
    for path in folder.glob("weights-*.bin"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _MONTH:
                path.unlink()


def _checksum(places: object, matrices: Iterable[HostArray]) -> int:
    """A CRC of the sum of each block, which takes a fraction of the time of a CRC of every byte."""
    checksum = zlib.crc32(json.dumps(places).encode())
    for packed in matrices:
        whole = len(packed) // _BLOCK * _BLOCK
        sums = packed[:whole].view(np.uint64).reshape(-1, _BLOCK // 8).sum(1)
        checksum = zlib.crc32(packed[whole:].data, zlib.crc32(sums.data, checksum))
    return checksum
