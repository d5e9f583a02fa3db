"""Deletes a model from the Hugging Face cache. A repository's other models stay."""

import shutil
from pathlib import Path

from huggingface_hub import constants

from forerun.errors import ModelError
from forerun.loader.hub.refs import keep_gguf_files
from forerun.loader.local_models import LocalModel


class Removal:
    def __init__(self, model: LocalModel) -> None:
        cache = Path(constants.HF_HUB_CACHE)
        if model.store == "Ollama":
            name = model.name.removeprefix("ollama:")
            raise ModelError(f"{name} is Ollama's, and Forerun never changes its files; run `ollama rm {name}`")
        if model.store != "Hugging Face" or not model.paths[0].is_relative_to(cache):
            owner = "llama.cpp" if model.store == "Hugging Face" else model.store
            raise ModelError(f"{model.name} is {owner}'s, and Forerun never changes its files; delete it there")
        parts = [path.relative_to(cache).parts for path in model.paths]  # the repository, snapshots, a commit, a file
        self.folder, names = cache / parts[0][0], {one[3:] for one in parts}
        snapshots = self.folder / "snapshots"
        files = {path for path in snapshots.glob("*/**/*") if not path.is_dir()}
        if model.paths[0].suffix.lower() == ".gguf":
            self._links = {path for path in files if path.relative_to(snapshots).parts[1:] in names}
        else:
            self._links = {path for path in files if path.suffix.lower() != ".gguf"}
        kept = files - self._links
        self._is_whole = not any(path.suffix.lower() in (".gguf", ".safetensors", ".bin") for path in kept)
        targets = {path.resolve() for path in (files if self._is_whole else self._links)}
        targets -= set() if self._is_whole else {path.resolve() for path in kept}
        # A link may lead out of the repository, to a file that is not the cache's own.
        self._blobs = {path for path in targets if path.is_relative_to(self.folder.resolve()) and path.is_file()}
        self.bytes = sum(path.stat().st_size for path in self._blobs)

    def run(self) -> None:
        if self._is_whole and not self.folder.is_symlink():
            shutil.rmtree(self.folder)
            return
        for path in (*self._links, *self._blobs):
            path.unlink(missing_ok=True)
        keep_gguf_files(self.folder)
