"""Keeps a server at the revision that it last ran, whatever the Hub or another program does to `main`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from forerun.loader.hub.refs import commit_of, repository_folder, write_ref

_REF = "refs/forerun-serve"  # as a ref, it also keeps that snapshot from `hf cache prune`


class _Scope(NamedTuple):
    follows_pins: bool
    opened: list[Path]  # snapshots


_scope: ContextVar[_Scope | None] = ContextVar("pins", default=None)


@contextmanager
def pinned_revisions(follows: bool = True, saves: bool = True) -> Iterator[None]:
    """For each repository that the block opens with no revision. Pins are saved only if the block succeeds."""
    token = _scope.set(scope := _Scope(follows, []))
    try:
        yield
    finally:
        _scope.reset(token)
    for snapshot in scope.opened if saves else ():
        with suppress(OSError):  # a cache that is read-only cannot change either
            if any(snapshot.glob("*.json")):
                write_ref(snapshot.parents[1] / _REF, snapshot.name)


def pinned_commit(repository: str) -> str | None:
    folder = repository_folder(repository)
    with suppress(OSError, ValueError):
        if (scope := _scope.get()) and scope.follows_pins:
            commit = commit_of(folder / _REF)
            return commit if (folder / "snapshots" / commit).is_dir() else None
    return None


def note_opened(snapshot: Path) -> None:
    if scope := _scope.get():
        scope.opened.append(snapshot)
