"""The sampling rule, the noise and the argmax, for each row of logits by itself, and the walk down a verified tree.

`choose` is compiled once for a vocabulary, whatever it is asked and wherever the row lies, so its sums have one order.
"""

import triton
import triton.language as tl

from forerun.ops.cuda.kernels.scores import (
    STAGES,
    best_of_lanes,
    bound_of_best,
    cutoff,
    ids_of,
    narrowed,
    raised,
    weight_from,
    write_best,
)

# The fields of a job. A list is given by its place in the same array. `forerun.sampling.Rule` describes the rule.
_ROW = tl.constexpr(0)
_TEMPERATURE = tl.constexpr(1)
_COLDNESS = tl.constexpr(2)  # 1 / temperature, but finite
_TOP_K = tl.constexpr(3)
_TOP_P = tl.constexpr(4)
_LEAST_MARGIN = tl.constexpr(5)  # under min-p
_KEY = tl.constexpr(6)  # two words
_POSITION = tl.constexpr(8)
_PENALTY = tl.constexpr(9)
_REPEATED = tl.constexpr(10)  # a place and a length
_OFFSETS = tl.constexpr(12)  # the place of the ids, that of the values, and their length
_ALLOWED = tl.constexpr(15)  # a place and a length
_RANKED = tl.constexpr(17)  # -1 leaves each token's weight in the scores
_SCORED = tl.constexpr(18)  # a token, -1 for none, or -2 for the pick
_LIKELIEST = tl.constexpr(19)
JOB = tl.constexpr(20)

MOST_WALKED = 1024  # nodes in a tree


@triton.jit
def _number(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def _mix(a: tl.tensor, b: tl.tensor, by: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    a += b
    return a, (b << by | b >> (32 - by)) ^ a


@triton.jit
def _gumbel(job: tl.tensor, token: tl.tensor) -> tl.tensor:
    """From Threefry-2x32 with 20 rounds (Salmon et al., 2011), of the token and the position."""
    key = tl.load(job + _KEY).to(tl.uint32, bitcast=True)
    next_key = tl.load(job + _KEY + 1).to(tl.uint32, bitcast=True)
    last_key = key ^ next_key ^ 0x1BD11BDA
    a = token.to(tl.uint32) + key
    b = tl.full(token.shape, 0, tl.uint32) + tl.load(job + _POSITION).to(tl.uint32) + next_key
    for injection in tl.static_range(1, 6):
        a, b = _mix(a, b, 13 if injection % 2 else 17)
        a, b = _mix(a, b, 15 if injection % 2 else 29)
        a, b = _mix(a, b, 26 if injection % 2 else 16)
        a, b = _mix(a, b, 6 if injection % 2 else 24)
        key, next_key, last_key = next_key, last_key, key
        a += key
        b += next_key + injection
    # A rare token wins when u is tiny, so u keeps 55 bits there and -log(1 - u) is taken with care.
    u = tl.minimum((a >> 1).to(tl.float32) * 2.0**-31 + (b >> 8 | 1).to(tl.float32) * 2.0**-55, 1 - 2.0**-24)
    s = u / (2 - u)
    square = s * s
    series = s * (2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9)))))
    return -tl.log(tl.where(u < 0.25, series, -tl.log(1 - u)))


@triton.jit
def _fill(
    scores: tl.tensor,
    logits: tl.tensor,
    allowed: tl.tensor,
    words: tl.tensor,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """Returns the best score of each lane."""
    best = tl.full((block,), float("-inf"), tl.float32)
    for first in tl.range(0, vocabulary, block, num_stages=STAGES):
        token = first + tl.arange(0, block)
        values = tl.where(token < vocabulary, tl.load(logits + token, token < vocabulary), float("-inf"))
        if words > 0:
            word = tl.load(allowed + token // 32, token // 32 < words, 0)
            values = tl.where(word >> token % 32 & 1 != 0, values, float("-inf"))
        tl.store(scores + token, values)
        best = raised(best, values)
    tl.debug_barrier()
    return best


@triton.jit
def _penalise(
    scores: tl.tensor, jobs: tl.tensor, job: tl.tensor, vocabulary: tl.constexpr, block: tl.constexpr
) -> None:
    count = tl.load(job + _REPEATED + 1)
    for first in range(0, count, block):
        index = first + tl.arange(0, block)
        token = tl.load(jobs + tl.load(job + _REPEATED) + index, index < count, vocabulary)
        values = tl.load(scores + token, token < vocabulary)
        penalty = _number(job + _PENALTY)
        tl.store(scores + token, tl.where(values > 0, values / penalty, values * penalty), token < vocabulary)
    tl.debug_barrier()
    count = tl.load(job + _OFFSETS + 2)
    for first in range(0, count, block):
        index = first + tl.arange(0, block)
        token = tl.load(jobs + tl.load(job + _OFFSETS) + index, index < count, vocabulary)
        offsets = tl.load(jobs + tl.load(job + _OFFSETS + 1) + index, index < count).to(tl.float32, bitcast=True)
        tl.store(scores + token, tl.load(scores + token, token < vocabulary) + offsets, token < vocabulary)
    tl.debug_barrier()


@triton.jit
def _prepare(
    row: tl.tuple,
    logits: tl.tensor,
    jobs: tl.tensor,
    job: tl.tensor,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """Writes the scores after the mask and the penalties, and returns the best of each lane."""
    lanes = _fill(row[0], logits, jobs + tl.load(job + _ALLOWED), tl.load(job + _ALLOWED + 1), vocabulary, block)
    if tl.load(job + _REPEATED + 1) + tl.load(job + _OFFSETS + 2) > 0:
        _penalise(row[0], jobs, job, vocabulary, block)
        lanes = best_of_lanes(row, block)
    return lanes


@triton.jit
def _filter(
    row: tl.tuple,
    job: tl.tensor,
    lanes: tl.tensor,
    peak: tl.tensor,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """The lowest score that top-k, top-p and min-p keep, and a row that has at least the tokens that reach it."""
    top_k, top_p, coldness = tl.load(job + _TOP_K), _number(job + _TOP_P), _number(job + _COLDNESS)
    least = peak + _number(job + _LEAST_MARGIN)
    floor, total = least, peak * 0
    if top_k > 0:
        floor = bound_of_best(lanes, top_k)
    elif top_p < 1:
        total = weight_from(row, total - float("inf"), peak, coldness, block)
        # All tokens below this together weigh half of what top-p leaves out, at most.
        floor = tl.maximum(peak + tl.log((1 - top_p) * total / (2 * vocabulary)) / coldness, least)
    if floor > float("-inf"):
        row = narrowed(row, floor, block)
    if top_k > 0:
        floor = cutoff(row, floor, peak, peak * 0, top_k.to(tl.float32), block)
        total = weight_from(row, floor, peak, coldness, block)
    if top_p < 1:
        floor = cutoff(row, floor, peak, coldness, top_p * total, block)
    return row, tl.maximum(floor, least)


@triton.jit(do_not_specialize=["stride", "most_ranked", "most_likeliest"], do_not_specialize_on_alignment=["logits"])
def choose(
    logits: tl.tensor,
    jobs: tl.tensor,
    scores: tl.tensor,  # [jobs, 2, the vocabulary in whole blocks]: scores, and their ids
    records: tl.tensor,
    stride: tl.tensor,
    most_ranked: tl.tensor,
    most_likeliest: tl.tensor,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> None:
    number = tl.program_id(0)
    job = jobs + number * JOB
    logits += tl.load(job + _ROW).to(tl.int64) * stride
    padded: tl.constexpr = (vocabulary + block - 1) // block * block
    scores += number.to(tl.int64) * (2 * padded)
    records += number * (2 * (most_ranked + most_likeliest) + 1)
    whole = scores, (scores + padded).to(tl.pointer_type(tl.int32)), number * 0 + padded, number >= 0
    row = whole
    zero = tl.full((), 0, tl.float32)
    ranked = tl.load(job + _RANKED)
    if ranked != 0:
        lanes = _prepare(whole, logits, jobs, job, vocabulary, block)
        peak = tl.max(lanes, 0)
        is_sound = tl.abs(peak) < float("inf")
        temperature = _number(job + _TEMPERATURE)
        floor = zero - float("inf")
        if is_sound & (temperature > 0):
            row, floor = _filter(whole, job, lanes, peak, vocabulary, block)
        tl.debug_barrier()
        if ranked < 0:
            _prepare(whole, logits, jobs, job, vocabulary, block)
            row = whole
        if (temperature > 0) | (ranked < 0):
            for first in range(0, row[2], block):
                place = tl.multiple_of(first, block) + tl.arange(0, block)
                values = tl.load(scores + place)
                margins = tl.where(is_sound & (values >= floor), values - peak, float("-inf"))
                if ranked < 0:
                    values = tl.exp(margins * _number(job + _COLDNESS))
                else:
                    values = margins + _gumbel(job, ids_of(row, place)) * temperature
                tl.store(scores + place, values)
            tl.debug_barrier()
        ranked = tl.where(is_sound, ranked, 0)
    pick = write_best(row, records, ranked, most_ranked, zero, zero, block)

    scored = tl.load(job + _SCORED)
    if scored != -1:
        tl.debug_barrier()
        highest = tl.max(_fill(scores, logits, jobs, number * 0, vocabulary, block), 0)
        log_total = tl.log(weight_from(whole, zero - float("inf"), highest, zero + 1, block))
        own = tl.load(logits + tl.where(scored < 0, tl.maximum(pick, 0), scored)) - highest - log_total
        records += 2 * most_ranked
        tl.store(records, own.to(tl.int32, bitcast=True))
        write_best(whole, records + 1, tl.load(job + _LIKELIEST), most_likeliest, highest, log_total, block)


@triton.jit(do_not_specialize=["width", "path_width"], do_not_specialize_on_alignment=["trees"])
def walk(
    trees: tl.tensor,  # for each: its root's job, its count of nodes, and the place of their parents and then tokens
    records: tl.tensor,
    paths: tl.tensor,  # for each tree: how many steps it took, and then the record of each
    width: tl.tensor,
    path_width: tl.tensor,
    block: tl.constexpr,
) -> None:
    tree = trees + 3 * tl.program_id(0)
    paths += tl.program_id(0) * path_width
    count = tl.load(tree + 1)
    nodes = tl.arange(0, block)
    parents = tl.load(trees + tl.load(tree + 2) + nodes, nodes < count, -2)
    tokens = tl.load(trees + tl.load(tree + 2) + count + nodes, nodes < count, -2)
    node = -1
    steps = 0
    while node < block:
        record = records + (tl.load(tree) + node + 1) * width
        tl.store(paths + 1 + steps * width + nodes, tl.load(record + nodes, nodes < width), nodes < width)
        node = tl.min(tl.where((parents == node) & (tokens == tl.load(record)), nodes, block), 0)
        steps += 1
    tl.store(paths, steps)
