"""Finds the GGUF file that a model's name stands for, and downloads it if the machine lacks it."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from forerun.errors import ModelError, OptionError
from forerun.loader.checkpoint import check_memory
from forerun.loader.gguf import stores
from forerun.loader.gguf.architectures import check_architecture
from forerun.loader.gguf.container import SPLIT_NAME, is_gguf, parts_of
from forerun.loader.hub import ModelFiles
from forerun.utils.files import user_path
from forerun.utils.log import notice_once

_REPOSITORY = re.compile(r"(?:hf\.co/|huggingface\.co/)?(\w[\w.-]*/[\w.-]+)")
_COMPANION = re.compile(r"mmproj|(^|/)(mtp|eagle3|dflash|dspark)-|^(?!.*Q\d).*imatrix", re.IGNORECASE)
_COMPANION_ARCHITECTURES = ("clip", "eagle3", "dflash")
_LEAST_SHARE_LOADED: dict[str | None, float] = {"gemma4": 0.4}  # its per-layer embeddings stay in the file
_USUAL_TYPES = ("Q4_K_M", "Q8_0")  # as in llama.cpp


def named_file(name: str, revision: str | None, must_fit: bool = True) -> list[Path] | None:
    """Its parts, if the name and this machine show it to be GGUF. A copy on the machine needs no network."""
    path, (place, _, tag) = user_path(name), name.rpartition(":")
    if path.is_dir():
        return None
    if path.is_file() or name.startswith(stores.OLLAMA) or (place and user_path(place).is_dir()):
        if path.is_file() and not is_gguf(path):
            return None
        if revision:
            raise OptionError(f"{name} is on this machine, and only a model on the Hub has a revision; leave it out")
        if path.is_file():
            return beside(path)
        if name.startswith(stores.OLLAMA):
            return [stores.ollama_file(name.removeprefix(stores.OLLAMA), warns=True)]
        return file_among(ModelFiles(place), tag)
    if not (found := _REPOSITORY.fullmatch(place or name)) or (not place and name.lower().endswith(".gguf")):
        if name.lower().endswith(".gguf"):
            raise ModelError(f"there is no file {name}; one on the Hugging Face Hub is named as OWNER/MODEL:FILE.gguf")
        if re.fullmatch(r"\w[\w.-]*", place):
            raise ModelError(f"{name} is neither a file nor OWNER/MODEL:TYPE; for Ollama's model, write ollama:{name}")
        return None
    repository, tag = found[1], tag if place else ""
    if repository == name:  # only its files show what it is
        return None
    if copy := copy_of(repository, tag, revision):
        return copy
    return file_among(ModelFiles(repository, revision=revision, with_configs=False), tag, must_fit)


def file_among(files: ModelFiles, tag: str = "", must_fit: bool = True) -> list[Path]:
    """Of a folder or a repository. Only that file is downloaded."""
    names = model_files(stores.gguf_files(files.folder) if files.listing is None else files.listing)
    if (chosen := _chosen(files.name, names, tag)) is None:
        if not names:
            raise ModelError(f"{files.name} has no GGUF file of a model; for its safetensors, give its name alone")
        problem = f"no GGUF file that matches {tag!r}" if tag else "several GGUF files"
        raise ModelError(f"{files.name} has {problem}; after a colon, name one of {', '.join(names)}")
    if not files.is_local and (copy := copy_of(files.name, chosen, files.revision)):
        return copy
    _check_before_download(files, chosen, must_fit)
    return [files.fetch(part) or files.folder / part for part in parts_of(chosen)]


def _check_before_download(files: ModelFiles, chosen: str, must_fit: bool) -> None:
    """From what the Hub says of the repository. The architecture that it names may be that of a companion file."""
    name, architecture = f"{files.name}:{chosen}", files.gguf_architecture
    if architecture and architecture not in _COMPANION_ARCHITECTURES:
        check_architecture(name, architecture)
    size = sum(files.sizes.get(part, 0) for part in parts_of(chosen))
    if must_fit:
        check_memory(name, size, _LEAST_SHARE_LOADED.get(architecture, 1), may_quantize=False, may_offload=True)


def model_files(names: Iterable[str]) -> list[str]:
    """The first part of each model, without the files that go with one."""
    found = (name for name in sorted(names) if name.lower().endswith(".gguf") and not _COMPANION.search(name))
    return list(dict.fromkeys(parts_of(name)[0] for name in found))


def copy_of(repository: str, tag: str, revision: str | None) -> list[Path] | None:
    """In the Hub's cache or LM Studio's folder. Of revisions, only a commit can be told there."""
    for *_, folder in stores.repository_folders(repository):
        whole = [name for name, path in stores.gguf_files(folder).items() if all(map(Path.is_file, beside(path)))]
        if revision in (None, folder.name) and (chosen := _chosen(repository, model_files(whole), tag)):
            return beside(folder / chosen)
    return None


def _chosen(place: str, names: Collection[str], tag: str) -> str | None:
    if tag:
        return _matching(names, tag)
    usual = next(filter(None, (_matching(names, one) for one in _USUAL_TYPES)), None)
    if chosen := usual or (min(names) if len(names) == 1 else None):
        notice_once(f"using {chosen} of {place}; a type or a file's name after a colon chooses another")
    return chosen


def _matching(names: Collection[str], tag: str) -> str | None:
    """A file's name, or a type, which stands between dots or dashes. So F16 is not BF16, and Q4_K is not Q4_K_M."""
    if tag.lower().endswith(".gguf"):
        wanted = SPLIT_NAME.sub("", tag).lower()
        whole = {SPLIT_NAME.sub("", name).lower(): name for name in names}
        return whole.get(wanted) or next((name for one, name in whole.items() if one.endswith(f"/{wanted}")), None)
    matches = [name for name in names if re.search(rf"(^|[-./]){re.escape(tag)}[-.]", name, re.IGNORECASE)]
    if len(matches) > 1:
        notice_once(f"{', '.join(matches)} all match {tag}, and the first is used; a file's name chooses another")
    return next(iter(matches), None)


def beside(path: Path) -> list[Path]:
    """All parts of the model that the file belongs to."""
    return [path.with_name(part) for part in parts_of(path.name)]
