"""Moves one cache's pages between memory and the prompt cache's folder.

Each page has a file of its keys and values. A page may also have a second file, of what its layers' manager keeps.
"""

import itertools
import time
from collections.abc import Sequence

from forerun.cache.block_table import BlockTable
from forerun.cache.layout import KVStores, fill
from forerun.cache.manager import LayerManager
from forerun.cache.prefix_tree import SharedPage
from forerun.cache.prompt_cache import PromptFolder, first_key, keys_of, next_key
from forerun.ops import PAGE_SLOTS

_SHARE_OF_ONE_TEXT = 0.5  # of the folder. Beyond that, a text's end could push out its own start
_TICK = 100  # nanoseconds, the least by which times differ on Windows


class PageFiles:
    def __init__(self, folder: PromptFolder, identity: str, stores: KVStores, manager: LayerManager) -> None:
        """`identity` differs between any two caches whose bits may differ for the same tokens."""
        self._folder, self._identity, self._stores, self._manager = folder, identity, stores, manager
        self._most_pages = int(_SHARE_OF_ONE_TEXT * folder.limit / stores.page_bytes)

    def find(self, found: Sequence[SharedPage], tokens: Sequence[int], salt: str | None) -> list[str]:
        """The keys of the pages that are in memory, and of those after them that have files."""
        known = self._keys(found, salt)
        later = keys_of(known[-1] if known else first_key(self._identity, salt), tokens[len(found) * PAGE_SLOTS :])
        return known + list(itertools.takewhile(lambda key: self._folder.has(f"{key}.kv"), later))

    def usable(self, keys: Sequence[str], least: int) -> int:
        """After how many of these pages a sequence could go on, if that is more than `least`."""
        counts = range(len(keys), least, -1)
        whole = (n for n in counts if all(self._folder.has(f"{keys[at]}.state") for at in self._manager.needed_for(n)))
        return next(whole, 0)

    def read_page(self, key: str, number: int) -> bool:
        parts = self._stores.page_parts(number, of_windows=False)
        if (data := self._folder.read(f"{key}.kv", sum(map(len, parts)))) is not None:
            fill(parts, data)
        return data is not None

    def read_states(self, pages: Sequence[SharedPage], keys: Sequence[str]) -> None:
        """Those that are needed to go on after the last page."""
        for at in self._manager.needed_for(len(pages)):
            if self._manager.state_of(pages[at]) is None:
                if (data := self._folder.read(f"{keys[at]}.state", self._manager.state_bytes())) is None:
                    return
                self._manager.restore(pages[at], at + 1, data)

    def save(self, slots: BlockTable, first: int, ends: Sequence[int], afresh: bool) -> None:
        """The full pages from `first` on, and the states that a text needs to go on after each of `ends` pages.

        What has just been computed is written `afresh`, since any file of it was of no use.
        """
        pages = [page for page in slots.shared[: self._most_pages] if len(page.tokens) == PAGE_SLOTS]
        keys, now = self._keys(pages, slots.salt), time.time_ns()
        for at in range(first, len(pages)):  # a text's end is older than its start, so that it goes first
            self._folder.keep(
                f"{keys[at]}.kv", self._stores.page_parts(pages[at].number, of_windows=False), now - at * _TICK, afresh
            )
        for at in {at for end in ends if 0 < end <= len(pages) for at in self._manager.needed_for(end)}:
            if (parts := self._manager.state_of(pages[at])) is not None:
                self._folder.keep(f"{keys[at]}.state", parts, now - at * _TICK, afresh)

    def _keys(self, pages: Sequence[SharedPage], salt: str | None) -> list[str]:
        keys = [first_key(self._identity, salt)]
        for page in pages:
            page.key = page.key or next_key(keys[-1], page.tokens)
            keys.append(page.key)
        return keys[1:]
