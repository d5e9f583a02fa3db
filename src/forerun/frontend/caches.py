"""Forerun's own caches on disk. Whatever is deleted from them is made again when it is needed."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from forerun.utils.files import cache_folder

_PATTERNS = {"quantised weights": "weights-*.bin", "measured costs": "costs-*.json"}


class Cache(NamedTuple):
    name: str
    folder: Path
    files: dict[Path, int]  # with their sizes

    @property
    def bytes(self) -> int:
        return sum(self.files.values())


def own_caches() -> list[Cache]:
    return [Cache(name, cache_folder(), _sizes(cache_folder(), pattern)) for name, pattern in _PATTERNS.items()]


def prompt_cache(folder: Path) -> Cache:
    return Cache("prompts", folder, _sizes(folder, "**/*"))


def _sizes(folder: Path, pattern: str) -> dict[Path, int]:
    sizes = {}
    for path in folder.glob(pattern):
        with suppress(OSError):
            if path.is_file():
                sizes[path] = path.stat().st_size
    return sizes
