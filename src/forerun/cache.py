"""The paged cache of keys and values."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from forerun.ops import PAGE_SLOTS, Backend, KVShape


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SLOTS)


class KVBudget:
    """One cap on memory for the target's cache and the drafters', which all get the same number of pages."""

    def __init__(self, cap_bytes: int, dtype: torch.dtype) -> None:
        self.cap_bytes = cap_bytes
        self.dtype = dtype
        self.page_bytes = 0  # of one page in each cache

    @property
    def pages(self) -> int:
        return self.cap_bytes // self.page_bytes


@dataclass
class Slots:
    """One sequence's part of a cache. Slots past `length` are scratch space for a draft."""

    pages: list[int] = field(default_factory=list)
    length: int = 0

    def in_pool(self, slot: int) -> int:
        return self.pages[slot // PAGE_SLOTS] * PAGE_SLOTS + slot % PAGE_SLOTS


class KVCache:
    def __init__(self, backend: Backend, layers: int, heads: int, dim: int, budget: KVBudget) -> None:
        shape = KVShape(layers, heads, dim, budget.dtype)
        self._budget = budget
        budget.page_bytes += backend.kv_page_bytes(shape)
        self.store = backend.kv_store(shape, max(budget.pages, 1))
        # Pages take memory when first written, so the lowest free one is always used next.
        self._free: list[int] = []
        self._touched = 0

    @property
    def pages_in_use(self) -> int:
        return self._touched - len(self._free)

    def capacity(self, slots: Slots) -> int:
        """How many slots this sequence could have, if it took every free page."""
        return (len(slots.pages) + self._budget.pages - self.pages_in_use) * PAGE_SLOTS

    def reserve(self, slots: Slots, count: int) -> bool:
        """Make sure of `count` slots in all, or take nothing and return False."""
        if count > self.capacity(slots):
            return False
        while len(slots.pages) * PAGE_SLOTS < count:
            if self._free:
                slots.pages.append(heapq.heappop(self._free))
            else:
                slots.pages.append(self._touched)
                self._touched += 1
        return True

    def commit(self, slots: Slots, trunk: int, path: Sequence[int] = (), owed: int = 0) -> None:
        """Keep the first `trunk` slots, then the nodes on `path` of the tree stored after them.

        Spare pages go back to the pool, except those reserved for the first `owed` slots.
        """
        moves = [(trunk + node, trunk + depth) for depth, node in enumerate(path) if node != depth]
        if moves:
            self.store.move([slots.in_pool(node) for node, _ in moves], [slots.in_pool(to) for _, to in moves])
        slots.length = trunk + len(path)
        while len(slots.pages) > pages_for(max(slots.length, owed)):
            heapq.heappush(self._free, slots.pages.pop())

    def release(self, slots: Slots) -> None:
        self.commit(slots, 0)

    def clear(self) -> None:
        """Free every page. Every `Slots` of this cache is void afterwards."""
        self._free = list(range(self._touched))
