"""RoPE, and the writing of keys and values to the cache."""

import triton
import triton.language as tl

from forerun.ops.cuda.kernels.batch import POSITION, SLOT, field, place_in_cache
from forerun.ops.cuda.kernels.overlap import await_inputs


@triton.jit
def rotations(
    frequencies: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    half: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
) -> None:
    rows = tl.load(table)
    await_inputs()
    row = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    column = tl.arange(0, block)[None, :]
    position = field(table, tl.minimum(row, rows - 1), POSITION)
    angles = position.to(tl.float32) * tl.load(frequencies + column, column < half, 0.0)
    mask = (row < rows) & (column < half)
    tl.store(out + row * (2 * half) + column, tl.cos(angles) * scale, mask)
    tl.store(out + row * (2 * half) + half + column, tl.sin(angles) * scale, mask)


@triton.jit
def turn_and_cache(
    x: tl.tensor,
    table: tl.tensor,
    stride: tl.constexpr,
    heads: tl.constexpr,
    dim: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    turns: tl.tensor = None,  # [rows, 2 * half], for the first `turned` heads
    half: tl.constexpr = 0,
    turned: tl.constexpr = 0,
    cache: tl.tensor = None,  # takes the last 2 * kv_heads heads
    layers: tl.constexpr = 0,
    kv_heads: tl.constexpr = 0,
) -> None:
    rows = tl.load(table)
    await_inputs()
    if tl.program_id(0) * height >= rows * heads:
        return
    vector = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    row = tl.minimum(vector // heads, rows - 1)
    head = vector % heads
    column = tl.arange(0, block)[None, :]
    mask = (vector < rows * heads) & (column < dim)
    x += row * stride + head * dim + column
    values = tl.load(x, mask)
    if turns is not None:
        turning = mask & (head < turned) & (column < 2 * half)
        turns += row * (2 * half) + column % half
        across = tl.load(x + tl.where(column < half, half, -half), turning) * tl.load(turns + half, turning)
        along = values * tl.load(turns, turning)
        values = tl.where(turning, tl.where(column < half, along - across, along + across), values)
        tl.debug_barrier()  # another thread reads what this one is about to overwrite
        tl.store(x, values, turning)
    if cache is not None:
        head -= heads - 2 * kv_heads
        place = place_in_cache(field(table, row, SLOT), head, layers, kv_heads, dim)
        tl.store(cache + place + column, values.to(cache.dtype.element_ty), mask & (head >= 0))
