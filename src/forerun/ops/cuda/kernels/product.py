"""Matrix products.

The weights are the first factor, so the matrix units always see whole tiles of outputs, and the rows only set how wide
the second factor is. One instruction then serves every count of rows, and adds up the inputs in one order.
"""

import triton
import triton.language as tl

from forerun.ops.cuda.kernels.batch import POSITION, TILE_INPUTS, TOKEN, field
from forerun.ops.cuda.kernels.overlap import await_inputs
from forerun.ops.cuda.kernels.quantized import GROUP, dequantize, dequantize_exactly


@triton.jit
def _sum(
    x: tl.tensor,  # [1, height] addresses
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    steps: tl.constexpr,
    outputs: tl.constexpr,
    kind: tl.constexpr,
    depth: tl.constexpr,
    stages: tl.constexpr,
) -> tl.tensor:
    """[breadth, height], over the inputs of these steps."""
    sums = tl.full((output.shape[0], x.shape[1]), 0, tl.float32)
    output = output.to(tl.int64)[:, None]
    if kind is None:
        weights += output * (steps * TILE_INPUTS) + tl.arange(0, depth)[None, :]
        x += tl.arange(0, depth)[:, None]
        for start in tl.range(first * TILE_INPUTS, last * TILE_INPUTS, depth, num_stages=stages):
            sums = tl.dot(tl.load(weights + start), tl.load(x + start), sums, input_precision="ieee")
    else:
        x += tl.arange(0, GROUP)[:, None]
        for step in tl.range(first, last, num_stages=stages):
            groups = dequantize(weights, scales, zeros, output + step * outputs, kind)
            for group in tl.static_range(TILE_INPUTS // GROUP):
                sums = tl.dot(groups[group], tl.load(x + step * TILE_INPUTS + group * GROUP), sums)
    return sums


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
    depth: tl.constexpr,  # inputs that it reads at a time
    stages: tl.constexpr,
    bias: tl.tensor = None,
    accumulates: tl.constexpr = False,
    splits: tl.constexpr = 1,
    in_turn: tl.constexpr = False,  # one program takes all splits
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
    first_step = part * steps // splits if others is None else 0
    last_step = (part + 1) * steps // splits if others is None else steps
    if others is None:
        rows = tl.load(count)
        await_inputs()
    else:
        await_inputs()
        rows = tl.load(count + part)
        weights += tl.multiple_of(tl.load(others + 3 * part), 16)
        if kind is not None:
            scales += tl.load(others + 3 * part + 1)
            zeros += tl.load(others + 3 * part + 2)
    if first_row >= rows:
        return

    # Places beyond the edges repeat the last one, so that no load in the loop needs a mask.
    output = tl.program_id(1) * breadth + tl.arange(0, breadth)
    read = tl.minimum(output, outputs - 1)
    places = first_row + tl.arange(0, height)
    row = tl.minimum(places, rows - 1)
    if others is not None:
        row = tl.load(visits + part * capacity + row)
    x += (row // share)[None, :] * (steps * TILE_INPUTS)
    sums = _sum(x, weights, scales, zeros, read, first_step, last_step, steps, outputs, kind, depth, stages)

    mask = (output < outputs)[:, None] & (places < rows)[None, :]
    if in_turn:
        for split in range(1, splits):
            first, last = split * steps // splits, (split + 1) * steps // splits
            sums += _sum(x, weights, scales, zeros, read, first, last, steps, outputs, kind, depth, stages)
    elif splits > 1:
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
    await_inputs()
    row = tl.program_id(0) * height + tl.arange(0, height)
    which: tl.constexpr = POSITION if by_position else TOKEN
    steps: tl.constexpr = (inputs + TILE_INPUTS - 1) // TILE_INPUTS
    entry = tl.minimum(field(table, tl.minimum(row, rows - 1), which), outputs - 1)
    entry, within = entry.to(tl.int64)[:, None], tl.arange(0, TILE_INPUTS)[None, :]
    column = tl.program_id(1) * TILE_INPUTS + within
    if kind is None:
        values = tl.load(weights + entry * (steps * TILE_INPUTS) + column).to(tl.float32)
    else:
        place = (tl.program_id(1) * outputs + entry) * TILE_INPUTS + within
        values = dequantize_exactly(weights, scales, zeros, place, kind)
    tl.store(out + row[:, None] * inputs + column, values * scale, (row < rows)[:, None] & (column < inputs))
