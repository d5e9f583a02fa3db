"""Searches a row of scores, in one program.

A pass over a whole vocabulary is slow, and a search takes dozens. So the row is first narrowed, in place, to the tokens
that can matter. Each lane of a block keeps its own, in their order, and the lanes are padded with minus infinity.

A `row` is the scores, their ids, their count in whole blocks, and whether each one's place is still its id.
"""

import triton
import triton.language as tl

STAGES = tl.constexpr(4)  # blocks that a pass reads ahead
_NO_TOKEN = tl.constexpr(2**30)
_ROUGH_BITS = tl.constexpr(18)  # of a float, that a lower bound needs


@triton.jit
def ids_of(row: tl.tuple, place: tl.tensor) -> tl.tensor:
    _, ids, _, is_whole = row
    return tl.where(is_whole, place, tl.load(ids + place, not is_whole, 0))


@triton.jit
def raised(best: tl.tensor, values: tl.tensor) -> tl.tensor:
    """NaN counts as infinity."""
    return tl.maximum(best, tl.where(values == values, values, float("inf")))


@triton.jit
def best_of_lanes(row: tl.tuple, block: tl.constexpr) -> tl.tensor:
    best = tl.full((block,), float("-inf"), tl.float32)
    for first in tl.range(0, row[2], block, num_stages=STAGES):
        best = raised(best, tl.load(row[0] + tl.multiple_of(first, block) + tl.arange(0, block)))
    return best


@triton.jit
def _ordinal(value: tl.tensor) -> tl.tensor:
    """An integer that sorts as the float does."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _from_ordinal(number: tl.tensor) -> tl.tensor:
    return tl.where(number < 0, number ^ 0x7FFFFFFF, number).to(tl.float32, bitcast=True)


@triton.jit
def bound_of_best(lanes: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A score that the best `count` tokens reach, since the best ones of that many lanes do."""
    ordinals = _ordinal(lanes)
    bound = tl.full((), -(2**31), tl.int32)
    bit = bound.to(tl.uint32, bitcast=True)
    for _ in range(_ROUGH_BITS):
        higher, bit = bound ^ bit.to(tl.int32, bitcast=True), bit >> 1
        bound = tl.where(tl.sum((ordinals >= higher).to(tl.int32), 0) >= count, higher, bound)
    return _from_ordinal(tl.maximum(bound, _ordinal(tl.full((), float("-inf"), tl.float32))))


@triton.jit
def narrowed(row: tl.tuple, bound: tl.tensor, block: tl.constexpr) -> tl.tuple:
    scores, ids, length, is_whole = row
    lane = tl.arange(0, block)
    ends = lane
    tl.debug_barrier()
    for first in tl.range(0, length, block, num_stages=STAGES):
        place = tl.multiple_of(first, block) + lane
        values, tokens = tl.load(scores + place), ids_of(row, place)
        stays = (values >= bound) & (values > float("-inf"))
        tl.store(scores + ends, values, stays)
        tl.store(ids + ends, tokens, stays)
        ends += tl.where(stays, block, 0)
    length = tl.max(ends - lane, 0)
    for first in range(0, length, block):
        tl.store(scores + first + lane, float("-inf"), first + lane >= ends)
    tl.debug_barrier()
    return scores, ids, length, is_whole & False


@triton.jit
def weight_from(row: tl.tuple, bar: tl.tensor, peak: tl.tensor, coldness: tl.tensor, block: tl.constexpr) -> tl.tensor:
    """Of the tokens at the bar or above it. With a coldness of 0, each weighs 1."""
    sums = tl.full((block,), 0, tl.float32)
    for first in tl.range(0, row[2], block, num_stages=STAGES):
        values = tl.load(row[0] + tl.multiple_of(first, block) + tl.arange(0, block))
        sums += tl.where((values >= bar) & (values > float("-inf")), tl.exp((values - peak) * coldness), 0.0)
    return tl.sum(sums, 0)


@triton.jit
def cutoff(
    row: tl.tuple,
    floor: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    needed: tl.tensor,
    block: tl.constexpr,
) -> tl.tensor:
    """The highest bar that keeps this much weight, by bisection. Tied tokens stay or go together."""
    enough, too_high = _ordinal(floor).to(tl.int64), _ordinal(peak).to(tl.int64) + 1
    while too_high - enough > 1:
        middle = enough + (too_high - enough) // 2
        keeps = weight_from(row, _from_ordinal(middle.to(tl.int32)), peak, coldness, block) >= needed
        enough = tl.where(keeps, middle, enough)
        too_high = tl.where(keeps, too_high, middle)
    return _from_ordinal(enough.to(tl.int32))


@triton.jit
def write_best(
    row: tl.tuple,
    record: tl.tensor,
    count: tl.tensor,
    room: tl.tensor,
    peak: tl.tensor,
    log_total: tl.tensor,
    block: tl.constexpr,
) -> tl.tensor:
    """Writes `room` ids, best first and -1 for none, and then their scores less the two shifts. Returns the first."""
    if (count > 2) & (row[2] > block):
        row = narrowed(row, bound_of_best(best_of_lanes(row, block), count), block)
    bar = tl.full((), float("inf"), tl.float32)
    after = -1
    pick = -1
    for rank in range(room):
        found = -1
        if rank < count:
            best = tl.full((block,), float("-inf"), tl.float32)
            ids = tl.full((block,), _NO_TOKEN, tl.int32)
            for first in tl.range(0, row[2], block, num_stages=STAGES):
                place = tl.multiple_of(first, block) + tl.arange(0, block)
                values, token = tl.load(row[0] + place), ids_of(row, place)
                wins = ((values < bar) | ((values == bar) & (token > after))) & (values > best)
                best = tl.where(wins, values, best)
                ids = tl.where(wins, token, ids)
            bar = tl.max(best, 0)
            after = tl.min(tl.where(best == bar, ids, _NO_TOKEN), 0)
            found = tl.where(after < _NO_TOKEN, after, -1)
        tl.store(record + rank, found)
        tl.store(record + room + rank, (bar - peak - log_total).to(tl.int32, bitcast=True))
        pick = tl.where(rank == 0, found, pick)
    return pick
