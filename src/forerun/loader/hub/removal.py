"""Deletes a model from the Hugging Face cache. Whatever else its repository holds there stays."""

import difflib
import re
import shutil
from pathlib import Path

from huggingface_hub import constants

from forerun.errors import ModelError
from forerun.loader.gguf.ollama_store import OLLAMA
from forerun.loader.hub.refs import keep_gguf_files, repository_folder
from forerun.loader.local_models import LocalModel, local_models
from forerun.utils.names import plain_name

# Files that are of no use once a repository's last model has gone.
_COMPANION = re.compile(r".*\.(json|jinja|py|model|tiktoken)|merges\.txt|README\.md|\.gitattributes|.*mmproj.*\.gguf")


class Removal:
    """A name must fit exactly one model, or a repository in the cache that holds none that is listed."""

    def __init__(self, name: str) -> None:
        models, cache = local_models(), Path(constants.HF_HUB_CACHE)
        model = _named(name, models)
        if model:
            _check_is_ours(model, cache)
        parts = [path.relative_to(cache).parts for path in model.paths] if model else []  # the file's are from [3]
        self.name, self.folder = (model.name, cache / parts[0][0]) if model else (name, repository_folder(name))
        snapshots, names = self.folder / "snapshots", {one[3:] for one in parts}
        files = {path: path.relative_to(snapshots).parts for path in snapshots.glob("*/**/*") if not path.is_dir()}
        self._links = {path for path, place in files.items() if place[1:] in names or not model}
        kept = files.keys() - self._links
        is_rest = all(_COMPANION.fullmatch(path.name) for path in kept) and not any(self.folder.glob("*/*.incomplete"))
        self._is_whole = not model or (is_rest and not self.folder.is_symlink())
        targets = {path.resolve() for path in self._links} - {path.resolve() for path in kept}
        targets = {path.resolve() for path in self.folder.rglob("*")} if self._is_whole else targets
        # A link may lead out of the repository, to a file that is not the cache's own.
        self._blobs = {path for path in targets if path.is_relative_to(self.folder.resolve()) and path.is_file()}
        self.bytes = sum(path.stat().st_size for path in self._blobs)
        self.revisions = len({files[path][0] for path in self._links})
        for other in models:
            if not self._links.issuperset(other.paths) and any(path.resolve() in self._blobs for path in other.paths):
                raise ModelError(f"{other.store}'s {other.name} is a link to the files of {self.name}; delete it first")

    def run(self) -> None:
        if self._is_whole:
            shutil.rmtree(self.folder)
            return
        for path in (*self._links, *self._blobs):
            path.unlink(missing_ok=True)
        keep_gguf_files(self.folder)


def _named(name: str, models: list[LocalModel]) -> LocalModel | None:
    plain, (repository, _, tag) = plain_name(name), name.lower().partition(":")
    models = [one for one in models if one.store == "Ollama" or not name.lower().startswith(OLLAMA)]
    files = [one for one in models if one.name.lower().startswith(f"{repository}:") and one.store != "Ollama"]
    of_type = re.compile(rf"[-./:]{re.escape(tag)}[-.]", re.IGNORECASE)
    fitting = (
        [one for one in models if one.name == name]
        or [one for one in models if plain_name(one.name) == plain]
        or [one for one in files if not tag or of_type.search(one.name[len(repository) :])]
    )
    if len(fitting) > 1:
        raise ModelError(f"{name} fits {' and '.join(one.name for one in fitting)}; name one of those")
    if fitting or (re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) and repository_folder(name).is_dir()):
        return next(iter(fitting), None)
    known = {plain_name(one.name): one.name for one in models}
    near = "".join(f"did you mean {known[one]}? " for one in difflib.get_close_matches(plain, known, 1))
    raise ModelError(f"there is no model {name} on this machine; {near}`forerun models` lists them")


def _check_is_ours(model: LocalModel, cache: Path) -> None:
    if model.store == "Ollama":
        name = model.name.removeprefix(OLLAMA)
        raise ModelError(f"{name} is Ollama's, and Forerun never changes its files; run `ollama rm {name}`")
    if model.store != "Hugging Face" or not model.paths[0].is_relative_to(cache):
        owner = "llama.cpp" if model.store == "Hugging Face" else model.store
        raise ModelError(f"{model.name} is {owner}'s, and Forerun never changes its files; delete it there")
