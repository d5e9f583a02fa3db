"""Arrays of either library. The native backend works on NumPy's, and the others on PyTorch's.

The engine only slices and indexes them, which both do alike. The few other things that it needs are here.
"""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun import _native

if TYPE_CHECKING:
    from torch import Tensor

Array: TypeAlias = Any  # whichever the backend uses, on its device
HostArray: TypeAlias = NDArray[Any]

BFLOAT16 = np.dtype("V2")  # NumPy has none. As raw bytes, it cannot be used in arithmetic by mistake.

_CACHE_LINE, _MAPPED_BYTES = 128, 2**22


def aligned_empty(rows: int, width: int) -> NDArray[np.float32]:
    """It starts a cache line, so that no vector straddles two. Its pages take memory once they are written."""
    size = rows * width * 4
    if size >= _MAPPED_BYTES:  # NumPy would ask for huge pages, and a buffer's first rows would take 2 MB
        return _native.map_memory(size, huge_pages=False).view(np.float32).reshape(rows, width)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(np.float32).reshape(rows, width)


def concatenate(arrays: Sequence[Array], axis: int = 0) -> Array:
    return _library(arrays[0]).concatenate(arrays, axis)


def stack(arrays: Sequence[Array]) -> Array:
    return np.array(arrays) if isinstance(arrays[0], np.ndarray) else _library(arrays[0]).stack(arrays)


def copy(array: Array) -> Array:
    return array.copy() if isinstance(array, np.ndarray) else array.clone()


def split(array: Array, counts: Sequence[int]) -> list[Array]:
    """Views of its first rows, with this many in each."""
    return [array[start:end] for start, end in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def spread(logits: Array, tokens: HostArray) -> Array:
    """Rows that have only these tokens, as rows over every id up to the highest. The other ids are ruled out."""
    shape = len(logits), int(tokens.max()) + 1
    if not isinstance(logits, np.ndarray):
        return logits.new_full(shape, -np.inf).index_copy_(1, to_torch(tokens).to(logits.device).long(), logits)
    whole = np.full(shape, -np.inf, np.float32)
    for row, own in zip(whole, logits, strict=True):  # several times as fast as one index over both axes
        row[tokens] = own
    return whole


def to_host(array: Array) -> HostArray:
    """It waits for a GPU."""
    return array if isinstance(array, np.ndarray) else to_numpy(array.cpu())


def to_numpy(array: Array) -> HostArray:
    """On the same memory. A tensor must be on the host."""
    if isinstance(array, np.ndarray):
        return array
    torch = _library(array)
    converted: HostArray = (
        array.view(torch.int16).numpy().view(BFLOAT16) if array.dtype == torch.bfloat16 else array.numpy()
    )
    return converted


def to_torch(array: Array) -> "Tensor":
    """On the same memory."""
    import torch

    if isinstance(array, torch.Tensor):
        return array
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def take_rows(table: Array, rows: Sequence[int] | HostArray) -> HostArray:
    """The transformers backend's tables are packed, and only a look-up reads a few rows without unpacking them all."""
    indices = np.asarray(rows, np.int64)
    if not hasattr(table, "is_cuda"):  # which PyTorch's have
        return np.asarray(table[indices])
    return to_numpy(_library(table).nn.functional.embedding(to_torch(indices), table))


def to_float32(array: HostArray) -> NDArray[np.float32]:
    """Always a copy."""
    if array.dtype == BFLOAT16:
        return np.left_shift(array.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return array.astype(np.float32)


def round_to(array: NDArray[np.float32], dtype: np.dtype[Any]) -> HostArray:
    """To the nearest value, and a tie to the even one. The values must be finite."""
    if dtype != BFLOAT16:
        with np.errstate(over="ignore"):
            return array.astype(dtype)
    bits = array.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(BFLOAT16)


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def _library(array: Array) -> Any:
    if isinstance(array, np.ndarray):
        return np
    import torch

    return torch
