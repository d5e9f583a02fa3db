"""Bytes by their keys, in memory. The least recently used go first."""

import threading
from collections import OrderedDict

from forerun.server import limits


class BlobCache:
    def __init__(self, most_bytes: int | None = None) -> None:
        self._most_bytes = most_bytes
        self._blobs: OrderedDict[str, tuple[bytes, ...]] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def put(self, key: str, *parts: bytes) -> None:
        """Under a new key."""
        with self._lock:
            self._blobs[key] = parts
            self._size += sum(map(len, parts))
            while self._size > (limits.MAX_STORED_BYTES if self._most_bytes is None else self._most_bytes):
                self._size -= sum(map(len, self._blobs.popitem(last=False)[1]))

    def get(self, key: str, part: int) -> bytes | None:
        with self._lock:
            if key not in self._blobs:
                return None
            self._blobs.move_to_end(key)
            return self._blobs[key][part]

    def delete(self, key: str) -> bool:
        with self._lock:
            parts = self._blobs.pop(key, ())
            self._size -= sum(map(len, parts))
            return bool(parts)
