"""One cap on memory for the target's KV cache and the drafters'."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from forerun.cache.paged import KVCache

Role = Literal["target", "drafter"]

_MOST_PAGES = 2**22  # so that slots can be numbered in 32 bits


@dataclass(eq=False)
class Share:
    """One cache's entry in a budget. Only the budget reads or writes it."""

    cache: "weakref.ref[KVCache]"
    page_bytes: int
    short_page_bytes: int  # with its sliding windows, as in a short text
    least_pages: int = 0


class KVBudget:
    """All caches get room for the same number of tokens, unless the target needs more to hold its longest text."""

    def __init__(self, cap_bytes: int, dtype: str, idle_bytes: int = 0, most_pages: int = _MOST_PAGES) -> None:
        """The caches take up to `idle_bytes` more than they need, to keep finished text for reuse."""
        self._cap_bytes, self._dtype, self._idle_bytes, self._most_pages = cap_bytes, dtype, idle_bytes, most_pages
        self._shares: list[Share] = []  # the target's is first

    @property
    def cap_bytes(self) -> int:
        return self._cap_bytes

    @property
    def dtype(self) -> str:
        """As `kv_dtype` names it."""
        return self._dtype

    @property
    def idle_bytes(self) -> int:
        return self._idle_bytes

    @property
    def idle_pages(self) -> int:
        return self._idle_bytes // self._bytes_of_a_page_in_each()

    @property
    def caches(self) -> list["KVCache"]:
        """The target's, and then the drafters' in the order in which they were made."""
        return [cache for share in self._shares if (cache := share.cache())]

    @property
    def has_room_for_drafters(self) -> bool:
        return all(self.pages(share) >= share.least_pages for share in self._shares[1:])

    def add_cache(self, cache: "KVCache", role: Role, page_bytes: int, short_page_bytes: int) -> Share:
        if (role == "target") == bool(self._shares):
            raise ValueError("a budget has one cache for the target, which is added before the drafters'")
        self._shares.append(Share(weakref.ref(cache), page_bytes, short_page_bytes))
        return self._shares[-1]

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Removes the caches that were added within it, if it raises."""
        before = self._shares.copy()
        try:
            yield
        except BaseException:
            self._shares = before
            raise

    def require(self, share: Share, pages: int) -> None:
        """The target gets so many pages at the drafters' cost. A drafter with fewer has no room."""
        share.least_pages = pages

    def lower_cap(self, cap_bytes: int) -> None:
        self._cap_bytes = min(self._cap_bytes, cap_bytes)

    def keep_idle(self, pages: int) -> None:
        """Lets each cache grow to keep at least so many pages of finished text."""
        self._idle_bytes = max(self._idle_bytes, pages * self._bytes_of_a_page_in_each())

    def limit_idle(self, pages: int) -> None:
        """Lets no cache grow by more than so many pages of finished text."""
        self._idle_bytes = min(self._idle_bytes, pages * self._bytes_of_a_page_in_each())

    def pages(self, share: Share) -> int:
        target, cap = self._shares[0], self._cap_bytes
        of_drafters = self._bytes_of_a_page_in_each() - target.page_bytes
        targets_bytes = cap // (target.short_page_bytes + of_drafters) * target.short_page_bytes if of_drafters else cap
        pages = max(targets_bytes // target.page_bytes, target.least_pages)
        if share is not target:
            pages = max(cap - pages * target.page_bytes, 0) // of_drafters
        return min(pages, self._most_pages)

    def most_pages(self, share: Share) -> int:
        """The most that `pages` can come to, whatever caches follow. A cache maps this much address space."""
        target, own = self._shares[0], share.page_bytes
        most = min(self._cap_bytes // own, self._most_pages)
        if share is not target:
            most = min(most, self._cap_bytes // (target.page_bytes + own) + target.page_bytes // own + 2)
        return max(most, 1)

    def _bytes_of_a_page_in_each(self) -> int:
        return sum(share.page_bytes for share in self._shares)
