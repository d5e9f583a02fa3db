"""A GGUF file's tensors under the names that its original had, with the converter's changes undone."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator

import numpy as np

from forerun.errors import ModelError
from forerun.loader.gguf.container import TensorInfo
from forerun.loader.gguf.tensor_names import Source
from forerun.ops.arrays import HostArray, to_float32
from forerun.ops.formats import BlockTensor, WeightFormat


class GgufTensors:
    def __init__(self, model: str, infos: dict[str, TensorInfo], unchanged: Container[str] = ()) -> None:
        """The `unchanged` vectors are as in the original, although llama.cpp's converter would change them."""
        self._model, self._infos, self._unchanged = model, infos, unchanged
        self._used: set[str] = set()
        self.sources: dict[str, Source] = {}  # by the original's names

    def __contains__(self, name: object) -> bool:
        return name in self._infos

    def __iter__(self) -> Iterator[str]:
        return iter(self._infos)

    def __len__(self) -> int:
        return len(self._infos)

    def info(self, name: str) -> TensorInfo:
        if name not in self._infos:
            raise ModelError(f"{self._model} lacks the tensor {name}; convert the model again")
        return self._infos[name]

    def outputs(self, module: str) -> int | None:
        """Of that matrix, or of one expert's, in the first block that has it."""
        shapes = (info.shape for name, info in self._infos.items() if name.endswith(f".{module}.weight"))
        return next((shape[-2] for shape in shapes if shape[1:]), None)

    def numbers(self, name: str) -> list[float]:
        """A short vector that stands for a setting."""
        if len(shape := self.info(name).shape) > 1:
            raise ModelError(f"in {self._model}, {name} has shape {list(shape)}, and must be a vector")
        self._used.add(name)
        return list(self._read(Source(name, shape, 0, shape))[:].tolist())

    def weights_by_format(self) -> Counter[WeightFormat]:
        counts: Counter[WeightFormat] = Counter()
        for info in self._infos.values():
            counts[info.format] += math.prod(info.shape)
        return counts

    def match(self, sources: Iterable[tuple[str, Source]]) -> None:
        """Checks that the file has these tensors, and no other."""
        for name, source in sources:
            if _squeezed(shape := self.info(source.name).shape) != _squeezed(source.whole):
                raise ModelError(
                    f"in {self._model}, {source.name} has shape {list(shape)}; its metadata needs {list(source.whole)}"
                )
            self.sources[name] = source
            self._used.add(source.name)
        if unused := [name for name in self._infos if name not in self._used]:
            raise ModelError(
                f"{self._model} has the tensor {unused[0]!r:.80}, which Forerun's decoder does not implement"
            )

    def read(self, name: str) -> HostArray | BlockTensor:
        return self._read(self.sources[name])

    def _read(self, source: Source) -> HostArray | BlockTensor:
        info, count, step = self._infos[source.name], source.shape[0], source.step
        if len(source.shape) == 1:
            vector = to_float32(info.rows(0, math.prod(info.shape[:-1]))[:]).ravel()[source.first :: step][:count]
            if source.name in self._unchanged:
                return vector
            return _in_halves(vector, source.interleaved_dim) - np.float32(source.offset)
        if source.is_transposed:
            (matrix, first), inputs = divmod(source.first, source.whole[-1]), source.whole[-2]
            return np.ascontiguousarray(info.rows(matrix * inputs, inputs)[:].T[first::step][:count])
        rows = info.rows(source.first, (count - 1) * step + 1)
        if isinstance(rows, BlockTensor):
            return BlockTensor(rows.format, _in_halves(rows.blocks[::step], source.interleaved_dim))
        return _in_halves(rows[::step], source.interleaved_dim).reshape(source.shape)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Writers drop dimensions of 1."""
    return [size for size in shape if size != 1]


def _in_halves(rows: HostArray, dim: int) -> HostArray:
    return rows.reshape(-1, dim // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape) if dim else rows
