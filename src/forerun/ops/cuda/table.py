"""All that changes from pass to pass, as one array of int32. Kernels read it, so a graph can replay any batch.

It holds the counts of rows and of outputs, a record for each row, and then each span's pages and each node's branch.
kernels/batch.py names the fields.
"""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.ops.base import PAGE_SLOTS, Span
from forerun.tree import ROOT

RECORD = 8  # numbers in the head, and for each row


class Table(NamedTuple):
    numbers: list[int]
    rows: int
    outputs: int
    last_page: int
    last_token: int


def tabulate(spans: Sequence[Span]) -> Table:
    """A kernel checks nothing, so a span that would lead one astray is refused here."""
    rows = sum(len(span.tokens) for span in spans)
    records: list[int] = [0] * RECORD
    lists: list[int] = []
    outputs: list[int] = []
    first_list, last_page, last_token = RECORD * (1 + rows), 0, 0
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
        outputs += range(len(records) // RECORD - 1 - span.outputs, len(records) // RECORD - 1)
    records[:2] = rows, len(outputs)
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
