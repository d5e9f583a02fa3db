"""Reads the table of a pass, and writes what the next product reads."""

import triton
import triton.language as tl

from forerun.ops import base
from forerun.ops.cuda import table as layout

PAGE_SLOTS = tl.constexpr(base.PAGE_SLOTS)
TILE_INPUTS = tl.constexpr(128)  # a product's inputs are padded to a multiple of this
_RECORD = tl.constexpr(layout.RECORD)

BODY_TILES = tl.constexpr(2)  # in the head: their count, and where in the table their first rows are
TAIL_TILES = tl.constexpr(4)

TOKEN = tl.constexpr(0)
POSITION = tl.constexpr(1)
TRUNK = tl.constexpr(2)  # the row sees this many slots from the first on, and then its branch
SLOT = tl.constexpr(3)  # its own, in the pool
PAGES = tl.constexpr(4)  # where in the table its sequence's pages are
BRANCH = tl.constexpr(5)  # and the pool slots of its branch
OUTPUT = tl.constexpr(6)  # in the n-th record, the n-th row that wants logits
END = tl.constexpr(7)  # the slots up to the end of its span


@triton.jit
def field(table: tl.tensor, row: tl.tensor, which: tl.constexpr) -> tl.tensor:
    return tl.load(table + _RECORD * (row + 1) + which)


@triton.jit
def place_in_cache(
    slot: tl.tensor, head: tl.tensor, layers: tl.constexpr, kv_heads: tl.constexpr, dim: tl.constexpr
) -> tl.tensor:
    """Of a slot in one layer's part of the cache. Heads of values follow those of keys."""
    return (((slot // PAGE_SLOTS).to(tl.int64) * (layers * 2 * kv_heads) + head) * PAGE_SLOTS + slot % PAGE_SLOTS) * dim


@triton.jit
def stage(
    staged: tl.tensor, row: tl.tensor, column: tl.tensor, values: tl.tensor, mask: tl.tensor, width: tl.constexpr
) -> None:
    padded: tl.constexpr = (width + TILE_INPUTS - 1) // TILE_INPUTS * TILE_INPUTS
    tl.store(staged + row * padded + column, values.to(staged.dtype.element_ty), mask)


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return cap - 2 * cap / (tl.exp(x * (2 / cap)) + 1)
