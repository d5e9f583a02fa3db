"""The paged cache of keys and values. Sequences that start alike share pages, which changes no bit."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from forerun.cache.prefix_tree import PrefixTree, SharedPage
from forerun.ops import PAGE_SLOTS, Backend, KVShape, WeightFormat

_MOST_PAGES = 2**22  # so that slots can be numbered in 32 bits


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SLOTS)


class KVBudget:
    """One cap on memory for the target's cache, which is made first, and the drafters'.

    All get the same number of pages, unless the target needs more to hold its longest text.
    """

    def __init__(self, cap_bytes: int, dtype: WeightFormat, idle_bytes: int = 0, most_pages: int = _MOST_PAGES) -> None:
        """The caches take up to `idle_bytes` more than they need, to keep finished text for reuse."""
        self.cap_bytes = cap_bytes
        self.dtype = dtype
        self.page_bytes: list[int] = []  # of each cache
        self.least_target_pages = 0
        self.idle_bytes = idle_bytes
        self._most_pages = most_pages

    def pages(self, cache: int) -> int:
        target = max(self.cap_bytes // sum(self.page_bytes), self.least_target_pages)
        left = max(self.cap_bytes - target * self.page_bytes[0], 0)
        return min(left // sum(self.page_bytes[1:]) if cache else target, self._most_pages)

    def most_pages(self, cache: int) -> int:
        """The most that `pages` can come to, whatever caches follow. A cache maps this much address space."""
        target, own = self.page_bytes[0], self.page_bytes[cache]
        shared = self.cap_bytes // (target + own) + target // own + 2 if cache else self._most_pages
        return max(min(self.cap_bytes // own, shared, self._most_pages), 1)

    @property
    def has_room_for_drafters(self) -> bool:
        return len(self.page_bytes) == 1 or self.pages(1) > 0

    @property
    def idle_pages(self) -> int:
        return self.idle_bytes // sum(self.page_bytes)


@dataclass
class BlockTable:
    """One sequence's part of a cache. Slots past `length` are scratch space for a draft."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    shared: list[SharedPage] = field(default_factory=list)  # the first of `pages`; they are full
    salt: str | None = None  # pages are shared only within one

    def in_pool(self, slot: int) -> int:
        return self.pages[slot // PAGE_SLOTS] * PAGE_SLOTS + slot % PAGE_SLOTS


class KVCache:
    def __init__(self, backend: Backend, layers: int, heads: int, dim: int, budget: KVBudget) -> None:
        self.shape = shape = KVShape(layers, heads, dim, budget.dtype)
        self._budget = budget
        self._number = len(budget.page_bytes)
        budget.page_bytes.append(backend.kv_page_bytes(shape))
        self.store = backend.kv_store(shape, budget.most_pages(self._number))
        self._prefixes = PrefixTree()
        # Pages take memory when first written, so the lowest free one is always used next.
        self._free: list[int] = []
        self._touched = 0

    @property
    def pages(self) -> int:
        return self._budget.pages(self._number)

    @property
    def pages_in_use(self) -> int:
        return self._touched - len(self._free) - self._prefixes.idle_pages

    @property
    def spare_pages(self) -> int:
        return self.pages - self.pages_in_use

    def capacity(self, slots: BlockTable) -> int:
        """How many slots this sequence could have, if it took every page that is not in use."""
        return (len(slots.pages) + self.spare_pages) * PAGE_SLOTS

    def known(self, tokens: Sequence[int], salt: str | None = None) -> int:
        """How much of the start of `tokens` is cached."""
        pages, _, copied = self._prefixes.find(tokens, PAGE_SLOTS, salt)
        return len(pages) * PAGE_SLOTS + copied

    def open(self, tokens: Sequence[int], count: int, salt: str | None = None) -> BlockTable | None:
        """`count` slots, filled with as much of the start of `tokens` as is cached. None if there is no room."""
        # The page where the texts part is copied. Reserving may evict it, but nothing has written to it by then.
        pages, source, copied = self._prefixes.find(tokens, PAGE_SLOTS, salt)
        slots = BlockTable([page.number for page in pages], len(pages) * PAGE_SLOTS, pages, salt)
        for page in pages:
            self._prefixes.hold(page)
        if not self.reserve(slots, count):
            self.release(slots)
            return None
        if copied:
            self._append_copy(slots, source.number, copied)
        return slots

    def fork(self, slots: BlockTable, count: int) -> BlockTable | None:
        """`count` slots that start with the same text, and can be written without touching `slots`.

        It borrows their full pages, so it must be dropped before they change. None if there is no room.
        """
        full, rest = divmod(slots.length, PAGE_SLOTS)
        fork = BlockTable(slots.pages[:full], full * PAGE_SLOTS)
        if not self.reserve(fork, count):
            return None
        if rest:
            self._append_copy(fork, slots.pages[full], rest)
        return fork

    def drop_fork(self, fork: BlockTable) -> None:
        self._trim(fork, fork.length // PAGE_SLOTS)

    def reserve(self, slots: BlockTable, count: int) -> bool:
        """Make sure of `count` slots in all, or take nothing and return False."""
        if count > self.capacity(slots):
            return False
        while len(slots.pages) * PAGE_SLOTS < count:
            if self._free:
                slots.pages.append(heapq.heappop(self._free))
            elif self._touched < self.pages and self._prefixes.idle_pages <= self._budget.idle_pages:
                slots.pages.append(self._touched)
                self._touched += 1
            else:
                slots.pages.append(self._prefixes.evict())
        return True

    def commit(self, slots: BlockTable, trunk: int, path: Sequence[int] = (), owed: int = 0) -> None:
        """Keep the first `trunk` slots, then the nodes on `path` of the tree stored after them.

        Spare pages go back to the pool, except those reserved for the first `owed` slots.
        """
        moves = [(trunk + node, trunk + depth) for depth, node in enumerate(path) if node != depth]
        if moves:
            self.store.move([slots.in_pool(node) for node, _ in moves], [slots.in_pool(to) for _, to in moves])
        slots.length = trunk + len(path)
        self._trim(slots, pages_for(max(slots.length, owed)))

    def rewind(self, slots: BlockTable, tokens: Sequence[int]) -> None:
        """Keep only the first slots, which hold these tokens. With no room to copy a shared page, it keeps none."""
        if len(tokens) >= len(slots.shared) * PAGE_SLOTS:
            slots.length = len(tokens)
            return
        self.release(slots)
        if opened := self.open(tokens, len(tokens) + 1, slots.salt):
            slots.pages, slots.length, slots.shared = opened.pages, opened.length, opened.shared

    def share(self, slots: BlockTable, tokens: Sequence[int]) -> None:
        """Offer the full pages to other sequences. `tokens` are those in the slots, and perhaps more."""
        while len(slots.shared) < slots.length // PAGE_SLOTS:
            self._share_next(slots, tokens)

    def release(self, slots: BlockTable, tokens: Sequence[int] = ()) -> None:
        """Given the slots' tokens, their pages stay for reuse until the room is needed."""
        while tokens and len(slots.shared) < pages_for(slots.length):
            self._share_next(slots, tokens)
        self._trim(slots, len(slots.shared))
        self._prefixes.let_go(slots.shared)
        slots.pages, slots.length, slots.shared = [], 0, []

    def clear(self) -> None:
        """Free every page. Every `BlockTable` of this cache is void afterwards."""
        self._prefixes = PrefixTree()
        self._free = list(range(self._touched))

    def keep_idle(self, tokens: int) -> None:
        """Let the caches grow to keep at least this much finished text."""
        self._budget.idle_bytes = max(self._budget.idle_bytes, pages_for(tokens) * sum(self._budget.page_bytes))

    def forget_idle(self) -> None:
        while self._prefixes.idle_pages:
            heapq.heappush(self._free, self._prefixes.evict())

    def _append_copy(self, slots: BlockTable, page: int, count: int) -> None:
        sources = [page * PAGE_SLOTS + offset for offset in range(count)]
        self.store.move(sources, [slots.in_pool(slots.length + offset) for offset in range(count)])
        slots.length += count

    def _share_next(self, slots: BlockTable, tokens: Sequence[int]) -> None:
        index, parent = len(slots.shared), slots.shared[-1] if slots.shared else self._prefixes.root(slots.salt)
        content = tuple(tokens[index * PAGE_SLOTS : min((index + 1) * PAGE_SLOTS, slots.length)])
        page = parent.child(content, slots.pages[index])
        if page.number != slots.pages[index]:  # another sequence computed the same
            heapq.heappush(self._free, slots.pages[index])
            slots.pages[index] = page.number
        self._prefixes.hold(page)
        slots.shared.append(page)

    def _trim(self, slots: BlockTable, pages: int) -> None:
        while len(slots.pages) > pages:
            heapq.heappush(self._free, slots.pages.pop())
