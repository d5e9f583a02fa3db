"""The folder that a run writes to. Until the head is whole, all that the run keeps is in `unfinished`."""

import io
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import torch
from safetensors.torch import save
from torch import Tensor

from forerun.errors import OptionError, one_line
from forerun.textfile import write_atomically

_VERSION = 1
_LOCK = ".forerun.lock"
_PARTIAL = ".forerun-*"  # what a kill leaves of an atomic write


@contextmanager
def claimed(folder: Path, *ours: str) -> Iterator[None]:
    """It must be empty, or hold something that matches one of these patterns. One run has it at a time."""
    if folder.exists() and not folder.is_dir():
        raise OptionError(f"--out {folder} is a file; give a folder")
    folder.mkdir(parents=True, exist_ok=True)
    is_ours = any(next(folder.glob(pattern), None) for pattern in ours)
    if not is_ours and (others := [path.name for path in folder.iterdir() if not path.name.startswith(".")]):
        raise OptionError(f"--out {folder} already holds {min(others)}; give a new folder, so that nothing is lost")
    try:
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise OptionError(f"another run is writing to {folder}; wait for it, or give another folder") from None
    with lock:
        try:
            for pattern in (_PARTIAL, f"unfinished/**/{_PARTIAL}"):
                for path in folder.glob(pattern):
                    path.unlink()
            yield
        finally:
            (folder / _LOCK).unlink(missing_ok=True)


class HeadFolder:
    MARK = "unfinished/checkpoint.pt"

    def __init__(self, folder: Path) -> None:
        self._folder, self._checkpoint = folder, folder / self.MARK
        self.samples = self._checkpoint.with_name("samples")

    def resume(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        """What `save` was last given, if it was given these settings."""
        if not self._checkpoint.exists():
            return None
        try:
            saved = torch.load(self._checkpoint, "cpu", weights_only=True)
            version, theirs, state = saved["version"], saved["settings"], dict(saved["state"])
        except Exception as error:  # torch raises errors of many types for a damaged file
            raise OptionError(f"{self._checkpoint} is damaged ({one_line(error)}); give a new --out") from error
        if version != _VERSION:
            raise OptionError(f"{self._checkpoint} has version {version} of the format; upgrade Forerun")
        for name, value in settings.items():
            if theirs.get(name) != value:
                raise OptionError(
                    f"the run in {self._folder} began with another {name} ({theirs.get(name)}, not {value}); "
                    "repeat its command, or give a new --out"
                )
        return state

    def save(self, settings: dict[str, Any], state: dict[str, Any]) -> None:
        self._checkpoint.parent.mkdir(exist_ok=True)
        torch.save({"version": _VERSION, "settings": settings, "state": state}, buffer := io.BytesIO())
        write_atomically(self._checkpoint, buffer.getvalue())

    def finish(self, config: dict[str, Any], tensors: dict[str, Tensor], card: str) -> None:
        """The weights come last, since a folder with weights is taken for a head."""
        stored = {
            name: (tensor.bfloat16() if tensor.is_floating_point() else tensor).cpu().contiguous()
            for name, tensor in tensors.items()
        }
        write_atomically(self._folder / "README.md", card.encode(errors="backslashreplace"))
        write_atomically(self._folder / "config.json", json.dumps(config, indent=2).encode())
        write_atomically(self._folder / "model.safetensors", save(stored, {"format": "pt"}))
        shutil.rmtree(self.samples, ignore_errors=True)
        shutil.rmtree(self._checkpoint.parent)
