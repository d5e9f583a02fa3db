"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from forerun import system
from forerun.errors import HubUnreachableError, ModelError, OptionError, one_line
from forerun.loader.hub.addresses import from_address
from forerun.loader.hub.pins import note_opened, pinned_commit
from forerun.loader.hub.refs import keep_gguf_files, repository_folder
from forerun.utils.files import is_path, user_path
from forerun.utils.log import notice_once
from forerun.utils.progress import doing

# Without any of these that it has, a model would run differently. transformers downloads them all too.
_NEEDED_FILES = [
    "adapter_config.json",
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]
_SMALL_FILES = [
    *_NEEDED_FILES,
    "chat_template.json",
    "merges.txt",
    "model.safetensors.index.json",
    "modules.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer*",
    "vocab.json",
]
_CODE_FILES = ["*.py", "*.model", "*.tiktoken"]
_WAIT_WITH_A_COPY, _WAIT_WITHOUT = 3.0, 30.0  # seconds, for the Hub's first answer
_NO_MODEL = (
    "there is no model {}, as a folder or on the Hugging Face Hub; "
    "check the name, or run `hf auth login` if it is private"
)
_BY_STATUS = {
    401: _NO_MODEL,
    403: "the Hugging Face Hub forbids {} (403); check the name, your token's permissions, and any proxy or mirror",
    404: _NO_MODEL,
    429: "the Hugging Face Hub has had too many requests to send {} (429); wait, or run `hf auth login`",
}


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def is_unreachable(name: str) -> bool:
    """For a download that nobody asked for, which is worth only a short wait."""
    try:
        huggingface_hub.HfApi().model_info(name, timeout=_WAIT_WITH_A_COPY)
    except Exception as error:  # the client's HTTP library has changed between its versions
        return not _status(error)
    return False


class ModelFiles:
    """The small files come at once. Weights come on request, so a model can be refused before they do."""

    def __init__(
        self, name: str, with_code: bool = False, revision: str | None = None, with_configs: bool = True
    ) -> None:
        if revision is not None and not (revision and isinstance(revision, str)):
            raise OptionError(f"revision must be a branch, a tag or a commit, not {revision!r}")
        name, revision = from_address(name, revision)
        self.name, self.with_code, self.revision = name, with_code, revision
        self._wanted = revision  # or the commit that is pinned
        self._outage: Exception | None = None  # why the Hub's list of files is unknown
        self.listing: list[str] | None = None  # of the Hub's files
        self.sizes: dict[str, int] = {}  # of those, in bytes, as far as the Hub tells them
        self.gguf_architecture: str | None = None  # of one of them
        self.task: str | None = None  # the Hub's pipeline tag
        path = user_path(name)
        self.is_local = bool(name) and path.is_dir()
        if self.is_local and revision:
            raise OptionError(f"{name} is a folder, and only a model on the Hub has a revision; leave it out")
        if self.is_local:
            self.folder = path
        elif with_configs and (
            (":" in name and not is_path(name)) or (name.lower().endswith(".gguf") and path.is_file())
        ):
            raise ModelError(f"{name} names a GGUF file, which only a target or a draft model can be; use safetensors")
        elif path.is_file():
            raise ModelError(f"{name} is a file; give the folder that holds config.json and the safetensors weights")
        elif is_path(name):
            raise ModelError(f"there is no folder {name}; give a model's folder or its id on the Hugging Face Hub")
        else:
            self._wanted = revision or (pinned_commit(name) if with_configs else None)
            with self._hub_errors():
                self.folder = (
                    self._snapshot(_SMALL_FILES + (_CODE_FILES if with_code else []))
                    if with_configs
                    else self._place_in_cache()
                )
            if with_configs:
                note_opened(self.folder, revision)

    @property
    def is_offline(self) -> bool:
        return self._outage is not None

    @property
    def place(self) -> str:
        """The same whichever way the model is named, and as its files change."""
        return str(self.folder.resolve()) if self.is_local else "@".join(filter(None, (self.name, self.revision)))

    def has_only_gguf(self) -> bool:
        names = self.listing or [path.name for pattern in ("*", "*/*.gguf") for path in self.folder.glob(pattern)]
        kinds = {Path(name).suffix.lower() for name in names}
        if not (self.is_local or self.listing) and "tokenizer_config.json" in names:
            return False  # it may have safetensors that are not yet downloaded
        return ".gguf" in kinds and ".safetensors" not in kinds and "adapter_config.json" not in names

    def fetch(self, filename: str) -> Path | None:
        """The file's path, after a download with progress if need be. None if the model has no such file."""
        path, commit = self.folder / filename, self.folder.name  # which keeps weights and config together
        if path.is_file():
            return path
        if self.is_local:
            return None
        with self._hub_errors(filename), doing(f"downloading {filename} of {self.name}"):
            # Not a path, but not None either: the cache remembers that there is no such file.
            if not isinstance(huggingface_hub.try_to_load_from_cache(self.name, filename, revision=commit), str | None):
                return None
            if self._outage and not _status(self._outage):  # it may only be slow, and now there is no copy
                self._latest_commit(_WAIT_WITHOUT)
            try:
                return Path(huggingface_hub.hf_hub_download(self.name, filename, revision=commit))
            except errors.RemoteEntryNotFoundError:
                return None

    @property
    def without_adapter(self) -> Path:
        """For transformers, which would load a LoRA adapter that is stored beside the weights a second time."""
        if not (adapter := self.folder / "adapter_config.json").exists():
            return self.folder
        for path in set(self.folder.iterdir()) - {adapter}:  # each time, since weights come later
            if not os.path.lexists(self._copy / path.name):
                system.link(self._copy / path.name, path)
        return self._copy

    @cached_property
    def _copy(self) -> Path:
        copy = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, copy, ignore_errors=True)
        return copy

    def _snapshot(self, patterns: list[str]) -> Path:
        copy = self._copy_with(_NEEDED_FILES)
        if copy and all(path.suffix.lower() == ".gguf" or path.is_dir() for path in copy.iterdir()):
            copy = None  # it does not show what else the repository has
        try:
            commit = self._latest_commit(_WAIT_WITH_A_COPY if copy else _WAIT_WITHOUT)
        except Exception as error:  # the client's HTTP library has changed between its versions
            if copy is None:
                lacking = (one for one in _NEEDED_FILES if not self._copy_with([one]))
                with self._hub_errors(", ".join(lacking) if self._copy_with([]) else ""):
                    raise
            if not isinstance(error, errors.OfflineModeIsEnabled):
                cause = f"answers with {status}" if (status := _status(error)) else "does not answer"
                notice_once(f"the Hugging Face Hub {cause}, so {self.name} is used as it was downloaded")
            self._outage = error
            return copy
        folder = self._download(commit if copy and copy.name == commit else self._wanted, patterns)
        with suppress(OSError):  # it may have none of these files, and a ref to nothing spoils the client's scan
            folder.mkdir(parents=True, exist_ok=True)
        keep_gguf_files(folder.parents[1])
        return folder

    def _copy_with(self, patterns: list[str]) -> Path | None:
        """In the cache, unless it is known to lack one of these files."""
        try:
            return self._download(self._wanted, patterns, local_files_only=True)
        except errors.LocalEntryNotFoundError:
            return None

    def _download(self, revision: str | None, patterns: list[str], **more: Any) -> Path:
        arguments = {"revision": revision, "allow_patterns": patterns, "tqdm_class": _NoProgress, **more}
        return Path(huggingface_hub.snapshot_download(self.name, **arguments))

    def _place_in_cache(self) -> Path:
        """Of the latest commit. Nothing need be there yet."""
        return repository_folder(self.name) / "snapshots" / str(self._latest_commit(_WAIT_WITHOUT))

    def _latest_commit(self, seconds: float) -> str | None:
        """Asked before a download, which would wait for a silent Hub for ever."""
        info = huggingface_hub.HfApi().model_info(
            self.name, revision=self._wanted, timeout=seconds, files_metadata=True
        )
        self.listing = [file.rfilename for file in info.siblings or ()]
        self.sizes = {file.rfilename: file.size for file in info.siblings or () if file.size}
        self.gguf_architecture = (info.gguf or {}).get("architecture")
        self.task = info.pipeline_tag
        return info.sha

    @contextmanager
    def _hub_errors(self, filename: str = "") -> Iterator[None]:
        name = self.name
        try:
            yield
        except ModelError:
            raise
        except errors.HFValidationError as error:
            raise ModelError(f"{name!r} is neither a folder nor a Hugging Face id such as owner/name") from error
        except errors.GatedRepoError as error:
            raise ModelError(f"{name} is gated; accept its terms on the Hub, then run `hf auth login`") from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"{name} has no revision {self.revision!r}; give a branch, a tag or a commit") from error
        except Exception as error:
            if status := _status(error):
                other = f"the Hugging Face Hub fails to send {{}} ({status}); try again later"
                raise ModelError(_BY_STATUS.get(status, other).format(name)) from error
            is_network = isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled)
            if is_network or type(error).__module__.startswith("httpx"):
                lack = f" (it lacks {filename})" if filename else ""
                raise HubUnreachableError(
                    f"{name} is not wholly downloaded{lack}, and the Hugging Face Hub cannot be reached "
                    f"({type(error).__name__}); check the network and HF_HUB_OFFLINE, or give a folder"
                ) from error
            raise ModelError(f"downloading {name} failed ({one_line(error)}); check the network and disk") from error


def _status(error: BaseException) -> int | None:
    """With nothing in its cache, the client wraps whatever went wrong in one kind of error."""
    statuses = (getattr(getattr(one, "response", None), "status_code", None) for one in (error, error.__cause__))
    return next(filter(None, statuses), None)
