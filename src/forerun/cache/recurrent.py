"""A state for each running sequence, and saved states for prefix caching.

A state cannot step back, so a cached prefix can be reused only up to a page that has a saved state.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from forerun.cache.block_table import BlockTable
from forerun.cache.budget import KVBudget
from forerun.cache.manager import LayerManager
from forerun.cache.prefix_tree import SharedPage
from forerun.cache.prompt_cache import Bytes
from forerun.ops import PAGE_SLOTS, Backend, RecurrentState, StateShape

_LEAST_SAVED = 8  # that are kept if the cache has room, however large they are
_LEAST_SPACING, _PARTS = 64, 4  # a long prompt is also saved every so many pages, or at each quarter
_MOST_RECYCLED = 4  # new memory is slow to write for the first time


class _Copies(NamedTuple):
    """Of one sequence's state, until their pages are shared."""

    at_checkpoints: dict[int, RecurrentState]  # by the count of pages
    latest: RecurrentState | None


class RecurrentManager(LayerManager):
    def __init__(self, backend: Backend, shape: StateShape, budget: KVBudget) -> None:
        self._backend, self._shape, self._budget = backend, shape, budget
        self._copies: dict[BlockTable, _Copies] = {}
        self._saved: OrderedDict[SharedPage, RecurrentState] = OrderedDict()  # least recently used first
        self._recycled: list[RecurrentState] = []

    def sequence_bytes(self, pages: int) -> int:
        return 2 * self._shape.bytes

    @property
    def spare_bytes(self) -> int:
        return (len(self._saved) + len(self._recycled)) * self._shape.bytes

    def drop_spare(self, most_bytes: int) -> None:
        most = most_bytes // self._shape.bytes
        while len(self._saved) > min(most, max(self._budget.idle_bytes // self._shape.bytes, _LEAST_SAVED)):
            self._recycle(self._saved.popitem(last=False)[1])
        del self._recycled[most - len(self._saved) :]

    def reusable(self, pages: Sequence[SharedPage], more: SharedPage | None) -> int:
        return next((count for count in range(len(pages), 0, -1) if pages[count - 1] in self._saved), 0)

    def attach(self, slots: BlockTable, original: BlockTable | None = None) -> None:
        if slots in self._copies:
            return
        slots.state = state = self._new()
        if original and original.state:
            state.copy_from(original.state)
            self._copies[slots] = _Copies({}, None)
            return
        if slots.shared:
            state.copy_from(self._saved[slots.shared[-1]])
        for count in (*slots.checkpoints, len(slots.shared)):  # so a long chat does not push out its system prompt's
            if 0 < count <= len(slots.shared) and slots.shared[count - 1] in self._saved:
                self._saved.move_to_end(slots.shared[count - 1])
        last = max(slots.checkpoints, default=0)
        spacing = max(last // _PARTS, _LEAST_SPACING)
        counts = {*slots.checkpoints, *range(spacing, last - spacing // 2, spacing)}
        copies = {count: self._new() for count in counts if count > len(slots.shared)}
        for count, copy in copies.items():
            state.save_at(count * PAGE_SLOTS, copy)
        state.save_each_page(latest := self._new())
        self._copies[slots] = _Copies(copies, latest)

    def share(self, slots: BlockTable) -> None:
        self._save(slots, self._copies[slots].at_checkpoints.pop(len(slots.shared), None))

    def state_bytes(self) -> int:
        self._recycle(state := self._new())
        return int(cast(Any, state).values.nbytes)

    def needed_for(self, count: int) -> range:
        return range(count - 1, count)

    def state_of(self, page: SharedPage) -> list[Bytes] | None:
        return [cast(Any, self._saved[page]).values.view(np.uint8)] if page in self._saved else None

    def restore(self, page: SharedPage, count: int, data: Bytes) -> None:
        self._saved[page] = state = self._new()
        cast(Any, state).restore(data, count * PAGE_SLOTS)

    def release(self, slots: BlockTable) -> None:
        if (copies := self._copies.pop(slots, None)) is None:
            return
        self._recycle(slots.state)  # first, so that it lets go of the copies
        slots.state = None
        for copy in (*copies.at_checkpoints.values(), copies.latest):
            self._save(slots, copy)

    def evict(self, page: SharedPage) -> None:
        self._recycle(self._saved.pop(page, None))

    def clear(self) -> None:
        self._copies, self._saved = {}, OrderedDict()

    def _save(self, slots: BlockTable, copy: RecurrentState | None) -> None:
        if copy and 0 < (count := copy.length // PAGE_SLOTS) <= len(slots.shared):
            page = slots.shared[count - 1]
            self._recycle(self._saved.pop(page, None))
            self._saved[page] = copy
        else:
            self._recycle(copy)

    def _new(self) -> RecurrentState:
        return self._recycled.pop() if self._recycled else self._backend.recurrent_state(self._shape)

    def _recycle(self, state: RecurrentState | None) -> None:
        if state:
            state.clear()
            self._recycled = [*self._recycled, state][:_MOST_RECYCLED]
