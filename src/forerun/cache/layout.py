"""What each layer of a model caches, and the stores that hold its keys and values."""

import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from forerun import system
from forerun.cache.budget import KVBudget, Role
from forerun.cache.prompt_cache import Bytes
from forerun.ops import Backend, KVShape, KVStore, StateShape
from forerun.ops.arrays import HostArray

# The windows' store maps a page for each page of the cache, though few are in memory at once. A page is charged at
# least this share of that, which bounds the address space.
_LEAST_SHARE_OF_WINDOWS = 1 / 16
_LEAST_SHARE_OF_A_STATE = 1 / 256  # for a model with no attention at all


class KVLayer(NamedTuple):
    heads: int
    dim: int
    window: int = 0  # the positions that are ever read again; 0 is all


class CacheLayout(NamedTuple):
    layers: Sequence[KVLayer | None]  # None for a layer that has no keys of its own
    state: StateShape | None = None

    @staticmethod
    def uniform(layers: int, heads: int, dim: int) -> "CacheLayout":
        return CacheLayout([KVLayer(heads, dim)] * layers)


def fill(parts: Sequence[Bytes], data: Bytes) -> None:
    for part in parts:
        part[:], data = data[: len(part)], data[len(part) :]


class KVStores:
    """A store for each kind of layer. A page has the same number in all of them."""

    def __init__(self, backend: Backend, layout: CacheLayout, budget: KVBudget, role: Role) -> None:
        """It has only their sizes until `open`. Only the target's drops keys behind a window: a drafter may rewind."""
        has_addresses = system.address_space() > 2 * budget.cap_bytes / _LEAST_SHARE_OF_WINDOWS
        slides = role == "target" and backend.discards and not layout.state and has_addresses
        self._kinds = [layer._replace(window=0) if layer and not slides else layer for layer in layout.layers]
        counts = Counter(filter(None, self._kinds))
        dtype = backend.kv_format(budget.dtype)
        self.shapes = {kind: KVShape(count, kind.heads, kind.dim, dtype) for kind, count in counts.items()}
        sizes = {kind: backend.kv_page_bytes(shape) for kind, shape in self.shapes.items()}
        self.window = max((kind.window for kind in counts), default=0)
        self.window_page_bytes = sum(size for kind, size in sizes.items() if kind.window)
        self.page_bytes = max(
            sum(sizes.values()) - self.window_page_bytes,
            int(self.window_page_bytes * _LEAST_SHARE_OF_WINDOWS),
            int(layout.state.bytes * _LEAST_SHARE_OF_A_STATE) if layout.state and not counts else 0,
            1,
        )
        self.short_page_bytes = max(sum(sizes.values()), self.page_bytes)  # in a text that no window has slid over
        self.scales_checksum = 0  # a page means nothing under other scales
        self._backend, self._stores = backend, dict[KVLayer, KVStore]()

    def open(self, pages: int) -> None:
        self._stores = {kind: self._backend.kv_store(shape, pages) for kind, shape in self.shapes.items()}

    @property
    def can_be_saved(self) -> bool:
        return self._backend.exposes_bytes

    def of(self, layer: int) -> tuple[KVStore, int]:
        """The store of one of the model's layers, and its number there."""
        kind = self._kinds[layer]
        assert kind
        return self._stores[kind], self._kinds[:layer].count(kind)

    def scale_channels(self, layer: int, scales: HostArray) -> None:
        store, index = self.of(layer)
        store.scale_channels(index, scales)
        self.scales_checksum = zlib.crc32(scales.tobytes(), self.scales_checksum)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for store in self._stores.values():
            store.move(sources, targets)

    def page_parts(self, page: int, of_windows: bool) -> list[Bytes]:
        """The memory of a page, in the stores with sliding windows or in the others. Only the CPU's give it."""
        return [cast(Any, store).page(page) for kind, store in self._stores.items() if bool(kind.window) == of_windows]

    def discard(self, pages: Sequence[int], only_windows: bool = False) -> None:
        for kind, store in self._stores.items():
            if kind.window or not only_windows:
                store.discard(pages)
