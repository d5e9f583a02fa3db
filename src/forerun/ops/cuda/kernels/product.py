"""Matrix products for few rows.

The weights are the first factor, so the matrix units always see whole tiles of outputs, and the rows only set how wide
the second factor is. One instruction then serves every count of rows, and adds up the inputs in one order.
"""

import triton
import triton.language as tl

from forerun.ops import formats
from forerun.ops.cuda.kernels.batch import POSITION, TILE_INPUTS, TOKEN, field

__all__ = ["TILE_INPUTS", "look_up", "multiply"]

_GROUP = tl.constexpr(formats.GROUP)


@triton.jit
def _read(
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output: tl.tensor,
    step: tl.tensor,
    steps: tl.constexpr,
    kind: tl.constexpr,
) -> tl.tensor:
    """[outputs, TILE_INPUTS], in the weights' own type, or decoded to float32."""
    tile = (output.to(tl.int64) * steps + step)[:, None]
    if kind == "int4":
        pairs = tl.load(weights + tile * (TILE_INPUTS // 2) + tl.arange(0, TILE_INPUTS // 2)[None, :])
        values = tl.interleave(pairs & 15, pairs >> 4)
    else:
        values = tl.load(weights + tile * TILE_INPUTS + tl.arange(0, TILE_INPUTS)[None, :])
    if kind is not None:
        group = tile * (TILE_INPUTS // _GROUP) + tl.arange(0, TILE_INPUTS // _GROUP)[None, :]
        levels = tl.reshape(values.to(tl.float32), (output.shape[0], TILE_INPUTS // _GROUP, _GROUP))
        levels -= tl.load(zeros + group).to(tl.float32)[:, :, None]
        values = tl.reshape(levels * tl.load(scales + group).to(tl.float32)[:, :, None], (output.shape[0], TILE_INPUTS))
    return values


@triton.jit(do_not_specialize_on_alignment=["count"])
def multiply(
    x: tl.tensor,  # [rows, padded inputs]
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,  # of rows, or of each expert's visits
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    kind: tl.constexpr,
    height: tl.constexpr,
    breadth: tl.constexpr,  # outputs in a tile
    bias: tl.tensor = None,
    accumulates: tl.constexpr = False,
    splits: tl.constexpr = 1,
    partials: tl.tensor = None,  # [rows, splits, outputs]
    arrivals: tl.tensor = None,  # for each tile; zero between launches
    others: tl.tensor = None,  # [experts, 3]: where each expert's tensors are, from the first one's
    visits: tl.tensor = None,  # [experts, capacity]
    capacity: tl.constexpr = 0,
    share: tl.constexpr = 1,  # visits that read the same row of x
) -> None:
    steps: tl.constexpr = (inputs + TILE_INPUTS - 1) // TILE_INPUTS
    first_row = tl.program_id(0) * height
    part = tl.program_id(2)
    first_step = 0
    last_step = steps
    if others is None:
        rows = tl.load(count)
        first_step = part * steps // splits
        last_step = (part + 1) * steps // splits
    else:
        rows = tl.load(count + part)
        weights += tl.multiple_of(tl.load(others + 3 * part), 16)
        if kind is not None:
            scales += tl.load(others + 3 * part + 1)
            zeros += tl.load(others + 3 * part + 2)
    if first_row >= rows:
        return

    # Places beyond the edges repeat the last one, so that no load in the loop needs a mask.
    places = first_row + tl.arange(0, height)
    row = tl.minimum(places, rows - 1)
    if others is not None:
        row = tl.load(visits + part * capacity + row)
    output = tl.program_id(1) * breadth + tl.arange(0, breadth)
    read = tl.minimum(output, outputs - 1)
    x += (row // share)[None, :] * (steps * TILE_INPUTS) + tl.arange(0, TILE_INPUTS)[:, None]
    sums = tl.full((breadth, height), 0, tl.float32)
    for step in range(first_step, last_step):
        tile = _read(weights, scales, zeros, read, step, steps, kind).to(x.dtype.element_ty)
        sums = tl.dot(tile, tl.load(x + step * TILE_INPUTS), sums, input_precision="ieee")

    mask = (output < outputs)[:, None] & (places < rows)[None, :]
    if splits > 1:
        # Whichever split arrives last adds them all up, in the order of their numbers.
        partials += row[None, :] * (splits * outputs) + output[:, None]
        tl.store(partials + part * outputs, sums, mask)
        tl.debug_barrier()
        arrivals += tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        if tl.atomic_add(arrivals, 1, sem="acq_rel") != splits - 1:
            return
        tl.debug_barrier()
        tl.store(arrivals, 0)
        sums = tl.load(partials, mask, cache_modifier=".cg")
        for other in tl.static_range(1, splits):
            sums += tl.load(partials + other * outputs, mask, cache_modifier=".cg")
    out += row.to(tl.int64)[None, :] * outputs + output[:, None]
    if bias is not None:
        sums += tl.load(bias + read)[:, None]
    if accumulates:
        sums += tl.load(out, mask)
    tl.store(out, sums, mask)


@triton.jit
def look_up(
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    by_position: tl.constexpr,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    kind: tl.constexpr,
    height: tl.constexpr,
) -> None:
    rows = tl.load(table)
    row = tl.program_id(0) * height + tl.arange(0, height)
    which: tl.constexpr = POSITION if by_position else TOKEN
    steps: tl.constexpr = (inputs + TILE_INPUTS - 1) // TILE_INPUTS
    entry = tl.minimum(field(table, tl.minimum(row, rows - 1), which), outputs - 1)
    values = _read(weights, scales, zeros, entry, tl.program_id(1), steps, kind).to(tl.float32)
    column = tl.program_id(1) * TILE_INPUTS + tl.arange(0, TILE_INPUTS)[None, :]
    tl.store(out + row[:, None] * inputs + column, values * scale, (row < rows)[:, None] & (column < inputs))
