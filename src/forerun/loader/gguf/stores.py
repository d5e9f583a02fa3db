"""The Hub's cache and LM Studio's folder, in which GGUF files go by their repository. They are only read."""

import os
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from forerun.errors import ForerunError
from forerun.loader.json_files import read_json
from forerun.utils.files import expanded_path, read_text
from forerun.utils.log import notice_once


def gguf_files(folder: Path) -> dict[str, Path]:
    """By their paths within it. A split model often has a folder of its own."""
    found = (path for entry in entries(folder) for path in [entry, *entries(entry)])
    return {
        path.relative_to(folder).as_posix(): path for path in found if path.suffix.lower() == ".gguf" and is_there(path)
    }


def is_there(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (pathlib's raises within a folder that is closed to the user)


def repository_folders(repository: str | None = None) -> Iterator[tuple[str, str, Path]]:
    """The store, the repository and the folder of each copy, of one repository or of all. Names ignore case."""
    for store, folders in (("Hugging Face", _hub_snapshots), ("LM Studio", _lm_studio_folders)):
        for name, folder in folders():
            if repository is None or name.lower() == repository.lower():
                yield store, name, folder


def _hub_snapshots() -> Iterator[tuple[str, Path]]:
    """The newest of a repository comes first. llama.cpp uses the same layout."""
    for cache in dict.fromkeys(filter(None, (constants.HF_HUB_CACHE, os.environ.get("LLAMA_CACHE")))):
        for folder in (one for one in entries(expanded_path(cache)) if one.name.startswith("models--")):
            for snapshot in sorted(entries(folder / "snapshots"), key=_changed_at, reverse=True):
                yield folder.name.removeprefix("models--").replace("--", "/"), snapshot


def _changed_at(path: Path) -> int:
    try:
        return path.lstat().st_mtime_ns
    except OSError:
        return 0


def _lm_studio_folders() -> Iterator[tuple[str, Path]]:
    """Each is named as its repository on the Hub. The user can move LM Studio's home, and its models."""
    homes, roots = [expanded_path("~/.lmstudio"), expanded_path("~/.cache/lm-studio")], []
    try:
        if is_there(pointer := expanded_path("~/.lmstudio-home-pointer")):
            homes.insert(0, expanded_path(read_text(pointer).strip()))
        settings = (read_json(home / "settings.json") or {} for home in homes if is_there(home / "settings.json"))
        roots += [
            expanded_path(folder)
            for one in settings
            if (folder := one.get("downloadsFolder")) and isinstance(folder, str)
        ]
    except ForerunError as error:
        notice_once(f"only LM Studio's usual folder is searched, since {str(error).rpartition('; ')[0] or error}")
    for root in dict.fromkeys([*roots, *(home / "models" for home in homes)]):
        for folder in entries(root, depth=2):
            yield folder.relative_to(root).as_posix(), folder


def entries(folder: Path, depth: int = 1) -> list[Path]:
    """Another program's folder may be missing or closed, and that must not keep the others from being read."""
    try:
        found = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return []
    except OSError as error:
        if not os.path.isfile(folder):  # noqa: PTH113 (pathlib's may raise)
            notice_once(f"{folder} is not searched for models: {error.strerror}")
        return []
    return found if depth == 1 else [path for one in found for path in entries(one, depth - 1)]
