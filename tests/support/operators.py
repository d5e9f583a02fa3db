"""Runs one operator at a time."""

import math

import torch

from forerun.ops import PAGE_SLOTS, Span, open_backend
from forerun.ops.arrays import to_torch

from support.devices import OnTensors


def opened(device="auto", threads=None):
    return OnTensors(open_backend(device, threads))


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def flat(rows, start=0):
    return [Span([0] * rows, start, [0] * ((start + rows) // PAGE_SLOTS + 1))]


def apply(backend, record, width, spans):
    """The output starts as NaN, and has a spare row, so that a missed write or a stray one shows."""
    out = torch.full((sum(len(span.tokens) for span in spans) + 1, width), math.nan)
    program = backend.program()
    record(program, out)
    program.run(spans)
    assert out[-1].isnan().all()
    return out[:-1]


def same_bits(a, b):
    return torch.equal(*(to_torch(x).contiguous().view(torch.int32) for x in (a, b)))
