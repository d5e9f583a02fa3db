"""How work is cut into tiles.

Whatever sets the order of a sum depends on the operator's sizes and on the GPU, and never on the count of rows.
"""

import math

from triton import cdiv, next_power_of_2

from forerun.ops.base import KVShape
from forerun.ops.cuda.kernels.batch import TILE_INPUTS
from forerun.ops.cuda.replay import Grid
from forerun.ops.cuda.table import bucket
from forerun.ops.gpu import Gpu
from forerun.ops.tensors import TensorMatrix

LEAST_ROWS = 16  # in a tile of the matrix units
LEAST_OUTPUTS = 64
_MANY_ROWS = 64
_NUMBERS = 2048  # in a tile of a row-wise kernel, unless one row has more
_MOST_SPLITS = 8
_LEAST_STEPS = 4  # of a split's loop, or its pipeline would never fill
_BUSY = 0.7  # programs for each processor, to keep enough reads in flight
_FULL = 0.9  # the same, for tiles that fill a processor each
_FEW_STAGES, _USUAL_STAGES, _MOST_STAGES = 3, 4, 6  # tiles that a loop reads ahead
_MOST_SUMS = 8192  # in a tile of attention, which keeps them in registers


def padded(inputs: int) -> int:
    return inputs + -inputs % int(TILE_INPUTS.value)


def product_splits(gpu: Gpu, matrix: TensorMatrix) -> int:
    """A matrix with few outputs is also cut along its inputs, so that every processor has weights to read."""
    tiles, steps, splits = cdiv(matrix.outputs, LEAST_OUTPUTS), cdiv(matrix.inputs, TILE_INPUTS.value), 1
    busy = _BUSY * gpu.processors * (4 if matrix.kind else 1)
    while tiles * splits < busy and 2 * splits <= min(_MOST_SPLITS, steps // _LEAST_STEPS):
        splits *= 2
    return splits


def _most_rows_in_splits(gpu: Gpu, height: int, tiles_across: int) -> int:
    """More rows keep the GPU busy by themselves, so one program takes a tile's splits in turn."""
    return height * bucket(cdiv(int(_FULL * gpu.processors), tiles_across)) // 2


def most_rows_in_splits(gpu: Gpu, matrix: TensorMatrix) -> int:
    return _most_rows_in_splits(gpu, 2 * _MANY_ROWS, cdiv(matrix.outputs, 2 * LEAST_OUTPUTS))


def product(gpu: Gpu, matrix: TensorMatrix, splits: int = 1, experts: int = 0) -> Grid:
    """Tiles of rows vary fastest, so that those which share weights run together."""
    size, most_in_splits = matrix.input_type.itemsize, most_rows_in_splits(gpu, matrix)
    is_roomy = gpu.capability[0] == 9  # its matrix units read shared memory, and spare registers
    tallest = _MANY_ROWS * (1 + is_roomy) if size == 2 else LEAST_ROWS
    # A matrix with many outputs keeps every processor busy even in larger tiles, which read the inputs less often.
    is_broad = not matrix.kind and size == 2 and matrix.outputs > 2 * gpu.processors * LEAST_OUTPUTS

    def shape(rows: int) -> tuple[tuple[int, ...], dict[str, int]]:
        height = min(max(rows, LEAST_ROWS), tallest)
        if is_roomy and is_broad and rows >= 4 * tallest:
            height *= 2
        # Every tile reads all of its rows' inputs, so many rows want more outputs to share them.
        breadth = LEAST_OUTPUTS * (1 + (is_roomy and (is_broad or rows > tallest > _MANY_ROWS)))
        depth = TILE_INPUTS.value // (1 + (min(height, breadth) > _MANY_ROWS and not matrix.kind))
        in_turn = splits > 1 and rows > most_in_splits
        grid = cdiv(rows, height), cdiv(matrix.outputs, breadth), experts or (1 if in_turn else splits)
        stages = gpu.shared_bytes // ((breadth + height) * depth * size)
        if rows > tallest or matrix.kind:  # these wait for arithmetic, and not for memory
            stages = min(stages, _FEW_STAGES if matrix.kind else _USUAL_STAGES)
        elif math.prod(grid) > gpu.processors and stages >= 2 * _FEW_STAGES:  # two programs share a processor
            stages //= 2
        sizes = {"height": height, "breadth": breadth, "depth": depth, "stages": min(stages, _MOST_STAGES)}
        return grid, sizes | {"num_warps": breadth // 16, "in_turn": in_turn}

    return shape


def look_up(inputs: int) -> Grid:
    return lambda rows: ((cdiv(rows, LEAST_ROWS), cdiv(inputs, TILE_INPUTS.value)), {"height": LEAST_ROWS})


def whole_rows(width: int, each: int = 1) -> Grid:
    """For `each` vectors in a row, which must not be cut."""
    block = next_power_of_2(width)
    height = max(_NUMBERS // block, 1)
    warps = min(max(block // 512, 4), 16)
    return lambda rows: ((cdiv(rows * each, height),), {"height": height, "block": block, "num_warps": warps})


def columns(width: int, each: int = 1) -> Grid:
    block = min(next_power_of_2(width), _NUMBERS // 2)
    height = _NUMBERS // 2 // block
    return lambda rows: ((cdiv(rows * each, height), cdiv(width, block)), {"height": height, "block": block})


class Attention:
    """A tile has all the queries that share a key head, of a few rows."""

    def __init__(self, gpu: Gpu, shape: KVShape, group: int) -> None:
        self._gpu, self._kv_heads = gpu, shape.heads
        self._members, self._block = next_power_of_2(group), max(next_power_of_2(shape.dim), LEAST_ROWS)
        self._keys = min(max(2 * _MOST_SUMS // (self._block * shape.dtype.bytes), LEAST_ROWS), _MANY_ROWS)
        self._stage_bytes = 2 * self._keys * self._block * shape.dtype.bytes
        # Blocks of positions are dealt out among this many programs, so that one long text keeps the GPU busy.
        self.splits = int(min(next_power_of_2(cdiv(gpu.processors, shape.heads)), 2 * _MOST_SPLITS))
        # Each kernel has one height for any count of rows, and so one matrix instruction.
        most = LEAST_ROWS if shape.dtype.bytes > 2 else _MANY_ROWS
        self.tail_height = max(LEAST_ROWS // self._members, 1)
        self.body_height = max(min(_MOST_SUMS // self._block, most) // self._members, self.tail_height)
        self.most_rows_in_splits = _most_rows_in_splits(gpu, self.body_height, shape.heads)

    def bodies(self, rows: int) -> tuple[tuple[int, ...], dict[str, int]]:
        height, parts = self.body_height, self._parts(rows)
        tiles = max(cdiv(rows, height) + 1, cdiv(2 * self._gpu.processors, self._kv_heads * parts))
        # With several tiles, two programs share a processor. Each keeps its queries and a little more too.
        stages = min(max(self._gpu.shared_bytes // ((1 + (rows > height)) * self._stage_bytes) - 1, 2), 3)
        stages = stages if (stages + 1) * self._stage_bytes <= self._gpu.shared_bytes else 1
        grid = min(tiles, rows), self._kv_heads, parts
        return grid, self._sizes(rows) | {"height": height, "splits": self.splits, "stages": stages}

    def tails(self, rows: int) -> tuple[tuple[int, ...], dict[str, int]]:
        grid = min(rows, cdiv(8 * self._gpu.processors, self._kv_heads)), self._kv_heads
        # In a taller tile, the count of warps could change the matrix instruction, and so the bits.
        queries = self._members * self.tail_height
        is_small = queries == LEAST_ROWS and queries * self._block <= _MOST_SUMS // 4
        warps = 2 if is_small and math.prod(grid) > 2 * self._gpu.processors else 4  # more programs then fit at once
        return grid, self._sizes(rows) | {"height": self.tail_height, "num_warps": warps}

    def _parts(self, rows: int) -> int:
        return self.splits if rows <= self.most_rows_in_splits else 1

    def _sizes(self, rows: int) -> dict[str, int]:
        return {"members": self._members, "block": self._block, "keys": self._keys, "parts": self._parts(rows)}
