"""Tree attention over the paged cache.

A row reads its keys in blocks of positions, wherever they are stored, and block b always goes to split b % splits.
So a node gets the bits that it would get if its path were decoded one token at a time. The rows of a tile read a
block once if it is in the trunk of all of them, and otherwise take turns at the same code.
"""

import triton
import triton.language as tl

from forerun.ops.cuda.kernels.batch import BRANCH, END, PAGE_SLOTS, PAGES, POSITION, SLOT, TRUNK, field, soft_cap, stage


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
    row = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    column = tl.arange(0, block)[None, :]
    position = field(table, tl.minimum(row, rows - 1), POSITION)
    angles = position.to(tl.float32) * tl.load(frequencies + column, column < half, 0.0)
    mask = (row < rows) & (column < half)
    tl.store(out + row * (2 * half) + column, tl.cos(angles) * scale, mask)
    tl.store(out + row * (2 * half) + half + column, tl.sin(angles) * scale, mask)


@triton.jit
def _place(
    slot: tl.tensor, head: tl.tensor, layers: tl.constexpr, kv_heads: tl.constexpr, dim: tl.constexpr
) -> tl.tensor:
    """Of a slot in one layer's part of the cache. Heads of values follow those of keys."""
    return (((slot // PAGE_SLOTS).to(tl.int64) * (layers * 2 * kv_heads) + head) * PAGE_SLOTS + slot % PAGE_SLOTS) * dim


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
        place = _place(field(table, row, SLOT), head, layers, kv_heads, dim)
        tl.store(cache + place + column, values.to(cache.dtype.element_ty), mask & (head >= 0))


@triton.jit
def _times(x: tl.tensor, cached: tl.tensor) -> tl.tensor:
    """float32 by the cache's type. For float16 it takes x in two parts, which keeps 22 of its bits."""
    high = x.to(cached.dtype)
    result = tl.dot(high, cached, input_precision="ieee")
    if cached.dtype == tl.float16:
        rest = tl.dot((x - high.to(tl.float32)).to(tl.float16), cached)
        result += tl.where(rest == rest, rest, 0.0)  # 0 * inf; a real fault shows in the first part
    return result


@triton.jit(do_not_specialize=["window"])
def attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    weighted: tl.tensor,  # [rows, heads, splits, dim]
    softmaxes: tl.tensor,  # [rows, heads, splits, 2]: the highest score, and the sum of the weights
    scale: tl.tensor,
    window: tl.tensor,
    cap: tl.tensor,
    causal: tl.constexpr,
    layers: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    splits: tl.constexpr,
    height: tl.constexpr,
    members: tl.constexpr,
    block: tl.constexpr,
    keys: tl.constexpr,
) -> None:
    rows = tl.load(table)
    first_row = tl.program_id(0) * height
    if first_row >= rows:
        return
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    query = tl.arange(0, height * members)
    is_query = (first_row + query // members < rows) & (query % members < group)
    row = tl.minimum(first_row + query // members, rows - 1)
    head = kv_head * group + tl.minimum(query % members, group - 1)
    column = tl.arange(0, block)[None, :]
    length = field(table, row, POSITION) + 1
    oldest = tl.where(window > 0, tl.maximum(length - window, 0), 0)
    if not causal:
        length = field(table, row, END)
    texts = field(table, row, PAGES)
    shared = tl.where(tl.min(texts, 0) == tl.max(texts, 0), tl.min(field(table, row, TRUNK), 0), 0)
    queries = tl.load(qkv + (row * ((group + 2) * kv_heads) + head)[:, None] * dim + column, column < dim, 0.0)

    peak = tl.full((height * members,), float("-inf"), tl.float32)
    total = tl.full((height * members,), 0, tl.float32)
    sums = tl.full((height * members, block), 0, tl.float32)
    begin = (tl.min(oldest, 0) // (keys * splits) * splits + split) * keys
    for start in range(begin, tl.max(length, 0), keys * splits):
        position = start + tl.arange(0, keys)
        is_shared = start + keys <= shared
        for reader in range(first_row, tl.where(is_shared, first_row + 1, tl.minimum(first_row + height, rows))):
            last = field(table, reader, POSITION) if causal else field(table, reader, END) - 1
            if start <= last:
                trunk = field(table, reader, TRUNK if causal else END)
                exists = position <= last
                page = tl.load(table + field(table, reader, PAGES) + position // PAGE_SLOTS, position < trunk, 0)
                node = tl.load(table + field(table, reader, BRANCH) + position - trunk, exists & (position >= trunk), 0)
                slot = tl.where(position < trunk, page * PAGE_SLOTS + position % PAGE_SLOTS, node)
                found = cache + _place(slot, kv_head, layers, kv_heads, dim)[:, None] + column
                mask = exists[:, None] & (column < dim)
                key = tl.load(found, mask, 0.0)
                value = tl.load(found + kv_heads * PAGE_SLOTS * dim, mask, 0.0)

                scores = _times(queries, tl.trans(key)) * scale
                if cap > 0:
                    scores = soft_cap(scores, cap)
                scores = tl.where(exists[None, :] & (position[None, :] >= oldest[:, None]), scores, float("-inf"))
                higher = tl.maximum(peak, tl.max(scores, 1))
                weights = tl.exp(scores - higher[:, None])
                fade = tl.exp(peak - higher)
                reads = (is_shared | (row == reader)) & (start + keys > oldest)
                peak = tl.where(reads, higher, peak)
                total = tl.where(reads, total * fade + tl.sum(weights, 1), total)
                sums = tl.where(reads[:, None], sums * fade[:, None] + _times(weights, value), sums)

    part = (row.to(tl.int64) * (kv_heads * group) + head) * splits + split
    tl.store(softmaxes + 2 * part, peak, is_query)
    tl.store(softmaxes + 2 * part + 1, total, is_query)
    tl.store(weighted + part[:, None] * dim + column, sums, (is_query & (total != 0))[:, None] & (column < dim))


@triton.jit
def combine(
    weighted: tl.tensor,
    softmaxes: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    heads: tl.constexpr,
    dim: tl.constexpr,
    splits: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    staged: tl.tensor = None,
) -> None:
    vectors = tl.load(table) * heads
    if tl.program_id(0) * height >= vectors:
        return
    vector = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    column = tl.arange(0, block)[None, :]
    mask = (vector < vectors) & (column < dim)
    first = tl.minimum(vector, vectors - 1) * splits
    peak = tl.load(softmaxes + 2 * first)
    for split in tl.static_range(1, splits):
        peak = tl.maximum(peak, tl.load(softmaxes + 2 * (first + split)))
    total = tl.full((height, 1), 0, tl.float32)
    sums = tl.full((height, block), 0, tl.float32)
    for split in tl.static_range(splits):
        fade = tl.exp(tl.load(softmaxes + 2 * (first + split)) - peak)
        share = tl.load(softmaxes + 2 * (first + split) + 1)
        total += share * fade
        sums += tl.load(weighted + (first + split) * dim + column, mask & (share != 0), 0.0) * fade
    values = tl.div_rn(sums, tl.broadcast_to(total, (height, block)))
    tl.store(out + vector * dim + column, values, mask)
    if staged is not None:
        stage(staged, vector // heads, vector % heads * dim + column, values, mask, heads * dim)
