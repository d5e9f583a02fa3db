from collections.abc import Sequence
from dataclasses import dataclass, field

from forerun.cache.prefix_tree import SharedPage
from forerun.ops import PAGE_SLOTS, RecurrentState, Span


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SLOTS)


@dataclass(eq=False)
class BlockTable:
    """One sequence's part of a cache. Slots past `length` are scratch space for a draft."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    shared: list[SharedPage] = field(default_factory=list)  # the first of `pages`; they are full
    salt: str | None = None  # pages are shared only within one
    state: RecurrentState | None = None
    checkpoints: list[int] = field(default_factory=list)  # counts of pages after which a later text may part from it
    borrowed: int = 0  # how many of the first pages a fork has from another table
    overhead: int = 0  # what its recurrent state or its sliding windows take, counted in pages

    def in_pool(self, slot: int) -> int:
        return self.pages[slot // PAGE_SLOTS] * PAGE_SLOTS + slot % PAGE_SLOTS

    def span(
        self, tokens: Sequence[int], start: int, parents: Sequence[int] = (), outputs: int = 0, position_delta: int = 0
    ) -> Span:
        return Span(tokens, start, self.pages, parents, outputs, self.state, position_delta)
