"""Keeps what a drafter learns from one `cache_salt` away from every other."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from forerun.draft import Sequence

State = TypeVar("State")

_MOST_TENANTS = 256


class Tenants(Generic[State]):
    """A state for requests with no salt, which stays, and one for each recent salt."""

    def __init__(self, new: Callable[[], State]) -> None:
        self._new = new
        self.unsalted = new()
        self.salted: OrderedDict[str, State] = OrderedDict()  # least recently used first

    def of(self, seq: Sequence) -> State:
        salt = seq.params.cache_salt
        if salt is None:
            return self.unsalted
        if salt not in self.salted:
            self.salted[salt] = self._new()
            if len(self.salted) > _MOST_TENANTS:
                self.salted.popitem(last=False)
        self.salted.move_to_end(salt)
        return self.salted[salt]

    def clear(self) -> None:
        self.unsalted = self._new()
        self.salted.clear()

    def trim(self, size: Callable[[State], int], most: int) -> None:
        """Drop the least recent salts until the rest fit in `most` together."""
        total = sum(map(size, self.salted.values()))
        while total > most:
            total -= size(self.salted.popitem(last=False)[1])
