"""Keeps a server at the revision that it last ran, whatever the Hub or another program does to `main`.

A pin is a ref in the Hub's cache, so it also keeps its snapshot from `hf cache prune`.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from forerun.loader.hub.refs import commit_of, repository_folder, write_ref

_FOLDER = "refs/forerun-serve"


class _Scope(NamedTuple):
    follows_pins: bool
    opened: dict[Path, str]  # the commit for each pin


_scope: ContextVar[_Scope | None] = ContextVar("pins", default=None)


@contextmanager
def pinned_revisions(follows: bool = True, saves: bool = True) -> Iterator[None]:
    """For each model that the block opens. Pins are saved only if the block succeeds."""
    token = _scope.set(scope := _Scope(follows, {}))
    try:
        yield
    finally:
        _scope.reset(token)
    for pin, commit in scope.opened.items() if saves else ():
        with suppress(OSError):  # a cache that is read-only cannot change either
            write_ref(pin, commit)


def pinned_commit(repository: str) -> str | None:
    """Of safetensors. With no pin and no Hub, `main` serves only if its weights are there."""
    if not ((scope := _scope.get()) and scope.follows_pins):
        return None
    folder = repository_folder(repository)
    with suppress(OSError, ValueError):
        if pinned := _snapshot_of(_pin(folder, "")):
            return pinned.name
        whole = {path.parent for path in folder.glob("snapshots/*/model*.safetensors")}
        if whole and constants.HF_HUB_OFFLINE and _snapshot_of(folder / "refs/main") not in whole:
            return max(whole, key=lambda snapshot: snapshot.stat().st_mtime_ns).name
    return None


def note_opened(snapshot: Path, revision: str | None) -> None:
    """A revision that the user names moves a pin only where pins are being updated."""
    if (scope := _scope.get()) and not (revision and scope.follows_pins) and any(snapshot.glob("*config.json")):
        scope.opened[_pin(snapshot.parents[1], "")] = snapshot.name


def pinned_files(paths: list[Path], revision: str | None) -> list[Path]:
    """For the parts of a GGUF file. A repository's files may be of different commits, so each has its own pin."""
    cache = Path(constants.HF_HUB_CACHE)
    if not ((scope := _scope.get()) and paths[0].is_relative_to(cache)) or (revision and scope.follows_pins):
        return paths
    places = [path.relative_to(cache).parts for path in paths]  # the repository, snapshots, a commit, and the file
    if places[0][1:2] != ("snapshots",):
        return paths
    pin, commit = _pin(cache / places[0][0], "/".join(places[0][3:])), places[0][2]
    if scope.follows_pins and (snapshot := _snapshot_of(pin)):
        pinned = [snapshot.joinpath(*place[3:]) for place in places]
        if all(path.is_file() for path in pinned):
            return pinned
    scope.opened[pin] = commit
    return paths


def _pin(repository: Path, file: str) -> Path:
    return repository / _FOLDER / (hashlib.sha256(ascii(file).encode()).hexdigest()[:16] if file else "model")


def _snapshot_of(ref: Path) -> Path | None:
    repository = next(one for one in ref.parents if one.name == "refs").parent
    with suppress(OSError):
        if (snapshot := repository / "snapshots" / commit_of(ref)).is_dir():
            return snapshot
    return None
