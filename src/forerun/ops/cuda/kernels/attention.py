"""Tree attention over the paged cache.

A row's keys are its tail, which is the last 33 to 64, and the body before that. The rows of a tree or a prompt have one
body, or the start of one, so a tile of them reads it once. A node's tail holds its branch, and is read for it alone.

The body is read in blocks of positions, wherever those are stored, and block b goes to split b % splits. The splits are
merged in order, and then the tail. So a node gets the bits that it would get if its path were decoded token by token.
Every sum over keys is a matrix product, whose order does not depend on a row's place in its tile.
"""

import triton
import triton.language as tl

from forerun.ops.cuda import table as layout
from forerun.ops.cuda.kernels.batch import (
    BODY_TILES,
    BRANCH,
    END,
    PAGE_SLOTS,
    PAGES,
    POSITION,
    TAIL_TILES,
    TRUNK,
    field,
    place_in_cache,
    soft_cap,
    stage,
)
from forerun.ops.cuda.kernels.overlap import await_inputs

_TAIL_STEP = tl.constexpr(layout.TAIL_STEP)
_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e30)  # the peak of no scores. It is finite, so that merging nothing changes no bit
_LEAST_COLUMNS = tl.constexpr(16)  # of a matrix product


@triton.jit
def _tile(
    table: tl.tensor,
    tile: tl.tensor,
    kv_head: tl.tensor,
    window: tl.tensor,
    causal: tl.constexpr,
    group: tl.constexpr,
    height: tl.constexpr,
    members: tl.constexpr,
) -> tl.tuple:
    """For each query: whether it is real, its row and head, and where its keys, its tail and its future start."""
    query = tl.arange(0, height * members)
    row = tl.load(tile) + query // members
    is_query = (row < tl.load(tile + 1)) & (query % members < group)
    row = tl.minimum(row, tl.load(tile + 1) - 1)
    length = field(table, row, POSITION) + 1
    oldest = tl.where(window > 0, tl.maximum(length - window, 0), 0)
    if not causal:
        length = field(table, row, END)
    tail = tl.maximum((length - 1) // _TAIL_STEP - 1, 0) * _TAIL_STEP
    return is_query, row, kv_head * group + tl.minimum(query % members, group - 1), oldest, tail, length


@triton.jit
def _queries(
    qkv: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
) -> tl.tensor:
    return tl.load(qkv + (row * ((group + 2) * kv_heads) + head)[:, None] * dim + column, column < dim, 0.0)


@triton.jit
def _view(table: tl.tensor, tile: tl.tensor, row: tl.tensor, causal: tl.constexpr) -> tl.tuple:
    """Where a tile's keys are. Only a tile of one row reaches into a branch."""
    first = tl.load(tile)
    trunk = tl.max(field(table, row, TRUNK if causal else END), 0)
    return field(table, first, PAGES), trunk, field(table, first, BRANCH)


@triton.jit
def _nothing(queries: tl.constexpr, block: tl.constexpr) -> tl.tuple:
    """A softmax so far is its highest score, the sum of its weights, and its weighted values."""
    zeros = tl.full((queries, block), 0, tl.float32)
    return tl.full((queries,), _LOWEST, tl.float32), tl.full((queries,), 0, tl.float32), zeros


@triton.jit
def _merge(one: tl.tuple, other: tl.tuple) -> tl.tuple:
    peak = tl.maximum(one[0], other[0])
    first, second = tl.exp2(one[0] - peak), tl.exp2(other[0] - peak)
    return peak, one[1] * first + other[1] * second, one[2] * first[:, None] + other[2] * second[:, None]


@triton.jit
def _pages(pages: tl.tensor, start: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tuple:
    """The two of a block. One that nobody sees may hold anything, so the nearest that is seen stands in for it."""
    first, last = tl.minimum(lowest, highest - 1) // PAGE_SLOTS, (highest - 1) // PAGE_SLOTS
    page = start // PAGE_SLOTS
    one, other = tl.minimum(tl.maximum(page, first), last), tl.minimum(tl.maximum(page + 1, first), last)
    return tl.load(pages + one), tl.load(pages + other)


@triton.jit
def _softmax(
    queries: tl.tensor,
    cache: tl.tensor,  # at the keys of their head
    table: tl.tensor,
    view: tl.tuple,
    begin: tl.tensor,
    oldest: tl.tensor,  # for each query
    end: tl.tensor,  # for each query
    scale: tl.tensor,
    cap: tl.constexpr,
    layers: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    keys: tl.constexpr,
    stride: tl.constexpr,
    stages: tl.constexpr,
    whole_pages: tl.constexpr,  # of the trunk, which take less work to find
) -> tl.tuple:
    """Over a block of keys from `begin` on, and one after each `stride`."""
    tl.static_assert(keys <= 2 * PAGE_SLOTS)
    pages, trunk, branch = view
    lowest, highest = tl.min(oldest, 0), tl.max(end, 0)
    all_from, all_until = tl.max(oldest, 0), tl.min(end, 0)
    key_number, column = tl.arange(0, keys), tl.arange(0, queries.shape[1])[None, :]
    peak, _, sums = _nothing(queries.shape[0], queries.shape[1])
    totals = tl.full((queries.shape[0], _LEAST_COLUMNS), 0, tl.float32)
    ones = tl.full((keys, _LEAST_COLUMNS), 1, queries.dtype)
    if whole_pages:
        page, next_page = _pages(table + pages, begin, lowest, highest)
    for start in tl.range(begin, tl.where(lowest < highest, highest, 0), stride, num_stages=stages):
        position = start + key_number
        if whole_pages:
            first = place_in_cache((page - start // PAGE_SLOTS) * PAGE_SLOTS + start, 0, layers, kv_heads, dim)
            second = place_in_cache(next_page * PAGE_SLOTS, 0, layers, kv_heads, dim) - PAGE_SLOTS * dim
            place, mask = tl.where(key_number < PAGE_SLOTS, first, second) + key_number * dim, column < dim
            page, next_page = _pages(table + pages, start + stride, lowest, highest)
        else:
            exists = (position >= lowest) & (position < highest)
            entry = tl.where(position < trunk, pages + position // PAGE_SLOTS, branch + position - trunk)
            entry = tl.load(table + entry, exists, 0)
            slot = tl.where(position < trunk, entry * PAGE_SLOTS + position % PAGE_SLOTS, entry)
            place, mask = place_in_cache(slot, 0, layers, kv_heads, dim), exists[:, None] & (column < dim)
        key = tl.load(cache + place[:, None] + column, mask, 0.0)
        value = tl.load(cache + place[:, None] + column + kv_heads * PAGE_SLOTS * dim, mask, 0.0)

        scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
        scores = soft_cap(scores * scale, cap) * _LOG2_E if cap > 0 else scores * (scale * _LOG2_E)
        if (start < all_from) | (start + keys > all_until):
            is_seen = (position[None, :] >= oldest[:, None]) & (position[None, :] < end[:, None])
            scores = tl.where(is_seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None]).to(queries.dtype)
        fade = tl.exp2(peak - higher)[:, None]
        totals = tl.dot(weights, ones, totals * fade, input_precision="ieee")
        sums = tl.dot(weights, value, sums * fade, input_precision="ieee")
        peak = higher
    return peak, tl.max(totals, 1), sums


@triton.jit(do_not_specialize=["window"])
def attend_to_bodies(
    qkv: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    weighted: tl.tensor,  # [rows, heads, parts, dim]
    softmaxes: tl.tensor,  # [rows, heads, parts, 2]: the highest score, and the sum of the weights
    scale: tl.tensor,
    window: tl.tensor,
    cap: tl.constexpr,
    causal: tl.constexpr,
    layers: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    splits: tl.constexpr,
    parts: tl.constexpr,  # one for each split, or 1 where a program takes them all in turn
    height: tl.constexpr,
    members: tl.constexpr,
    block: tl.constexpr,
    keys: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    kv_head, part = tl.program_id(1), tl.program_id(2)
    cache += kv_head * (PAGE_SLOTS * dim)
    column = tl.arange(0, block)[None, :]
    for number in range(tl.program_id(0), tl.load(table + BODY_TILES), tl.num_programs(0)):
        tile = table + tl.load(table + BODY_TILES + 1) + number
        is_query, row, head, oldest, tail, _ = _tile(table, tile, kv_head, window, causal, group, height, members)
        used = tl.minimum(tl.cdiv(tl.max(tail, 0), keys), splits)
        if part < used:
            view = _view(table, tile, row, causal)
            await_inputs()
            queries = _queries(qkv, row, head, column, kv_heads, group, dim).to(cache.dtype.element_ty)
            first_block = tl.min(oldest, 0) // keys
            merged = _nothing(height * members, block)
            for split in range(part, used if parts == 1 else part + 1):
                begin = (tl.cdiv(first_block - split, splits) * splits + split) * keys
                given = queries, cache, table, view, begin, oldest, tail, scale
                if tl.max(tail, 0) <= view[1]:
                    own = _softmax(*given, cap, layers, kv_heads, dim, keys, keys * splits, stages, True)
                else:
                    own = _softmax(*given, cap, layers, kv_heads, dim, keys, keys * splits, 1, False)
                merged = _merge(merged, own) if parts == 1 else own
            place = (row.to(tl.int64) * (kv_heads * group) + head) * parts + part
            tl.store(softmaxes + 2 * place, merged[0], is_query)
            tl.store(softmaxes + 2 * place + 1, merged[1], is_query)
            tl.store(weighted + place[:, None] * dim + column, merged[2], is_query[:, None] & (column < dim))
    await_inputs()  # a short text has no body


@triton.jit(do_not_specialize=["window"])
def attend_to_tails(
    qkv: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    weighted: tl.tensor,
    softmaxes: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    cap: tl.constexpr,
    causal: tl.constexpr,
    layers: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    parts: tl.constexpr,
    height: tl.constexpr,
    members: tl.constexpr,
    block: tl.constexpr,
    keys: tl.constexpr,
    staged: tl.tensor = None,
) -> None:
    kv_head = tl.program_id(1)
    cache += kv_head * (PAGE_SLOTS * dim)
    column = tl.arange(0, block)[None, :]
    for number in range(tl.program_id(0), tl.load(table + TAIL_TILES), tl.num_programs(0)):
        tile = table + tl.load(table + TAIL_TILES + 1) + number
        is_query, row, head, oldest, tail, length = _tile(table, tile, kv_head, window, causal, group, height, members)
        begin = tl.max(tail, 0)  # which all rows of the tile share
        view = _view(table, tile, row, causal)
        await_inputs()
        queries = _queries(qkv, row, head, column, kv_heads, group, dim).to(cache.dtype.element_ty)
        given = queries, cache, table, view, begin, oldest, length, scale
        own = _softmax(*given, cap, layers, kv_heads, dim, keys, keys, 1, False)

        mask = is_query[:, None] & (column < dim)
        vector = row.to(tl.int64) * (kv_heads * group) + head
        merged = _nothing(height * members, block)
        for part in range(tl.minimum(tl.cdiv(begin, keys), parts)):
            place = vector * parts + part
            sums = tl.load(weighted + place[:, None] * dim + column, mask, 0.0)
            merged = _merge(merged, (tl.load(softmaxes + 2 * place), tl.load(softmaxes + 2 * place + 1), sums))
        _, total, sums = _merge(merged, own)
        values = sums * tl.div_rn(1.0, total)[:, None]
        tl.store(out + vector[:, None] * dim + column, values, mask)
        if staged is not None:
            stage(staged, row[:, None], head[:, None] * dim + column, values, mask, kv_heads * group * dim)
