"""Reads experts in MXFP4, as gpt-oss is published. Every weight keeps its value."""

from collections.abc import Callable

import numpy as np

from forerun.errors import ModelError
from forerun.ops.arrays import HostArray
from forerun.ops.formats import BlockTensor, WeightFormat

BLOCKS, _SCALES = "_blocks", "_scales"
_BLOCK = 32


def read_expert(
    model: str, read: Callable[[str], HostArray | None], name: str, number: int, shape: tuple[int, int, int]
) -> BlockTensor:
    """In the file, a byte holds two neighbours. In GGUF's blocks, it holds a weight from each half of the block."""
    count, outputs, inputs = shape

    def part(ending: str, *more: int) -> HostArray:
        tensor, needed = read(name + ending), (count, outputs, inputs // _BLOCK, *more)
        if tensor is None or tensor.shape != needed or tensor.dtype != np.uint8 or inputs % _BLOCK:
            raise ModelError(f"in {model}, {name}{ending} must be bytes of shape {list(needed)}, as config.json says")
        return np.asarray(tensor[number])

    pairs, blocks = part(BLOCKS, _BLOCK // 2), np.empty((outputs, inputs // _BLOCK, 1 + _BLOCK // 2), np.uint8)
    first, second = pairs[..., : _BLOCK // 4], pairs[..., _BLOCK // 4 :]
    blocks[..., 0], blocks[..., 1::2], blocks[..., 2::2] = (
        part(_SCALES),
        first & 15 | second << 4,
        first >> 4 | second & 240,
    )
    return BlockTensor(WeightFormat.MXFP4, blocks.reshape(outputs, -1))
