"""Keeps layers in pinned host memory, and copies each to the GPU while the one before it runs."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from forerun.ops.base import STAGING_BUFFERS
from forerun.ops.gpu import Gpu
from forerun.ops.tensors import TensorMatrix

_ALIGNMENT = 256


class LayerStreamer:
    """A layer always lands in the same buffer, so its matrices have fixed addresses that programs can record."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._parcels: list[Tensor] = []  # each layer's bytes
        self._matrices: list[Sequence[TensorMatrix]] = []
        self._buffers: list[Tensor] = []
        self._held: list[tuple[int, Callable[[], None]] | None] = [None] * STAGING_BUFFERS  # a layer, and its arrival

    def __len__(self) -> int:
        return len(self._parcels)

    def take(self, matrices: Sequence[TensorMatrix]) -> None:
        """Moves the next layer off the GPU."""
        parcel = self._gpu.pin(torch.empty(_offsets(matrices)[-1], dtype=torch.uint8, device="cpu"))
        _point_into(parcel, matrices, copies=True)
        self._parcels.append(parcel)
        self._matrices.append(matrices)

    def open_buffers(self) -> None:
        """After the last `take`, and before any program is recorded."""
        size = max(map(len, self._parcels))
        self._buffers = [
            torch.empty(size, dtype=torch.uint8, device=self._gpu.device)
            for _ in range(min(STAGING_BUFFERS, len(self)))
        ]
        for layer, matrices in enumerate(self._matrices):
            _point_into(self._buffers[layer % STAGING_BUFFERS], matrices, copies=False)

    def enter(self, layer: int) -> None:
        """Work that is queued from now on may read this layer, and no other. The last layer fetches the first."""
        self._fetch(layer)()
        following = (layer + 1) % len(self)
        if following % STAGING_BUFFERS != layer % STAGING_BUFFERS:
            self._fetch(following)

    def _fetch(self, layer: int) -> Callable[[], None]:
        buffer, parcel = layer % STAGING_BUFFERS, self._parcels[layer]
        held = self._held[buffer]
        if held is None or held[0] != layer:
            self._held[buffer] = None  # in case of an interrupt
            self._held[buffer] = held = layer, self._gpu.copy_beside(parcel, self._buffers[buffer][: len(parcel)])
        return held[1]


def _offsets(matrices: Sequence[TensorMatrix]) -> list[int]:
    sizes = (tensor.nbytes for matrix in matrices for tensor in matrix.tensors)
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]


def _point_into(memory: Tensor, matrices: Sequence[TensorMatrix], copies: bool) -> None:
    offsets = iter(_offsets(matrices))
    for matrix in matrices:
        for number, (tensor, offset) in enumerate(zip(matrix.tensors, offsets, strict=False)):
            place = memory[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            matrix.tensors[number] = place.copy_(tensor) if copies else place
