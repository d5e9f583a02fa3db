"""Finds the language models on this machine, with no network."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from forerun.errors import ModelError
from forerun.loader.checkpoint import Checkpoint
from forerun.loader.families import is_native
from forerun.loader.gguf import stores
from forerun.loader.gguf.checkpoint import GgufCheckpoint
from forerun.loader.gguf.names import beside, chosen_file, model_files
from forerun.loader.gguf.ollama_store import OLLAMA, files_in, ollama_manifests
from forerun.loader.json_files import read_json
from forerun.loader.purpose import check_writes_text
from forerun.loader.saved import SavedCheckpoint
from forerun.utils.names import plain_name

_CAUSAL = ("ForCausalLM", "LMHeadModel")


class LocalModel(NamedTuple):
    name: str  # as Forerun takes it
    store: str
    paths: list[Path]  # of its weights
    open: Callable[[], Checkpoint]
    settings: tuple[Path, ...] = ()  # other files or folders whose change makes it another model

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths if stores.is_there(path))


def local_models() -> list[LocalModel]:
    """Of two with one name, it has the one that the name would open."""
    found: dict[str, LocalModel] = {}
    for store, repository, folder in stores.repository_folders():
        for model in _in_folder(store, repository, folder):
            found.setdefault(model.name, model)
    return [*found.values(), *(_of_ollama(*one) for one in ollama_manifests().items())]


def by_plain_name() -> dict[str, LocalModel]:
    found: dict[str, LocalModel] = {}
    for model in local_models():
        found.setdefault(plain_name(model.name), model)
    return found


def among(name: str, names: Collection[str]) -> str | None:
    """All are plain. A GGUF file also goes by its type, as in OWNER/MODEL:Q4_K_M."""
    if name in names:
        return name
    repository, _, tag = name.removeprefix("hf.co/").partition(":")
    files = [one.partition(":")[2] for one in names if one.startswith(f"{repository}:") and one.endswith(".gguf")]
    return f"{repository}:{file}" if files and (file := chosen_file(repository, files, tag)) else None


def _in_folder(store: str, repository: str, folder: Path) -> Iterator[LocalModel]:
    for file in model_files(files := stores.gguf_files(folder)):
        name, paths = f"{repository}:{file}", beside(files.get(file, folder / file))
        yield LocalModel(name, store, paths, functools.partial(_gguf, name, paths))
    weights = [path for path in stores.entries(folder) if path.match("model*.safetensors")]
    if weights and _is_language_model(folder):
        name = repository if store == "Hugging Face" else str(folder)
        yield LocalModel(name, store, weights, functools.partial(_saved, name, folder), (folder,))


def _is_language_model(folder: Path) -> bool:
    """If its config is damaged, opening it says so."""
    try:
        config = read_json(folder / "config.json") or {}
        return is_native(config) or any(ending in str(config.get("architectures")) for ending in _CAUSAL)
    except Exception:
        return True


def _gguf(name: str, paths: list[Path]) -> Checkpoint:
    (checkpoint := GgufCheckpoint(name, paths)).open_tower()
    return checkpoint


def _saved(name: str, folder: Path) -> Checkpoint:
    check_writes_text(name, folder)
    checkpoint = SavedCheckpoint(folder)
    checkpoint.name = name
    return checkpoint


def _of_ollama(name: str, manifest: Path) -> LocalModel:
    paths, whole = [], OLLAMA + name
    with suppress(ModelError, MemoryError):  # opening it gives the reason
        paths = files_in(name, manifest)
    return LocalModel(whole, "Ollama", paths, lambda: _gguf(whole, files_in(name, manifest)), (manifest,))
