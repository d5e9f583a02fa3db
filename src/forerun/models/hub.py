"""Finds a model's files, in a folder or on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from forerun.errors import ModelError, one_line
from forerun.models.awq import REMEDY
from forerun.textfile import user_path

_SMALL_FILES = [
    "added_tokens.json",
    "additional_chat_templates/*",
    "chat_template.*",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors.index.json",
    "special_tokens_map.json",
    "tokenizer*",
    "vocab.json",
]
_CODE_FILES = ["*.py", "*.model", "*.tiktoken"]


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


class ModelFiles:
    """The small files come at once. Weights come on request, so a model can be refused before they do."""

    def __init__(self, name: str, with_code: bool = False) -> None:
        self.name = name
        path = user_path(name)
        self.is_local = bool(name) and path.is_dir()
        if self.is_local:
            self.folder = path
        elif name.lower().endswith(".gguf"):
            raise ModelError(f"{name} is a GGUF file, which Forerun does not read; {REMEDY}")
        elif path.is_file():
            raise ModelError(f"{name} is a file; give the folder that holds config.json and the safetensors weights")
        elif name.startswith(("/", ".", "~")):
            raise ModelError(f"there is no folder {name}; give a model's folder or its id on the Hugging Face Hub")
        else:
            patterns = _SMALL_FILES + _CODE_FILES * with_code
            with self._hub_errors():
                folder = huggingface_hub.snapshot_download(name, allow_patterns=patterns, tqdm_class=_NoProgress)
            self.folder = Path(folder)

    def has_only_gguf(self) -> bool:
        """On the Hub, by the name, which by custom ends so."""
        if not self.is_local:
            return self.name.lower().endswith("gguf") and not (self.folder / "tokenizer_config.json").is_file()
        return any(self.folder.glob("*.gguf")) and not any(self.folder.glob("*.safetensors"))

    def fetch(self, filename: str) -> Path | None:
        """The file's path, after a download with progress if need be. None if the model has no such file."""
        path = self.folder / filename
        if path.is_file():
            return path
        if self.is_local:
            return None
        with self._hub_errors():
            try:
                # A snapshot's folder is named for its commit, which keeps weights and config together.
                return Path(huggingface_hub.hf_hub_download(self.name, filename, revision=self.folder.name))
            except errors.RemoteEntryNotFoundError:
                return None

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        name = self.name
        try:
            yield
        except errors.HFValidationError as error:
            raise ModelError(f"{name!r} is neither a folder nor a Hugging Face id such as owner/name") from error
        except errors.GatedRepoError as error:
            raise ModelError(f"{name} is gated; accept its terms on the Hub, then run `hf auth login`") from error
        except Exception as error:
            # With nothing in its cache, the client wraps whatever went wrong in one kind of error.
            statuses = {getattr(getattr(e, "response", None), "status_code", None) for e in (error, error.__cause__)}
            if statuses & {401, 403, 404}:
                raise ModelError(
                    f"there is no model {name}, as a folder or on the Hugging Face Hub; "
                    "check the name, or run `hf auth login` if it is private"
                ) from error
            if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
                raise ModelError(
                    f"{name} is not downloaded and the Hugging Face Hub cannot be reached; "
                    "check the network and HF_HUB_OFFLINE, or give a folder"
                ) from error
            raise ModelError(f"downloading {name} failed ({one_line(error)}); check the network and disk") from error
