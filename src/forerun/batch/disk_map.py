"""A map to integers that spills to a temporary file, since a job may have more lines than memory holds."""

import sqlite3
import weakref
from collections.abc import Iterator

Key = int | bytes


class DiskMap:
    def __init__(self) -> None:
        # SQLite deletes a database that has no name, even if the process is killed.
        self._base = sqlite3.connect("", check_same_thread=False)
        self._base.executescript("PRAGMA journal_mode = OFF; CREATE TABLE map (key PRIMARY KEY, value) WITHOUT ROWID")
        weakref.finalize(self, self._base.close)

    def get(self, key: Key) -> int | None:
        found = self._base.execute("SELECT value FROM map WHERE key = ?", (key,)).fetchone()
        return int(found[0]) if found else None

    def __setitem__(self, key: Key, value: int) -> None:
        self._base.execute("REPLACE INTO map VALUES (?, ?)", (key, value))

    def pop(self, key: Key) -> int | None:
        if (value := self.get(key)) is not None:
            self._base.execute("DELETE FROM map WHERE key = ?", (key,))
        return value

    def items(self) -> Iterator[tuple[Key, int]]:
        """In the order of their keys."""
        return self._base.execute("SELECT key, value FROM map ORDER BY key")
