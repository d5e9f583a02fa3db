"""Sends each row to its experts. An expert's load has no limit, so the other rows change nothing."""

import triton
import triton.language as tl

from forerun.ops.cuda.kernels.overlap import await_inputs

_VISITS = tl.constexpr(256)  # scanned at a time


@triton.jit(do_not_specialize_on_alignment=["count"])
def route(
    logits: tl.tensor,
    choices: tl.tensor,  # [rows, chosen]
    shares: tl.tensor,  # the same; NaN if the logits are not finite, so that the fault shows
    count: tl.tensor,
    experts: tl.constexpr,
    chosen: tl.constexpr,
    normalises: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    expert = tl.arange(0, block)[None, :]
    is_row = row < tl.load(count)
    values = tl.load(logits + row * experts + expert, is_row & (expert < experts), float("-inf"))
    odds = tl.exp(values - tl.max(values, 1)[:, None])
    values = tl.where(values == values, values, float("-inf"))
    ranks = tl.full((height, block), chosen, tl.int32)
    for rank in tl.static_range(chosen):
        is_open = (ranks == chosen) & (expert < experts)
        best = tl.max(tl.where(is_open, values, float("-inf")), 1)[:, None]
        ranks = tl.where(expert == tl.min(tl.where(is_open & (values == best), expert, block), 1)[:, None], rank, ranks)
    total = tl.sum(odds, 1)[:, None]
    if normalises:
        total = tl.sum(tl.where(ranks < chosen, odds, 0.0), 1)[:, None] + total * 0
    tl.store(choices + row * chosen + ranks, tl.broadcast_to(expert, (height, block)), is_row & (ranks < chosen))
    tl.store(shares + row * chosen + ranks, odds / total, is_row & (ranks < chosen))


@triton.jit(do_not_specialize_on_alignment=["count"])
def gather(
    choices: tl.tensor,
    visits: tl.tensor,  # [experts, capacity]
    loads: tl.tensor,  # [experts]
    count: tl.tensor,
    chosen: tl.constexpr,
    capacity: tl.constexpr,
) -> None:
    await_inputs()
    expert = tl.program_id(0)
    total = tl.load(count) * chosen
    load = 0
    for first in range(0, total, _VISITS):
        visit = first + tl.arange(0, _VISITS)
        is_ours = tl.load(choices + visit, visit < total, -1) == expert
        tl.store(visits + expert * capacity + load + tl.cumsum(is_ours.to(tl.int32), 0) - 1, visit, is_ours)
        load += tl.sum(is_ours.to(tl.int32), 0)
    tl.store(loads + expert, load)
