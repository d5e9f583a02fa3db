"""The sampling rule, the noise and the argmax, for each row of logits by itself, and the walk down a verified tree.

`choose` is compiled once for a vocabulary, whatever it is asked and wherever the row lies, so its sums have one order.
"""

import triton
import triton.language as tl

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
_NO_TOKEN = tl.constexpr(2**30)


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
) -> None:
    for first in range(0, vocabulary, block):
        token = first + tl.arange(0, block)
        word = tl.where(words > 0, tl.load(allowed + token // 32, token // 32 < words, 0), -1)
        tl.store(
            scores + token, tl.load(logits + token, (token < vocabulary) & (word >> token % 32 & 1 != 0), float("-inf"))
        )
    tl.debug_barrier()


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
def _peak(scores: tl.tensor, vocabulary: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    """The highest score. NaN counts as infinity."""
    best = tl.full((block,), float("-inf"), tl.float32)
    for first in range(0, vocabulary, block):
        values = tl.load(scores + first + tl.arange(0, block))
        best = tl.maximum(best, tl.where(values == values, values, float("inf")))
    return tl.max(best, 0)


@triton.jit
def _weight_from(
    scores: tl.tensor,
    bar: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """Of the tokens at the bar or above it. With a coldness of 0, each weighs 1."""
    sums = tl.full((block,), 0, tl.float32)
    for first in range(0, vocabulary, block):
        values = tl.load(scores + first + tl.arange(0, block))
        sums += tl.where((values >= bar) & (values > float("-inf")), tl.exp((values - peak) * coldness), 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _flip_negative(bits: tl.tensor) -> tl.tensor:
    """Between floats and integers that sort like them."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _cutoff(
    scores: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    needed: tl.tensor,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """The highest bar that keeps this much weight, by bisection. Tied tokens stay or go together."""
    enough = _flip_negative(floor.to(tl.int32, bitcast=True)).to(tl.int64)
    too_high = _flip_negative(peak.to(tl.int32, bitcast=True)).to(tl.int64) + 1
    while too_high - enough > 1:
        middle = enough + (too_high - enough) // 2
        bar = _flip_negative(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        keeps = _weight_from(scores, bar, peak, coldness, vocabulary, block) >= needed
        enough = tl.where(keeps, middle, enough)
        too_high = tl.where(keeps, too_high, middle)
    return _flip_negative(enough.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _floor(
    scores: tl.tensor, job: tl.tensor, peak: tl.tensor, vocabulary: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    """The lowest score that top-k, top-p and min-p keep."""
    floor = tl.full((), float("-inf"), tl.float32)
    top_k = tl.load(job + _TOP_K)
    if top_k > 0:
        floor = _cutoff(scores, floor, peak, peak * 0, top_k.to(tl.float32), vocabulary, block)
    top_p = _number(job + _TOP_P)
    if top_p < 1:
        coldness = _number(job + _COLDNESS)
        needed = top_p * _weight_from(scores, floor, peak, coldness, vocabulary, block)
        floor = _cutoff(scores, floor, peak, coldness, needed, vocabulary, block)
    return tl.maximum(floor, peak + _number(job + _LEAST_MARGIN))


@triton.jit
def _top(
    scores: tl.tensor,
    record: tl.tensor,
    count: tl.tensor,
    room: tl.tensor,
    peak: tl.tensor,
    log_total: tl.tensor,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """Writes `room` ids, best first and -1 for none, and then their scores less the two shifts. Returns the first."""
    bar = tl.full((), float("inf"), tl.float32)
    after = -1
    pick = -1
    for place in range(room):
        found = -1
        if place < count:
            best = tl.full((block,), float("-inf"), tl.float32)
            ids = tl.full((block,), _NO_TOKEN, tl.int32)
            for first in range(0, vocabulary, block):
                token = first + tl.arange(0, block)
                values = tl.load(scores + token)
                wins = ((values < bar) | ((values == bar) & (token > after))) & (values > best)
                best = tl.where(wins, values, best)
                ids = tl.where(wins, token, ids)
            bar = tl.max(best, 0)
            after = tl.min(tl.where(best == bar, ids, _NO_TOKEN), 0)
            found = tl.where(after < _NO_TOKEN, after, -1)
        tl.store(record + place, found)
        tl.store(record + room + place, (bar - peak - log_total).to(tl.int32, bitcast=True))
        pick = tl.where(place == 0, found, pick)
    return pick


@triton.jit(do_not_specialize=["stride", "most_ranked", "most_likeliest"], do_not_specialize_on_alignment=["logits"])
def choose(
    logits: tl.tensor,
    jobs: tl.tensor,
    scores: tl.tensor,  # [jobs, the vocabulary in whole blocks]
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
    scores += number.to(tl.int64) * ((vocabulary + block - 1) // block * block)
    records += number * (2 * (most_ranked + most_likeliest) + 1)
    zero = tl.full((), 0, tl.float32)
    ranked = tl.load(job + _RANKED)
    if ranked != 0:
        _fill(scores, logits, jobs + tl.load(job + _ALLOWED), tl.load(job + _ALLOWED + 1), vocabulary, block)
        _penalise(scores, jobs, job, vocabulary, block)
        peak = _peak(scores, vocabulary, block)
        is_sound = tl.abs(peak) < float("inf")
        temperature = _number(job + _TEMPERATURE)
        floor = tl.full((), float("-inf"), tl.float32)
        if is_sound & (temperature > 0):
            floor = _floor(scores, job, peak, vocabulary, block)
        if (temperature > 0) | (ranked < 0):
            tl.debug_barrier()
            for first in range(0, vocabulary, block):
                token = first + tl.arange(0, block)
                values = tl.load(scores + token)
                margins = tl.where(is_sound & (values >= floor), values - peak, float("-inf"))
                if ranked < 0:
                    values = tl.exp(margins * _number(job + _COLDNESS))
                else:
                    values = margins + _gumbel(job, token) * temperature
                tl.store(scores + token, values)
            tl.debug_barrier()
        ranked = tl.where(is_sound, ranked, 0)
    pick = _top(scores, records, ranked, most_ranked, zero, zero, vocabulary, block)

    scored = tl.load(job + _SCORED)
    if scored != -1:
        tl.debug_barrier()
        _fill(scores, logits, jobs, number * 0, vocabulary, block)
        highest = _peak(scores, vocabulary, block)
        log_total = tl.log(_weight_from(scores, zero - float("inf"), highest, zero + 1, vocabulary, block))
        own = tl.load(logits + tl.where(scored < 0, tl.maximum(pick, 0), scored)) - highest - log_total
        records += 2 * most_ranked
        tl.store(records, own.to(tl.int32, bitcast=True))
        _top(scores, records + 1, tl.load(job + _LIKELIEST), most_likeliest, highest, log_total, vocabulary, block)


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
