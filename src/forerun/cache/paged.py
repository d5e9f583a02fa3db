"""The paged cache of keys and values. Sequences that start alike share pages, which changes no bit."""

import bisect
import heapq
from collections.abc import Sequence

from forerun.cache.block_table import BlockTable, pages_for
from forerun.cache.budget import KVBudget, Role
from forerun.cache.layout import CacheLayout, KVStores
from forerun.cache.manager import LayerManager
from forerun.cache.page_files import PageFiles
from forerun.cache.prefix_tree import PrefixTree, SharedPage
from forerun.cache.prompt_cache import PromptFolder
from forerun.cache.recurrent import RecurrentManager
from forerun.cache.sliding_window import SlidingWindowManager
from forerun.ops import PAGE_SLOTS, Backend

_GENERATION_PROMPT = 16  # the most tokens that open a reply. The next turn's template may write them otherwise


class KVCache:
    """Its room is counted in pages. Recurrent states and sliding windows count as the pages that they would fill."""

    def __init__(self, backend: Backend, layout: CacheLayout, budget: KVBudget, role: Role = "target") -> None:
        self.layout, self._budget, self.stores = layout, budget, KVStores(backend, layout, budget, role)
        self._share = budget.add_cache(self, role, self.stores.page_bytes, self.stores.short_page_bytes)
        self.stores.open(budget.most_pages(self._share))
        self._manager = LayerManager()
        if layout.state:
            self._manager = RecurrentManager(backend, layout.state, budget)
        elif self.stores.window:
            self._manager = SlidingWindowManager(self.stores, budget)
        self._prefixes = PrefixTree()
        # Pages take memory when first written, so the lowest free one is always used next.
        self._free: list[int] = []
        self._touched = 0
        self._discarded: set[int] = set()  # free pages that take no memory
        self._overhead = 0  # of all tables
        self._files: PageFiles | None = None
        if role == "drafter":
            self.require(1)

    @property
    def pages(self) -> int:
        return self._budget.pages(self._share)

    @property
    def pages_in_use(self) -> int:
        return self._touched - len(self._free) - self._prefixes.idle_pages + self._overhead

    @property
    def spare_pages(self) -> int:
        return self.pages - self.pages_in_use

    @property
    def pages_to_grow(self) -> int:
        """How many more the running sequences can surely have, in all."""
        return self.spare_pages // (1 + -(-self.stores.window_page_bytes // self.stores.page_bytes))

    def pages_needed(self, slots: int) -> int:
        """By one sequence of this length."""
        return pages_for(slots) + self._overhead_of(pages_for(slots))

    def longest(self, pages: int) -> int:
        """The most slots that one sequence can have in this many pages."""
        counts = range(PAGE_SLOTS, (pages + 1) * PAGE_SLOTS, PAGE_SLOTS)
        return bisect.bisect(counts, pages, key=self.pages_needed) * PAGE_SLOTS

    def known(self, tokens: Sequence[int], salt: str | None = None) -> int:
        """How much of the start of `tokens` is cached."""
        self._restore(tokens, salt)
        pages, source, copied = self._prefixes.find(tokens, PAGE_SLOTS, salt)
        return self._reusable(pages, source, copied)

    def open(
        self, tokens: Sequence[int], count: int, salt: str | None = None, most: int | None = None, shared: int = 0
    ) -> BlockTable | None:
        """`count` slots, filled with as much of the start of `tokens` as is cached. None if there is no room.

        No more than `most` are filled. Other texts are expected to start with the first `shared` tokens too.
        """
        stored, tokens = self._stored_pages(tokens, salt), tokens[:most]
        self._restore(tokens, salt)
        found, source, copied = self._prefixes.find(tokens, PAGE_SLOTS, salt)
        full, copied = divmod(self._reusable(found, source, copied), PAGE_SLOTS)
        slots = BlockTable([page.number for page in found[:full]], full * PAGE_SLOTS, found[:full], salt)
        slots.checkpoints = [shared // PAGE_SLOTS, stored, max(count - _GENERATION_PROMPT, 0) // PAGE_SLOTS]
        for page in slots.shared:
            self._prefixes.hold(page)
        if not self._has_room(slots, count):
            self.release(slots)
            return None
        # The page where the texts part is copied. If it is evicted on the way, nothing has written to it by then.
        self._grow(slots, count)
        if copied:
            self._append_copy(slots, source.number, copied)
        self._make_room()
        return slots

    def fork(self, slots: BlockTable, count: int) -> BlockTable | None:
        """`count` slots that start with the same text, and can be written without touching `slots`.

        It borrows their full pages, so it must be dropped before they change. None if there is no room.
        """
        full, rest = divmod(slots.length, PAGE_SLOTS)
        fork = BlockTable(slots.pages[:full], full * PAGE_SLOTS, borrowed=full)
        if not self._has_room(fork, count):
            return None
        self._manager.attach(fork, slots)
        self.reserve(fork, count)
        if rest:
            self._append_copy(fork, slots.pages[full], rest)
        return fork

    def reserve(self, slots: BlockTable, count: int) -> bool:
        """Make sure of `count` slots in all, or take nothing and return False."""
        if count <= len(slots.pages) * PAGE_SLOTS:
            return True
        if not self._has_room(slots, count):
            return False
        self._grow(slots, count)
        self._make_room()
        return True

    def commit(self, slots: BlockTable, trunk: int, path: Sequence[int] = (), owed: int = 0) -> None:
        """Keep the first `trunk` slots, then the nodes on `path` of the tree stored after them.

        Spare pages go back to the pool, except those reserved for the first `owed` slots.
        """
        moves = [(trunk + node, trunk + depth) for depth, node in enumerate(path) if node != depth]
        if moves:
            self.stores.move([slots.in_pool(node) for node, _ in moves], [slots.in_pool(to) for _, to in moves])
        if slots.state:
            slots.state.commit(path)
        slots.length = trunk + len(path)
        self._trim(slots, pages_for(max(slots.length, owed)))

    def rewind(self, slots: BlockTable, tokens: Sequence[int]) -> BlockTable:
        """A table of only the first slots, which hold these tokens. With no room to copy a shared page, it has none."""
        if len(tokens) >= len(slots.shared) * PAGE_SLOTS and not slots.state:
            slots.length = len(tokens)
            return slots
        self.release(slots)
        return self.open(tokens, len(tokens) + 1, slots.salt) or slots

    def share(self, slots: BlockTable, tokens: Sequence[int]) -> None:
        """Offer the full pages to other sequences. `tokens` are those in the slots, and perhaps more."""
        if (first := len(slots.shared)) < slots.length // PAGE_SLOTS:
            while len(slots.shared) < slots.length // PAGE_SLOTS:
                self._share_next(slots, tokens)
            if self._files:
                self._files.save(slots, first, [end for end in slots.checkpoints if end > first], afresh=True)
            self._make_room()

    def release(self, slots: BlockTable, tokens: Sequence[int] = ()) -> None:
        """Given the slots' tokens, their pages stay for reuse until the room is needed."""
        while tokens and len(slots.shared) < pages_for(slots.length):
            self._share_next(slots, tokens)
        self._manager.release(slots)
        if self._files and tokens:
            self._files.save(slots, 0, [*slots.checkpoints, slots.length // PAGE_SLOTS], afresh=False)
        self._trim(slots, max(len(slots.shared), slots.borrowed))
        self._prefixes.let_go(slots.shared)
        slots.pages, slots.length, slots.shared, slots.checkpoints, slots.borrowed = [], 0, [], [], 0
        self._charge(slots)

    def clear(self) -> None:
        """Free every page. Every `BlockTable` of this cache is void afterwards."""
        self._prefixes, self._free, self._overhead = PrefixTree(), list(range(self._touched)), 0
        self._manager.clear()
        self.stores.discard(self._free, only_windows=True)

    def keep_idle(self, tokens: int) -> None:
        """Let the caches grow to keep at least this much finished text."""
        self._budget.keep_idle(pages_for(tokens))

    def limit_idle(self, tokens: int) -> None:
        self._budget.limit_idle(pages_for(tokens))

    def require(self, slots: int) -> None:
        """Room for one sequence of this length."""
        self._budget.require(self._share, self.pages_needed(slots))

    def persist(self, folder: PromptFolder, identity: str) -> None:
        """From now on, full pages are also written to the folder, and looked for there."""
        self._files = PageFiles(folder, identity, self.stores, self._manager)

    def forget_idle(self) -> None:
        while self._prefixes.idle_pages:
            heapq.heappush(self._free, self._evict())
        self.stores.discard(self._free, only_windows=True)

    def _stored_pages(self, tokens: Sequence[int], salt: str | None) -> int:
        """After how many the text parts from every one in memory or in the prompt cache."""
        pages, *_ = self._prefixes.find(tokens, PAGE_SLOTS, salt)
        return len(self._files.find(pages, tokens, salt) if self._files else pages)

    def _restore(self, tokens: Sequence[int], salt: str | None) -> None:
        """Reads what the prompt cache has beyond the pages in memory."""
        if not self._files:
            return
        pages, *_ = self._prefixes.find(tokens, PAGE_SLOTS, salt)
        keys = self._files.find(pages, tokens, salt)
        for page in pages:
            self._prefixes.hold(page)
        count = self._files.usable(keys[: len(pages) + max(self.spare_pages, 0)], self._manager.reusable(pages, None))
        for at in range(len(pages), count):
            if not self._files.read_page(keys[at], number := self._take_page()):
                heapq.heappush(self._free, number)
                break
            parent = pages[-1] if pages else self._prefixes.root(salt)
            pages.append(parent.child(tuple(tokens[at * PAGE_SLOTS : (at + 1) * PAGE_SLOTS]), number))
            self._prefixes.hold(pages[-1])
        if 0 < count <= len(pages):
            self._files.read_states(pages[:count], keys)
        self._prefixes.let_go(pages)

    def _reusable(self, pages: list[SharedPage], source: SharedPage, copied: int) -> int:
        count = self._manager.reusable(pages, source if copied else None)
        return min(count * PAGE_SLOTS, len(pages) * PAGE_SLOTS + copied)

    def _overhead_of(self, pages: int) -> int:
        return -(-self._manager.sequence_bytes(pages) // self.stores.page_bytes) if pages else 0

    def _has_room(self, slots: BlockTable, count: int) -> bool:
        pages = max(pages_for(count), len(slots.pages))
        return pages - len(slots.pages) + self._overhead_of(pages - slots.borrowed) - slots.overhead <= self.spare_pages

    def _grow(self, slots: BlockTable, count: int) -> None:
        self._manager.attach(slots)
        while len(slots.pages) * PAGE_SLOTS < count:
            slots.pages.append(self._take_page())
        self._charge(slots)

    def _take_page(self) -> int:
        if self._free:
            self._discarded.discard(page := heapq.heappop(self._free))
            return page
        if self._touched < self.pages and self._prefixes.idle_pages <= self._budget.idle_pages:
            self._touched += 1
            return self._touched - 1
        return self._evict()

    def _charge(self, slots: BlockTable) -> None:
        overhead = self._overhead_of(len(slots.pages) - slots.borrowed)
        self._overhead, slots.overhead = self._overhead + overhead - slots.overhead, overhead

    def _make_room(self) -> None:
        """For states and windows. What is kept of them for reuse may take half of the room that nothing needs."""
        self._manager.drop_spare(max(self.spare_pages, 0) * self.stores.page_bytes // 2)
        beside = self._overhead + self._manager.spare_bytes // self.stores.page_bytes
        if beside and self._touched + beside > self.pages:
            while self._prefixes.idle_pages and self._touched - len(self._free) + beside > self.pages:
                heapq.heappush(self._free, self._evict())
            self.stores.discard(list(set(self._free) - self._discarded))
            self._discarded.update(self._free)

    def _evict(self) -> int:
        self._manager.evict(page := self._prefixes.evict())
        return page.number

    def _append_copy(self, slots: BlockTable, page: int, count: int) -> None:
        self._copy(page, slots.pages[slots.length // PAGE_SLOTS], count)
        slots.length += count

    def _copy(self, source: int, target: int, count: int) -> None:
        self.stores.move(*(range(page * PAGE_SLOTS, page * PAGE_SLOTS + count) for page in (source, target)))

    def _share_next(self, slots: BlockTable, tokens: Sequence[int]) -> None:
        index, parent = len(slots.shared), slots.shared[-1] if slots.shared else self._prefixes.root(slots.salt)
        content = tuple(tokens[index * PAGE_SLOTS : min((index + 1) * PAGE_SLOTS, slots.length)])
        page = parent.child(content, slots.pages[index])
        if page.number != slots.pages[index]:  # another sequence computed the same
            if self._manager.lacks(page):
                self._copy(slots.pages[index], page.number, len(content))
            self.stores.discard([slots.pages[index]], only_windows=True)
            heapq.heappush(self._free, slots.pages[index])
            slots.pages[index] = page.number
        self._prefixes.hold(page)
        slots.shared.append(page)
        self._manager.share(slots)

    def _trim(self, slots: BlockTable, pages: int) -> None:
        if len(slots.pages) > pages:
            for page in slots.pages[pages:]:
                heapq.heappush(self._free, page)
            del slots.pages[pages:]
            self._charge(slots)
