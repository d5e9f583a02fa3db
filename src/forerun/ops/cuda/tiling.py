"""How work is cut into tiles.

Whatever sets the order of a sum depends on the operator's sizes and on the GPU, and never on the count of rows.
"""

from triton import cdiv, next_power_of_2

from forerun.ops.cuda.kernels.product import TILE_INPUTS
from forerun.ops.cuda.replay import Grid
from forerun.ops.gpu import Gpu
from forerun.ops.tensors import TensorMatrix

LEAST_ROWS = 16  # in a tile of the matrix units
LEAST_OUTPUTS = 64
_MANY_ROWS = 64
_NUMBERS = 2048  # in a tile of a row-wise kernel, unless one row has more
_MOST_SPLITS = 8
_LEAST_STEPS = 4  # of a split's loop, or its pipeline would never fill
_BUSY = 1.4  # programs for each processor, to keep enough reads in flight
_MOST_STAGES = 4


def padded(inputs: int) -> int:
    return inputs + -inputs % int(TILE_INPUTS.value)


def product_splits(gpu: Gpu, matrix: TensorMatrix) -> int:
    """A matrix with few outputs is also cut along its inputs, so that every processor has weights to read."""
    tiles, steps, splits = cdiv(matrix.outputs, LEAST_OUTPUTS), cdiv(matrix.inputs, TILE_INPUTS.value), 1
    while tiles * splits < _BUSY * gpu.processors and 2 * splits <= min(_MOST_SPLITS, steps // _LEAST_STEPS):
        splits *= 2
    return splits


def product(gpu: Gpu, matrix: TensorMatrix, parts: int) -> Grid:
    """Tiles of rows vary fastest, so that those which share weights run together. `parts` are splits or experts."""
    size = matrix.input_type.itemsize
    is_roomy = gpu.capability[0] == 9 and not matrix.kind  # its matrix units read shared memory, and spare registers

    def shape(rows: int) -> tuple[tuple[int, ...], dict[str, int]]:
        height = min(max(rows, LEAST_ROWS), _MANY_ROWS * (1 + is_roomy)) if size == 2 else LEAST_ROWS
        # Every tile reads all of its rows' inputs, so many rows want more outputs to share them.
        breadth = LEAST_OUTPUTS * (1 + (is_roomy and height >= _MANY_ROWS))
        stages = min(gpu.shared_bytes // ((breadth + height) * TILE_INPUTS.value * size), _MOST_STAGES)
        grid = cdiv(rows, height), cdiv(matrix.outputs, breadth), parts
        return grid, {"height": height, "breadth": breadth, "num_stages": stages, "num_warps": breadth // 16}

    return shape


def look_up(inputs: int) -> Grid:
    return lambda rows: ((cdiv(rows, LEAST_ROWS), cdiv(inputs, TILE_INPUTS.value)), {"height": LEAST_ROWS})


def whole_rows(width: int, each: int = 1, depth: int = 1) -> Grid:
    """For `each` vectors in a row, which must not be cut. Each is read `depth` times over."""
    block = next_power_of_2(width)
    height = max(_NUMBERS // (block * depth), 1)
    warps = min(max(block // 512, 4), 16)
    return lambda rows: ((cdiv(rows * each, height),), {"height": height, "block": block, "num_warps": warps})


def columns(width: int, each: int = 1) -> Grid:
    block = min(next_power_of_2(width), _NUMBERS // 2)
    height = _NUMBERS // 2 // block
    return lambda rows: ((cdiv(rows * each, height), cdiv(width, block)), {"height": height, "block": block})


def attention_splits(gpu: Gpu, kv_heads: int) -> int:
    """Blocks of positions are dealt out among this many programs, so that one long text keeps the GPU busy."""
    return int(min(next_power_of_2(cdiv(gpu.processors, kv_heads)), 2 * _MOST_SPLITS))


def queries(kv_heads: int, group: int, dim: int, splits: int) -> Grid:
    """A tile has all the queries that share a key head, of a few rows."""
    members, block = next_power_of_2(group), max(next_power_of_2(dim), LEAST_ROWS)
    height = max(LEAST_ROWS // members, 1)
    sizes = {"height": height, "members": members, "block": block, "keys": 64 if block <= 128 else 32, "num_stages": 1}
    return lambda rows: ((cdiv(rows, height), kv_heads, splits), sizes)
