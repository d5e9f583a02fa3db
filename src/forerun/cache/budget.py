from typing import Any
from weakref import WeakValueDictionary

_MOST_PAGES = 2**22  # so that slots can be numbered in 32 bits


class KVBudget:
    """One cap on memory for the target's cache, which is made first, and the drafters'.

    All get room for the same number of tokens, unless the target needs more to hold its longest text.
    """

    def __init__(self, cap_bytes: int, dtype: str, idle_bytes: int = 0, most_pages: int = _MOST_PAGES) -> None:
        """The caches take up to `idle_bytes` more than they need, to keep finished text for reuse."""
        self.cap_bytes = cap_bytes
        self.dtype = dtype  # as `kv_dtype` names it
        self.page_bytes: list[int] = []  # of each cache
        self.host_caches: WeakValueDictionary[int, Any] = WeakValueDictionary()  # those that the CPU's kernels use
        self.least_pages: dict[int, int] = {}  # of each: for its longest text if it is the target's, or for any text
        self.target_page_bytes = 1  # with its sliding windows, as in a short text
        self.idle_bytes = idle_bytes
        self._most_pages = most_pages

    def pages(self, cache: int) -> int:
        each = self.cap_bytes // (self.target_page_bytes + sum(self.page_bytes[1:]))
        share = each * self.target_page_bytes if self.page_bytes[1:] else self.cap_bytes
        target = max(share // self.page_bytes[0], self.least_pages.get(0, 0))
        left = max(self.cap_bytes - target * self.page_bytes[0], 0)
        return min(left // sum(self.page_bytes[1:]) if cache else target, self._most_pages)

    def most_pages(self, cache: int) -> int:
        """The most that `pages` can come to, whatever caches follow. A cache maps this much address space."""
        target, own = self.page_bytes[0], self.page_bytes[cache]
        shared = self.cap_bytes // (target + own) + target // own + 2 if cache else self._most_pages
        return max(min(self.cap_bytes // own, shared, self._most_pages), 1)

    @property
    def has_room_for_drafters(self) -> bool:
        return all(self.pages(cache) >= self.least_pages[cache] for cache in range(1, len(self.page_bytes)))

    @property
    def idle_pages(self) -> int:
        return self.idle_bytes // sum(self.page_bytes)
