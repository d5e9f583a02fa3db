"""Finds the language models on this machine, with no network."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from forerun.errors import ModelError
from forerun.loader.checkpoint import Checkpoint
from forerun.loader.families import is_native
from forerun.loader.gguf import stores
from forerun.loader.gguf.checkpoint import GgufCheckpoint
from forerun.loader.gguf.names import beside, model_files
from forerun.loader.gguf.ollama_store import OLLAMA, files_in, ollama_manifests
from forerun.loader.json_files import read_json
from forerun.loader.purpose import check_writes_text
from forerun.loader.saved import SavedCheckpoint

_CAUSAL = ("ForCausalLM", "LMHeadModel")


class LocalModel(NamedTuple):
    name: str  # as Forerun takes it
    store: str
    paths: list[Path]  # of its weights
    open: Callable[[], Checkpoint]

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


def _in_folder(store: str, repository: str, folder: Path) -> Iterator[LocalModel]:
    for file in model_files(files := stores.gguf_files(folder)):
        name, paths = f"{repository}:{file}", beside(files.get(file, folder / file))
        yield LocalModel(name, store, paths, functools.partial(GgufCheckpoint, name, paths))
    weights = [path for path in stores.entries(folder) if path.match("model*.safetensors")]
    if weights and _is_language_model(folder):
        name = repository if store == "Hugging Face" else str(folder)
        yield LocalModel(name, store, weights, functools.partial(_saved, name, folder))


def _is_language_model(folder: Path) -> bool:
    """If its config is damaged, opening it says so."""
    try:
        config = read_json(folder / "config.json") or {}
        return is_native(config) or any(ending in str(config.get("architectures")) for ending in _CAUSAL)
    except Exception:
        return True


def _saved(name: str, folder: Path) -> Checkpoint:
    check_writes_text(name, folder)
    checkpoint = SavedCheckpoint(folder)
    checkpoint.name = name
    return checkpoint


def _of_ollama(name: str, manifest: Path) -> LocalModel:
    paths, whole = [], OLLAMA + name
    with suppress(ModelError, MemoryError):  # opening it gives the reason
        paths = files_in(name, manifest)
    return LocalModel(whole, "Ollama", paths, lambda: GgufCheckpoint(whole, files_in(name, manifest)))
