"""Norms, activations and copies. Each can also write its result as the next product reads it."""

import triton
import triton.language as tl

from forerun.ops.cuda.kernels.batch import OUTPUT, field, soft_cap, stage
from forerun.ops.cuda.kernels.overlap import await_inputs


@triton.jit(do_not_specialize_on_alignment=["count"])
def norm(
    x: tl.tensor,
    weights: tl.tensor,  # [heads, width]
    bias: tl.tensor,  # None for an RMS norm
    out: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    stride: tl.constexpr,
    heads: tl.constexpr,  # vectors at the start of each row
    width: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    staged: tl.tensor = None,
) -> None:
    vectors = tl.load(count) * heads
    await_inputs()
    if tl.program_id(0) * height >= vectors:
        return
    vector = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    column = tl.arange(0, block)[None, :]
    mask = (vector < vectors) & (column < width)
    within = vector % heads * width + column
    values = tl.load(x + vector // heads * stride + within, mask, 0.0)
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values, 1)[:, None] / width, 0.0)
    values *= tl.div_rn(1.0, tl.sqrt_rn(tl.sum(values * values, 1) / width + eps))[:, None]
    values *= tl.load(weights + within, mask)
    if bias is not None:
        values += tl.load(bias + within, mask)
    tl.debug_barrier()  # in place, no thread may write before all have read
    tl.store(out + vector // heads * stride + within, values, mask)
    if staged is not None:
        stage(staged, vector, column, values, mask, width)


@triton.jit(do_not_specialize_on_alignment=["count"])
def map_rows(
    x: tl.tensor,
    out: tl.tensor,  # None, to stage alone
    count: tl.tensor,
    kind: tl.constexpr,  # copy, add, select, mix, cap, silu or gelu_tanh
    stride: tl.constexpr,
    width: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    staged: tl.tensor = None,
    each: tl.constexpr = 1,  # rows of x for each one that is counted
    first: tl.constexpr = 0,
    is_gated: tl.constexpr = False,
    bias: tl.tensor = None,
    cap: tl.tensor = None,
    table: tl.tensor = None,
    shares: tl.tensor = None,  # [rows, chosen]: the weights of the rows of x that mix into one
    chosen: tl.constexpr = 1,
) -> None:
    rows = tl.load(count) * each
    await_inputs()
    if tl.program_id(0) * height >= rows:
        return
    row = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    column = tl.program_id(1) * block + tl.arange(0, block)[None, :]
    mask = (row < rows) & (column < width)
    if kind == "mix":
        values = tl.load(out + row * width + column, mask)
        for rank in tl.static_range(chosen):
            visit = row * chosen + rank
            values += tl.load(x + visit * stride + column, mask) * tl.load(shares + visit, row < rows)
    elif kind == "select":
        values = tl.load(x + field(table, tl.minimum(row, rows - 1), OUTPUT) * stride + column, mask)
    else:
        values = tl.load(x + row * stride + first + column, mask)

    if bias is not None:
        values += tl.load(bias + column, column < width)
    if kind == "add":
        values += tl.load(out + row * width + column, mask)
    elif kind == "cap":
        values = soft_cap(values, cap)
    elif kind == "silu":
        values /= 1 + tl.exp(-values)
    elif kind == "gelu_tanh":
        values /= 1 + tl.exp((values + values * values * values * 0.044715) * -1.5957691216)
    if is_gated:
        values *= tl.load(x + row * stride + width + column, mask)

    if out is not None:
        tl.debug_barrier()
        tl.store(out + row * width + column, values, mask)
    if staged is not None:
        stage(staged, row, column, values, mask, width)


@triton.jit(do_not_specialize_on_alignment=["count"])
def convolve(
    x: tl.tensor,
    weights: tl.tensor,  # [taps, width]
    shifts: tl.tensor,  # [rows, taps, groups]
    out: tl.tensor,
    count: tl.tensor,
    taps: tl.constexpr,
    groups: tl.constexpr,
    period: tl.constexpr,  # rows of a block, within which the taps stay
    width: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
) -> None:
    rows = tl.load(count)
    await_inputs()
    if tl.program_id(0) * height >= rows:
        return
    row = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    column = tl.program_id(1) * block + tl.arange(0, block)[None, :]
    mask = (row < rows) & (column < width)
    values = tl.full((height, block), 0, tl.float32)
    for tap in tl.static_range(taps):
        shift = tl.load(shifts + (row * taps + tap) * groups + column // (width // groups), mask, 0.0)
        weight = tl.load(weights + tap * width + column, column < width, 0.0) + shift
        values += tl.load(x + (row - tap) * width + column, mask & (row % period >= tap), 0.0) * weight
    tl.store(out + row * width + column, values, mask)
