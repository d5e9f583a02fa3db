"""All that changes from pass to pass, as one array of int32. Kernels read it, so a graph can replay any batch.

It holds a head with the counts, a record for each row, each span's pages and each node's branch, and then the first row
of each of attention's tiles. kernels/batch.py names the fields.
"""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.ops.base import PAGE_SLOTS, Span
from forerun.tree import ROOT

RECORD = 8  # numbers in the head, and for each row
TAIL_STEP = 32  # a row's tail starts at a multiple of this, and is longer


def bucket(rows: int) -> int:
    """The rows that a pass is launched for. Those beyond its own are padding: our kernels leave them alone."""
    return rows and 1 << (rows - 1).bit_length()


class Table(NamedTuple):
    numbers: list[int]
    rows: int
    outputs: int
    last_page: int
    last_token: int


class _Tiles:
    """Cuts the rows into runs of at most `height` that have the same key. A row whose key is None stands alone."""

    def __init__(self, height: int) -> None:
        self.starts: list[int] = []
        self._height = height
        self._key: object = None

    def add(self, row: int, key: object) -> None:
        if key is None or key != self._key or row - self.starts[-1] == self._height:
            self.starts.append(row)
            self._key = key


def tabulate(spans: Sequence[Span], body_height: int = 1, tail_height: int = 1) -> Table:
    """A kernel checks nothing, so a span that would lead one astray is refused here.

    A tile weighs the keys that a row does not see by zero. Those may be a prompt's, and never a draft token's, whose
    value could be infinite.
    """
    rows = sum(len(span.tokens) for span in spans)
    records: list[int] = [0] * RECORD
    lists: list[int] = []
    outputs: list[int] = []
    first_list, last_page, last_token = RECORD * (1 + rows), 0, 0
    bodies, tails, row = _Tiles(body_height), _Tiles(tail_height), 0
    for span in spans:
        end = span.start + len(span.tokens)
        pages = span.pages[: -(-end // PAGE_SLOTS)]
        _check(span, end, pages)
        last_page, last_token = max(last_page, *pages), max(last_token, *span.tokens)
        pages_at = first_list + len(lists)
        lists += pages
        trunk, masks = end - len(span.parents), _sights(span, end)
        for slot, token in enumerate(span.tokens, span.start):
            seen, branch = (slot + 1, []) if slot < trunk else masks[slot - trunk]
            position, branch_at = seen + len(branch) - 1, first_list + len(lists)
            records += (token, position, seen, _in_pool(pages, slot), pages_at, branch_at, 0, end)
            lists += branch
            tail = (position // TAIL_STEP - 1) * TAIL_STEP
            bodies.add(row, (pages_at, max(tail, trunk)) if tail <= seen else None)
            tails.add(row, (pages_at, tail) if slot < trunk else None)
            row += 1
        outputs += range(row - span.outputs, row)
    head = [rows, len(outputs)]
    for tiles in (bodies, tails):
        head += len(tiles.starts), first_list + len(lists)
        lists += *tiles.starts, rows
    records[: len(head)] = head
    records[RECORD + 6 : RECORD * (1 + len(outputs)) : RECORD] = outputs
    return Table(records + lists, rows, len(outputs), last_page, last_token)


def _sights(span: Span, end: int) -> list[tuple[int, list[int]]]:
    """For each node: how many slots it sees from the first on, and then which others of the pool."""
    trunk = end - len(span.parents)
    masks: list[tuple[int, list[int]]] = []
    for slot, parent in enumerate(span.parents, trunk):
        seen, branch = (trunk, []) if parent == ROOT else masks[parent]
        masks.append((seen + 1, []) if seen == slot else (seen, [*branch, _in_pool(span.pages, slot)]))
    return masks


def _in_pool(pages: Sequence[int], slot: int) -> int:
    return pages[slot // PAGE_SLOTS] * PAGE_SLOTS + slot % PAGE_SLOTS


def _check(span: Span, end: int, pages: Sequence[int]) -> None:
    if not span.tokens or span.start < 0 or not 0 <= span.outputs <= len(span.tokens):
        raise ValueError("a span's length, start or outputs are out of range")
    if len(pages) * PAGE_SLOTS < end or min(pages) < 0 or min(span.tokens) < 0:
        raise ValueError("a span has too few pages, or a negative page or token")
    if len(span.parents) >= end or not all(ROOT <= parent < node for node, parent in enumerate(span.parents)):
        raise ValueError("a tree needs a root, and a parent must come before its child")
