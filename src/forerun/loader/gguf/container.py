"""Reads a GGUF file's header, and maps its tensors. Each count and extent is checked before anything is allocated."""

import math
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from forerun.errors import ModelError
from forerun.loader.tensors.files import damaged
from forerun.loader.tensors.open_file import OpenFile
from forerun.ops.arrays import BFLOAT16, HostArray
from forerun.ops.formats import BlockTensor, WeightFormat

MAGIC = b"GGUF"
SPLIT_NAME = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)

_TYPE_NAMES = {
    0: "float32",
    1: "float16",
    30: "bfloat16",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    9: "Q8_1",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    20: "IQ4_NL",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    29: "IQ1_M",
    39: "MXFP4",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}
_FORMATS = {number: WeightFormat(name) for number, name in _TYPE_NAMES.items() if name in set(WeightFormat)}
_NUMBERS = {number: np.dtype(f"<{code}") for number, code in enumerate("BbHhIif?--Qqd") if code != "-"}
_STRING, _ARRAY = 8, 9
_LEAST_KEY_BYTES, _LEAST_TENSOR_BYTES = 13, 32
_MOST_HEADER_BYTES = 2**28  # the largest vocabularies take 16 MB
_EMPTY = (0,)  # Ollama writes such factors for a Phi-3 without LongRoPE
_LENGTH = struct.Struct("<Q")


class TensorInfo(NamedTuple):
    file: OpenFile
    format: WeightFormat
    shape: tuple[int, ...]  # as in PyTorch, which is the reverse of the file's order
    offset: int

    @property
    def row_bytes(self) -> int:
        if not self.format.is_gguf:
            return self.shape[-1] * int(self.format.bytes_per_weight)
        return self.shape[-1] // self.format.block.weights * self.format.block.file_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def rows(self, first: int, count: int) -> HostArray | BlockTensor:
        """[count, inputs], counted through all but the last dimension. They leave memory when they are dropped."""
        offset = self.offset + first * self.row_bytes
        if self.format.is_gguf:
            return BlockTensor(self.format, self.file.array(offset, np.dtype(np.uint8), (count, self.row_bytes)))
        dtype = BFLOAT16 if self.format == WeightFormat.BFLOAT16 else np.dtype(self.format)
        return self.file.array(offset, dtype, (count, self.shape[-1]))


class GgufFile(NamedTuple):
    """One file, or the parts of a split one together."""

    metadata: dict[str, Any]  # an array of numbers is NumPy's, and one of strings is a list
    tensors: dict[str, TensorInfo]
    parts: list[OpenFile]


def is_gguf(path: Path) -> bool:
    """Ollama's files have no extension."""
    if ".gguf" in path.name.lower():
        return True
    try:
        with path.open("rb") as file:
            return file.read(4) == MAGIC
    except OSError:
        return False


def parts_of(name: str) -> list[str]:
    """The names of all parts of a split file, given that of any."""
    if not ((found := SPLIT_NAME.search(name)) and int(found[2])):
        return [name]
    return [SPLIT_NAME.sub(rf"-{number:05}-of-\2", name) for number in range(1, int(found[2]) + 1)]


def read_gguf(paths: list[Path]) -> GgufFile:
    """Only the first part has the metadata."""
    if missing := next((path for path in paths if not path.is_file()), None):
        raise ModelError(f"{missing} is missing; a split GGUF model needs all of its parts in one folder")
    parts = [_read_part(path) for path in paths]
    for number, part in enumerate(parts):
        place = [part.metadata.get("split.no", 0), part.metadata.get("split.count", 1)]
        if any(type(one) is not int for one in place):
            raise damaged(paths[number], "its split.no or split.count is not a number")
        if (place[0], max(place[1], 1)) != (number, len(paths)):
            raise ModelError(
                f"{paths[number]} is part {place[0] + 1} of {place[1]}, and its name does not say so; "
                "keep the names that the parts were published with"
            )
    tensors = {name: info for part in parts for name, info in part.tensors.items()}
    expected = parts[0].metadata.get("split.tensors.count", len(tensors))
    if not (type(expected) is int and len(tensors) == sum(len(part.tensors) for part in parts) == expected):
        raise ModelError(f"the parts of {paths[0]} do not belong together; download them all again")
    return GgufFile(parts[0].metadata, tensors, [file for part in parts for file in part.parts])


def _read_part(path: Path) -> GgufFile:
    if re.search(r"\.part\d+of\d+$", path.name):
        raise ModelError(f"{path} is one piece of a GGUF file; join the pieces in order, for example with cat")
    file = OpenFile(path)
    try:
        if (start := bytes(file.data()[:8]))[:4] != MAGIC:
            if start == b"version ":
                raise ModelError(f"{path} is a pointer of Git LFS, and not the model; run `git lfs pull`")
            raise ModelError(f"{path} is not a GGUF file, since it does not start with GGUF; download it again")
        return _Header(file).read()
    except UnicodeDecodeError:
        raise damaged(path, "a text in its header is not UTF-8") from None
    except struct.error:
        raise damaged(path, "it ends within its header") from None
    finally:
        file.check()


class _Header:
    def __init__(self, file: OpenFile) -> None:
        self._file, self._path, self._data, self._at = file, file.path, file.data(), len(MAGIC)
        self._end = min(file.size, _MOST_HEADER_BYTES)

    def read(self) -> GgufFile:
        path = self._path
        if (version := self._number("I")) not in (2, 3):
            kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF of version {version}"
            raise ModelError(f"{path} is {kind}; Forerun reads versions 2 and 3, little-endian")
        tensor_count, key_count = self._count(_LEAST_TENSOR_BYTES, "tensors"), self._count(_LEAST_KEY_BYTES, "keys")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self._strings(1)[0]) in metadata:
                raise damaged(path, f"it has the key {key!r:.80} twice")
            metadata[key] = self._value(key, self._number("I"))
        tensors: dict[str, TensorInfo] = {}
        for _ in range(tensor_count):
            if (name := self._strings(1)[0]) in tensors:
                raise damaged(path, f"it has the tensor {name!r:.80} twice")
            tensors[name] = self._tensor(f"{name!r:.80}")
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() > 1:
            raise damaged(path, "its general.alignment is not a power of two")
        tensors = {name: info for name, info in tensors.items() if info.shape != _EMPTY}
        start = end = self._at + -self._at % alignment
        for name, info in sorted(tensors.items(), key=lambda item: item[1].offset):
            if info.offset % alignment or start + info.offset < end:
                raise damaged(path, f"the tensor {name!r:.80} is not aligned, or overlaps another")
            if (end := start + info.offset + info.nbytes) > len(self._data):
                raise damaged(
                    path, f"the tensor {name!r:.80} ends at byte {end:,}, and the file has {len(self._data):,}"
                )
            tensors[name] = info._replace(offset=start + info.offset)
        return GgufFile(metadata, tensors, [self._file])

    def _tensor(self, name: str) -> TensorInfo:
        if not 1 <= (dimensions := self._number("I")) <= 4:
            raise damaged(self._path, f"the tensor {name} has {dimensions} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(dimensions)]))
        if (number := self._number("I")) not in _FORMATS:
            raise ModelError(
                f"in {self._path}, the tensor {name} has the type {_TYPE_NAMES.get(number, f'number {number}')}, "
                "which Forerun does not read; choose another file of the model, such as Q4_K_M"
            )
        kind = _FORMATS[number]
        if (shape != _EMPTY and not all(shape)) or (kind.is_gguf and shape[-1] % kind.block.weights):
            raise damaged(self._path, f"the tensor {name} cannot have the shape {list(shape)} in {kind}")
        return TensorInfo(self._file, kind, shape, self._number("Q"))

    def _value(self, key: str, kind: int) -> Any:
        if is_array := kind == _ARRAY:
            kind = self._number("I")
        if kind == _STRING:
            return self._strings(self._count(_LENGTH.size, "strings")) if is_array else self._strings(1)[0]
        if kind not in _NUMBERS:
            raise damaged(self._path, f"the key {key!r:.80} has a value of the unknown type {kind}")
        size = _NUMBERS[kind].itemsize
        values = np.frombuffer(self._take(size * (self._count(size, "numbers") if is_array else 1)), _NUMBERS[kind])
        if is_array:
            return values
        return float(str(values[0])) if values.dtype.kind == "f" else values[0].item()  # 0.6, and not 0.60000002

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has half a million, so this loop calls little."""
        data, at, limit, length_at = self._data, self._at, self._end, _LENGTH.unpack_from
        strings = []
        for _ in range(count):
            start = at + 8
            if (at := start + length_at(data, at)[0]) > limit:
                raise damaged(self._path, "it ends within a text of its header")
            strings.append(str(data[start:at], "utf-8"))
        self._at = at
        return strings

    def _count(self, least_bytes: int, what: str) -> int:
        if (count := self._number("Q")) * least_bytes > self._end - self._at:
            raise damaged(self._path, f"its header counts {count:,} {what}, and has no room for them")
        return count

    def _number(self, code: str) -> int:
        return int.from_bytes(self._take(struct.calcsize(code)), "little")

    def _take(self, size: int) -> bytes:
        self._at += size
        if self._at > self._end:
            raise damaged(self._path, "it ends within its header")
        return bytes(self._data[self._at - size : self._at])
