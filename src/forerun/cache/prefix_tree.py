"""Finds cached pages by the tokens that lead up to them."""

import bisect
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from forerun.tree import common_length


@dataclass(eq=False)
class SharedPage:
    """A page that nobody writes to any more. Only a full one has children."""

    number: int
    tokens: tuple[int, ...]
    parent: "SharedPage | None"
    children: dict[tuple[int, ...], "SharedPage"] = field(default_factory=dict)
    order: list[tuple[int, ...]] = field(default_factory=list)  # the keys of `children`, sorted
    users: int = 0
    key: str = ""  # in the prompt cache, once that has asked

    def child(self, tokens: tuple[int, ...], number: int) -> "SharedPage":
        """The one that has these tokens. If there is none, page `number` becomes it."""
        if tokens not in self.children:
            self.children[tokens] = SharedPage(number, tokens, self)
            bisect.insort(self.order, tokens)
        return self.children[tokens]


class PrefixTree:
    def __init__(self) -> None:
        # One for each salt, for as long as it has pages.
        self._roots: WeakValueDictionary[str | None, SharedPage] = WeakValueDictionary()
        # Least recently used first. A page is let go after its children, so the first is always a leaf.
        self._idle: OrderedDict[SharedPage, None] = OrderedDict()

    @property
    def idle_pages(self) -> int:
        return len(self._idle)

    def root(self, salt: str | None) -> SharedPage:
        return self._roots.setdefault(salt, SharedPage(-1, (), None))

    def find(self, tokens: Sequence[int], size: int, salt: str | None) -> tuple[list[SharedPage], SharedPage, int]:
        """The full pages that `tokens` start with, the page that has most of what follows, and how much it has."""
        pages: list[SharedPage] = []
        page = self.root(salt)
        while len(rest := tuple(tokens[len(pages) * size : (len(pages) + 1) * size])) == size and rest in page.children:
            pages.append(page := page.children[rest])
        return pages, *_closest_child(page, rest)

    def hold(self, page: SharedPage) -> None:
        page.users += 1
        self._idle.pop(page, None)

    def let_go(self, chain: Sequence[SharedPage]) -> None:
        for page in reversed(chain):
            page.users -= 1
            if page.users == 0:
                self._idle[page] = None

    def evict(self) -> SharedPage:
        """Forget the page that has been idle longest."""
        page, _ = self._idle.popitem(last=False)
        assert page.parent
        del page.parent.children[page.tokens], page.parent.order[bisect.bisect_left(page.parent.order, page.tokens)]
        return page


def _closest_child(parent: SharedPage, tokens: tuple[int, ...]) -> tuple[SharedPage, int]:
    """The child that starts with most of these tokens, and with how many. That may be none."""
    best, most, at = parent, 0, bisect.bisect_left(parent.order, tokens)
    for key in parent.order[max(at - 1, 0) : at + 1]:  # in sorted order, it is one of the two neighbours
        if (shared := common_length(key, tokens)) > most:
            best, most = parent.children[key], shared
    return best, most
