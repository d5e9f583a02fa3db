"""Finds the GGUF file that a model's name stands for, and downloads it if the machine lacks it."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from huggingface_hub import constants

from forerun.errors import ModelError, OptionError
from forerun.loader.checkpoint import check_memory
from forerun.loader.gguf import stores
from forerun.loader.gguf.architectures import check_architecture
from forerun.loader.gguf.container import SPLIT_NAME, is_gguf, parts_of, read_gguf
from forerun.loader.gguf.ollama_store import OLLAMA, ollama_files, stored_name
from forerun.loader.hub.files import ModelFiles
from forerun.loader.hub.refs import keep_gguf_files, point_ref
from forerun.loader.purpose import refuse
from forerun.utils.files import is_path, user_path
from forerun.utils.log import notice_once

_REPOSITORY = re.compile(r"(?:hf\.co/|huggingface\.co/)?(\w[\w.-]*/[\w.-]+)")
_DRAFTERS = "mtp|eagle3|dflash|dspark"
_COMPANION = re.compile(rf"mmproj|(^|/)({_DRAFTERS})[-/]|^(?!.*Q\d).*imatrix", re.IGNORECASE)
# With such a word further on in its name, a file is a drafter, or a whole model that has one in it.
_MAY_BE_DRAFTER = re.compile(rf"(?<![a-z])({_DRAFTERS}|draft|assistant)(?![a-z])", re.IGNORECASE)
_COMPANION_ARCHITECTURES = re.compile(r"clip|eagle3|dflash|.*assistant")
_EMBEDDING_ARCHITECTURES = re.compile(r".*(bert|embed|encoder).*")
_LEAST_SHARE_LOADED: dict[str | None, float] = {"gemma4": 0.4}  # its per-layer embeddings stay in the file
_MAY_SEE = (None, "clip", "llama", "gemma3", "gemma4", "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
_USUAL_TYPES = ("Q4_K_M", "Q8_0")  # as in llama.cpp


def has_tag(name: str) -> bool:
    """The colon of a drive does not count."""
    return ":" in name[len(Path(name).anchor) if is_path(name) else 0 :]


def named_file(name: str, revision: str | None, must_fit: bool = True, with_mmproj: bool = False) -> list[Path] | None:
    """Its parts, if the name and this machine show it to be GGUF. A copy on the machine needs no network."""
    path, (place, _, tag) = user_path(name), name.rpartition(":") if has_tag(name) else ("", "", name)
    if path.is_dir():
        return None
    if path.is_file() or name.startswith(OLLAMA) or (place and user_path(place).is_dir()):
        if path.is_file() and not is_gguf(path):
            return None
        if revision:
            raise OptionError(f"{name} is on this machine, and only a model on the Hub has a revision; leave it out")
        if path.is_file():
            return beside(path)
        if name.startswith(OLLAMA):
            return ollama_files(name.removeprefix(OLLAMA))
        return file_among(ModelFiles(place), tag)
    if not (found := _REPOSITORY.fullmatch(place or name)) or (not place and name.lower().endswith(".gguf")):
        if name.lower().endswith(".gguf"):
            raise ModelError(f"there is no file {name}; one on the Hugging Face Hub is named as OWNER/MODEL:FILE.gguf")
        if re.fullmatch(r"\w[\w.-]*", place):
            raise ModelError(f"{name} is not a file, OWNER/MODEL:TYPE or in Ollama's store; run `ollama pull {name}`")
        return None
    repository, tag = found[1], tag if place and tag.lower() != "latest" else ""
    if repository == name:  # only its files show what it is
        return None
    if copy := copy_of(repository, tag, revision):
        return copy
    return file_among(ModelFiles(repository, revision=revision, with_configs=False), tag, must_fit, with_mmproj)


def in_ollama(name: str) -> str | None:
    """The full name of a model in Ollama's store, if the name can mean no other file on this machine."""
    place, colon, tag = name.partition(":")
    if name.startswith(OLLAMA) or is_path(name) or not place or any(user_path(one).exists() for one in (name, place)):
        return None
    found = _REPOSITORY.fullmatch(place)
    if not (stored := stored_name(name) or (found and colon and stored_name(f"hf.co/{found[1]}:{tag}"))):
        return None
    if found and (colon or found[1] != name):
        has_copy = bool(copy_of(found[1], "" if tag.lower() == "latest" else tag, None))
    else:  # such as gpt2, which is an id on the Hub too
        has_copy = not colon and any(stores.repository_folders(name))
    return None if has_copy else OLLAMA + stored


def file_among(files: ModelFiles, tag: str = "", must_fit: bool = True, with_mmproj: bool = False) -> list[Path]:
    """Of a folder or a repository. Only that file is downloaded, and perhaps its vision tower."""
    every = stores.gguf_files(files.folder) if files.listing is None else files.listing
    if (chosen := chosen_file(files.name, every, tag)) is None:
        if not (names := model_files(every)):
            raise ModelError(f"{files.name} has no GGUF file of a model; for its safetensors, give its name alone")
        problem = f"no GGUF file that matches {tag!r}" if tag else "several GGUF files"
        raise ModelError(f"{files.name} has {problem}; after a colon, name one of {', '.join(names)}")
    if not files.is_local and (copy := copy_of(files.name, chosen, files.revision)):
        return copy
    _check_before_download(files, chosen, must_fit)
    try:
        if with_mmproj:  # first, since a model that is here is not looked up again
            _fetch_mmproj(files, chosen)
        return [files.fetch(part) or files.folder / part for part in parts_of(chosen)]
    finally:  # a download that fails may have brought some parts
        if not files.is_local:
            point_ref(files.folder, files.revision)


def pull_mmproj(name: str, revision: str | None) -> None:
    """For a model of the Hub that was downloaded without it."""
    place, _, tag = name.partition(":")
    if not user_path(place).exists() and (found := _REPOSITORY.fullmatch(place)):
        files = ModelFiles(found[1], revision=revision, with_configs=False)
        if chosen := chosen_file(files.name, files.listing or (), "" if tag.lower() == "latest" else tag):
            _fetch_mmproj(files, chosen)


def _fetch_mmproj(files: ModelFiles, chosen: str) -> None:
    if files.gguf_architecture in _MAY_SEE and (names := by_type(files.listing or (), chosen)):
        files.fetch(names[0])


def by_type(names: Iterable[str], model: str) -> list[str]:
    """The mmproj files among them. Q8_0 is faster than 16 bits, so it comes first for a quantised model."""
    order = [*["Q8_0"] * bool(re.search(r"(?i)[-.]I?Q\d", model)), "F16", "BF16", "Q8_0", "F32"]

    def rank(name: str) -> int:
        return next((at for at, kind in enumerate(order) if _matching([Path(name).name], kind)), len(order))

    return sorted((one for one in names if re.search(r"(?i)mmproj[^/]*\.gguf$", one)), key=rank)


def _check_before_download(files: ModelFiles, chosen: str, must_fit: bool) -> None:
    """From what the Hub says of the repository. The architecture that it names may be that of a companion file."""
    name, architecture = f"{files.name}:{chosen}", files.gguf_architecture
    if files.task == "sentence-similarity" or _EMBEDDING_ARCHITECTURES.fullmatch(architecture or ""):
        refuse(name, "an embedding model")
    if architecture and not _COMPANION_ARCHITECTURES.fullmatch(architecture):
        check_architecture(name, architecture)
    size = sum(files.sizes.get(part, 0) for part in parts_of(chosen))
    if must_fit:
        check_memory(name, size, _LEAST_SHARE_LOADED.get(architecture, 1), may_quantize=False, may_offload=True)


def model_files(names: Iterable[str]) -> list[str]:
    """The first part of each model, without the files that go with one."""
    return [name for name in _first_parts(names) if not _COMPANION.search(name)]


def _first_parts(names: Iterable[str]) -> list[str]:
    return list(
        dict.fromkeys(SPLIT_NAME.sub(r"-00001-of-\2", one) for one in sorted(names) if one.lower().endswith(".gguf"))
    )


def copy_of(repository: str, tag: str, revision: str | None) -> list[Path] | None:
    """In the Hub's cache or LM Studio's folder. Of revisions, only a commit can be told there."""
    for *_, folder in stores.repository_folders(repository):
        if revision not in (None, folder.name):
            continue
        whole = [name for name, path in stores.gguf_files(folder).items() if all(map(stores.is_there, beside(path)))]
        if not (tag.lower().endswith(".gguf") or _MAY_BE_DRAFTER.search(repository)):
            whole = [name for name in whole if not _is_drafter(folder / name)]  # its model may not be here yet
        if chosen := chosen_file(repository, whole, tag):
            if folder.is_relative_to(constants.HF_HUB_CACHE):
                keep_gguf_files(folder.parents[1])
            return beside(folder / chosen)
    return None


def _is_drafter(path: Path) -> bool:
    if not _MAY_BE_DRAFTER.search(path.name):
        return False
    try:
        file = read_gguf(beside(path))
    except ModelError:  # opening it gives the reason
        return False
    has_first_layer = any(name.startswith("blk.0.") for name in file.tensors)
    return not has_first_layer or bool(
        _COMPANION_ARCHITECTURES.fullmatch(str(file.metadata.get("general.architecture")))
    )


def chosen_file(place: str, every: Collection[str], tag: str) -> str | None:
    """A file that goes with a model is chosen only by its own name."""
    if tag.lower().endswith(".gguf"):
        return _matching(_first_parts(every), tag)
    names = model_files(every)
    plain = [name for name in names if not _MAY_BE_DRAFTER.search(name)]
    if tag:
        return _matching(plain, tag) or _matching(names, tag)
    names = plain or names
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
