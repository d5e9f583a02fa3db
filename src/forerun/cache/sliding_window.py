"""Frees the keys that have fallen out of every sliding window.

A cached prefix can be reused only up to a page whose window is still whole.
"""

from collections.abc import Iterator, Sequence

from forerun.cache.block_table import BlockTable, pages_for
from forerun.cache.budget import KVBudget
from forerun.cache.layout import KVStores, fill
from forerun.cache.manager import LayerManager
from forerun.cache.prefix_tree import SharedPage
from forerun.cache.prompt_cache import Bytes

WINDOWS = 4  # that a sequence holds: its current one, and one before each of its three checkpoints


class SlidingWindowManager(LayerManager):
    def __init__(self, stores: KVStores, budget: KVBudget) -> None:
        self._stores, self._budget = stores, budget
        self._reach = pages_for(stores.window + 1)  # the full pages that a window may need
        self.clear()

    def sequence_bytes(self, pages: int) -> int:
        return min(pages, WINDOWS * self._reach + 1) * self._stores.window_page_bytes

    @property
    def spare_bytes(self) -> int:
        return len(self._spare()) * self._stores.window_page_bytes

    def drop_spare(self, most_bytes: int) -> None:
        spare, size = self._spare(), self._stores.window_page_bytes
        most = min(most_bytes, max(self._budget.idle_bytes, WINDOWS * self._reach * size)) // size
        dropped = spare[: max(len(spare) - most, 0)]
        self._stores.discard([page.number for page in dropped], only_windows=True)
        for page in dropped:
            self._forget(page)

    def reusable(self, pages: Sequence[SharedPage], more: SharedPage | None) -> int:
        best = whole = 0
        for count, page in enumerate(pages, 1):
            whole = 0 if self.lacks(page) else whole + 1
            best = count if whole >= min(count, self._reach) else best
        return best + bool(best == len(pages) and more and not self.lacks(more))

    def attach(self, slots: BlockTable, original: BlockTable | None = None) -> None:
        self._tables.add(slots)

    def lacks(self, page: SharedPage) -> bool:
        return page not in self._passed and page not in self._last

    def share(self, slots: BlockTable) -> None:
        if (page := slots.shared[-1]) not in self._last:
            self._passed[page] = None

    def state_bytes(self) -> int:
        return sum(map(len, self._stores.page_parts(0, of_windows=True)))

    def needed_for(self, count: int) -> range:
        return range(max(count - self._reach, 0), count)

    def state_of(self, page: SharedPage) -> list[Bytes] | None:
        return None if self.lacks(page) else self._stores.page_parts(page.number, of_windows=True)

    def restore(self, page: SharedPage, count: int, data: Bytes) -> None:
        fill(self._stores.page_parts(page.number, of_windows=True), data)
        self._last[page] = None

    def release(self, slots: BlockTable) -> None:
        self._tables.discard(slots)
        for page in self._held(slots):
            if not self.lacks(page):
                self._forget(page)
                self._last[page] = None

    def evict(self, page: SharedPage) -> None:
        self._forget(page)

    def clear(self) -> None:
        self._tables: set[BlockTable] = set()
        # The shared pages that have their keys, oldest first. Those that a sequence held to its end are dropped last.
        self._passed: dict[SharedPage, None] = {}
        self._last: dict[SharedPage, None] = {}

    def _held(self, slots: BlockTable) -> Iterator[SharedPage]:
        for end in slots.checkpoints:
            yield from slots.shared[max(end - self._reach, 0) : end]
        yield from slots.shared[-self._reach - 1 :]  # once it is released, the last may be partly filled

    def _spare(self) -> list[SharedPage]:
        held = {page for slots in self._tables for page in self._held(slots)}
        return [page for page in (*self._passed, *self._last) if page not in held]

    def _forget(self, page: SharedPage) -> None:
        self._passed.pop(page, None)
        self._last.pop(page, None)
