"""Tells builds of Forerun apart, since another may round or lay out weights differently."""

import functools
import hashlib
from pathlib import Path

from forerun import _native

_PACKAGES = ("cache", "loader", "models", "ops", "vision")  # the Python that a matrix's or a page's bits depend on


def _files() -> list[Path]:
    root = Path(__file__).parent.parent
    return [Path(_native.__file__), *sorted(file for name in _PACKAGES for file in (root / name).rglob("*.py"))]


@functools.cache
def build_digest() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, _files()))).hexdigest()
