"""Fetches each offloaded layer while the one before it runs."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from forerun.ops.base import Matrix

STAGING_BUFFERS = 2  # offloaded layers take turns in this many places in the device's memory


class LayerStore(Protocol):
    """Where offloaded layers wait: pinned host memory for a GPU, and a file for a CPU."""

    def keep(self, matrices: Sequence[Matrix]) -> int:
        """Takes the next layer out of the device's memory, and returns its size in bytes."""

    def buffer(self, size: int) -> Any: ...

    def point_into(self, buffer: Any, matrices: Sequence[Matrix]) -> None:
        """At the places where `fetch` will put them."""

    def fetch(self, layer: int, buffer: Any) -> Callable[[], None]:
        """Starts after all work so far, and runs beside what follows. Returns what makes later work await it."""


class LayerStreamer:
    """A layer always lands in the same buffer, so its matrices have fixed addresses that programs can record."""

    def __init__(self, store: LayerStore) -> None:
        self._store = store
        self.sizes: list[int] = []  # of each layer, in bytes
        self._matrices: list[Sequence[Matrix]] = []
        self._buffers: list[Any] = []
        self._held: list[tuple[int, Callable[[], None]] | None] = [None] * STAGING_BUFFERS  # a layer, and its arrival

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, matrices: Sequence[Matrix]) -> None:
        """Offloads the next layer."""
        self.sizes.append(self._store.keep(matrices))
        self._matrices.append(matrices)

    def open_buffers(self) -> None:
        """After the last `take`, and before any program is recorded."""
        self._buffers = [self._store.buffer(max(self.sizes)) for _ in range(min(STAGING_BUFFERS, len(self)))]
        for layer, matrices in enumerate(self._matrices):
            self._store.point_into(self._buffers[layer % STAGING_BUFFERS], matrices)

    def enter(self, layer: int) -> None:
        """Work that is queued from now on may read this layer, and no other. The last layer fetches the first."""
        self._fetch(layer)()
        following = (layer + 1) % len(self)
        if following % STAGING_BUFFERS != layer % STAGING_BUFFERS:
            self._fetch(following)

    def _fetch(self, layer: int) -> Callable[[], None]:
        buffer = layer % STAGING_BUFFERS
        held = self._held[buffer]
        if held is None or held[0] != layer:
            self._held[buffer] = None  # in case of an interrupt
            self._held[buffer] = held = layer, self._store.fetch(layer, self._buffers[buffer])
        return held[1]
