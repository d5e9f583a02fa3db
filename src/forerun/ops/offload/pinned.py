"""Keeps a GPU's offloaded layers in pinned host memory."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from forerun.ops.gpu import Gpu
from forerun.ops.tensors import TensorMatrix

_ALIGNMENT = 256


class PinnedStore:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._layers: list[Tensor] = []

    def keep(self, matrices: Sequence[TensorMatrix]) -> int:
        self._layers.append(self._gpu.pin(torch.empty(_offsets(matrices)[-1], dtype=torch.uint8, device="cpu")))
        self.point_into(self._layers[-1], matrices, copies=True)
        return len(self._layers[-1])

    def buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._gpu.device)

    def point_into(self, buffer: Tensor, matrices: Sequence[TensorMatrix], copies: bool = False) -> None:
        offsets = iter(_offsets(matrices))
        for matrix in matrices:
            for number, (tensor, offset) in enumerate(zip(matrix.tensors, offsets, strict=False)):
                place = buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                matrix.tensors[number] = place.copy_(tensor) if copies else place

    def fetch(self, layer: int, buffer: Tensor) -> Callable[[], None]:
        return self._gpu.copy_beside(self._layers[layer], buffer[: len(self._layers[layer])])


def _offsets(matrices: Sequence[TensorMatrix]) -> list[int]:
    sizes = (tensor.nbytes for matrix in matrices for tensor in matrix.tensors)
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
