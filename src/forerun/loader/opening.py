"""Opens a model by its name, whichever kind of files it has."""

import os
from pathlib import Path

from forerun.errors import ModelError, OptionError, check_flag
from forerun.loader.checkpoint import Checkpoint
from forerun.loader.gguf.checkpoint import GgufCheckpoint
from forerun.loader.gguf.names import copy_of, file_among, has_tag, in_ollama, named_file
from forerun.loader.hub.addresses import from_address
from forerun.loader.hub.files import ModelFiles
from forerun.loader.hub.pins import pinned_files
from forerun.loader.purpose import check_writes_text
from forerun.loader.saved import SavedCheckpoint
from forerun.utils.files import user_path
from forerun.utils.log import notice


def open_checkpoint(
    model: str | os.PathLike[str],
    trust_remote_code: bool = False,
    revision: str | None = None,
    lora: str | os.PathLike[str] | None = None,
    must_fit: bool = True,
    mmproj: str | os.PathLike[str] | None = "none",
) -> Checkpoint:
    """If it `must_fit`, a GGUF file that is larger than memory is refused before its download.

    `mmproj` is the file with a GGUF model's vision tower. With None, it is looked for, and downloaded with the model.
    """
    if not isinstance(model, str | os.PathLike):
        raise OptionError(f"a model is a Hugging Face id, a folder or a GGUF file, not {model!r}")
    name, revision = from_address(os.fspath(model), revision)
    trusts_code = check_flag("trust_remote_code", trust_remote_code)
    is_hub_id = name.count("/") == 1 and ":" not in name  # Ollama's store serves only if the Hub does not
    if not (revision or is_hub_id) and (stored := in_ollama(name)):
        notice(f"using {stored}")
        name = stored
    if has_tag(name) and not user_path(name).is_dir():  # before a download
        _refuse_lora(name, lora)
    try:
        found = named_file(name, revision, must_fit, mmproj is None) or _files_or_copy(name, trusts_code, revision)
    except ModelError as error:
        if revision or not is_hub_id or not (stored := in_ollama(name)):
            raise
        notice(f"using {stored}, since {str(error).partition(';')[0]}")
        return open_checkpoint(stored, trusts_code, lora=lora, mmproj=mmproj)
    if isinstance(found, ModelFiles) and not found.has_only_gguf():
        check_writes_text(name, found.folder)
        if mmproj not in (None, "none"):
            raise OptionError(f"{name} is not GGUF, so any vision tower is among its own weights; leave mmproj out")
        return SavedCheckpoint(found, trusts_code, lora=lora)
    _refuse_lora(name, lora)
    paths = file_among(found, "", must_fit, mmproj is None) if isinstance(found, ModelFiles) else found
    checkpoint = GgufCheckpoint(name, paths if user_path(name).exists() else pinned_files(paths, revision))
    checkpoint.trusts_code = trusts_code  # for a draft model
    if mmproj != "none":
        checkpoint.open_tower(None if mmproj is None else user_path(mmproj))
    return checkpoint


def _files_or_copy(name: str, trusts_code: bool, revision: str | None) -> ModelFiles | list[Path]:
    """A GGUF file on this machine serves where the Hub cannot say what the repository holds."""
    try:
        return ModelFiles(name, trusts_code, revision)
    except ModelError as error:
        if copy := copy_of(name, "", revision):
            notice(f"{name} is taken to be the GGUF file on this machine, since {str(error).partition(';')[0]}")
            return copy
        raise


def _refuse_lora(name: str, lora: object) -> None:
    if lora not in (None, "none"):
        raise OptionError(f"{name} is GGUF, and an adapter is merged only into safetensors; use that checkpoint")
