"""Weights and cached keys as plain tensors, for the PyTorch and the Triton operators alike."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from operator import or_

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.arrays import HostArray, to_torch
from forerun.ops.base import PAGE_SLOTS, KVShape
from forerun.ops.formats import GROUP, QuantizedTensor, Weight, WeightFormat
from forerun.ops.gpu import upload
from forerun.ops.memory import out_of_gpu_memory

_TILE_GROUPS = 4  # as the kernels' `dequantize` reads them
_LEAST_PAGES = 64
_GROWTH = 1.25


@dataclass
class TensorMatrix:
    """Offloading may point `tensors` at other memory, until a program has recorded them."""

    outputs: int
    inputs: int
    kind: WeightFormat | None
    # The weights [outputs, padded inputs], or the codes, scales and zeros. Each of those is [tiles of inputs, outputs,
    # ...], so that a GPU reads a tile from one place. Codes are packed in words of 16 bits: one has the same input of
    # two neighbouring groups, or four for int4, the first in its low bits.
    tensors: list[Tensor]

    @staticmethod
    def stack(parts: Sequence[Weight], device: torch.device, multiple: int = 1) -> "TensorMatrix":
        """All parts are quantised, or none. The inputs are padded with zeros to a `multiple`, or to whole tiles."""
        outputs, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
        padded = inputs + -inputs % multiple

        def join(tensors: Sequence[Tensor], width: int) -> Tensor:
            whole = torch.cat([one.to(device) for one in tensors])
            return functional.pad(whole, (0, width - whole.shape[1])) if width > whole.shape[1] else whole

        coded = [part for part in parts if isinstance(part, QuantizedTensor)]
        if not coded:
            return TensorMatrix(outputs, inputs, None, [join([to_torch(one) for one in parts], padded)])
        kind = coded[0].format
        shifts = _shifts(kind)
        tiles = -(-padded // (GROUP * _TILE_GROUPS))
        groups = tiles * _TILE_GROUPS
        codes = join([to_torch(part.codes) for part in coded], groups * GROUP)
        scales = join(
            [to_torch(part.scales).to(torch.bfloat16 if kind == "int8" else torch.float16) for part in coded], groups
        )
        zeros = join([to_torch(part.zeros) for part in coded], groups)
        neighbours = codes.view(outputs, -1, len(shifts), GROUP).unbind(2)
        words = functools.reduce(or_, (one.short() << shift for one, shift in zip(neighbours, shifts, strict=True)))
        tiled = [one.view(outputs, tiles, -1).transpose(0, 1).contiguous() for one in (words, scales, zeros)]
        return TensorMatrix(outputs, inputs, kind, tiled)

    @property
    def input_type(self) -> torch.dtype:
        """What a GPU rounds activations to, as its matrix units take two factors of one type."""
        return torch.bfloat16 if self.kind else self.tensors[0].dtype

    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        if not self.kind:
            return self.tensors[0][rows][:, : self.inputs]
        words, scales, zeros = (tensor[:, rows].transpose(0, 1).flatten(1) for tensor in self.tensors)
        words, shifts = torch.unflatten(words, 1, (words.shape[1] // GROUP, GROUP)), _shifts(self.kind)
        codes = torch.stack([words >> shift & 2**shifts.step - 1 for shift in shifts], 2).flatten(1, 2)
        return ((codes.float() - zeros[..., None]) * scales[..., None]).flatten(1)[:, : self.inputs]


def _shifts(kind: WeightFormat) -> range:
    return range(0, 16, 4 if kind == "int4" else 8)


class TensorStore:
    """[page, layer, key or value, head, slot, dim]. It grows as pages are used, and `data` is then a new tensor."""

    def __init__(self, shape: KVShape, pages: int, device: torch.device) -> None:
        self.shape, self.pages = shape, pages
        self.moves = 0  # of `data`
        self.data = torch.empty(
            0, shape.layers, 2, shape.heads, PAGE_SLOTS, shape.dim, dtype=getattr(torch, shape.dtype), device=device
        )

    @staticmethod
    def page_bytes(shape: KVShape) -> int:
        return PAGE_SLOTS * shape.layers * 2 * shape.heads * shape.dim * shape.dtype.bytes

    def reach(self, page: int) -> None:
        if page >= self.pages:
            raise ValueError("a page is outside the cache")
        if page < len(self.data):
            return
        pages, old = min(max(int((page + 1) * _GROWTH), _LEAST_PAGES), self.pages), self.data
        self.moves += 1
        if not self._allocate(pages):  # there is no room for both, so the old pages wait on the host
            old = old.cpu()
            self._allocate(0)
            if not self._allocate(pages):
                self.data = old.to(self.data.device)
                raise out_of_gpu_memory()
        self.data[: len(old)] = old

    def _allocate(self, pages: int) -> bool:
        try:
            self.data = self.data.new_empty(pages, *self.data.shape[1:])
        except torch.OutOfMemoryError:
            return False
        return True

    def scale_channels(self, layer: int, scales: HostArray) -> None:
        """Floats are rounded alike at any scale."""

    def discard(self, pages: Sequence[int]) -> None:
        """A tensor keeps its memory."""

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        origins: dict[int, int] = {}  # so that all can be copied at once
        for source, target in zip(sources, targets, strict=True):
            origins[target] = origins.get(source, source)
        if origins:
            slots = torch.tensor([list(origins.values()), list(origins)], device="cpu")
            self.reach(int(slots.max()) // PAGE_SLOTS)
            pages, offsets = upload(torch.stack([slots // PAGE_SLOTS, slots % PAGE_SLOTS]), self.data.device)
            self.data[pages[1], :, :, :, offsets[1]] = self.data[pages[0], :, :, :, offsets[0]]
