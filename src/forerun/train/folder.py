"""The folder that a run writes to. Until its result is whole, all that the run keeps is in `unfinished`."""

import io
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from forerun.errors import OptionError, check_version, one_line
from forerun.utils.files import holding, write_atomically

_VERSION = 1
_LOCK = ".forerun.lock"
_PARTIAL = ".forerun-*"  # what a kill leaves of an atomic write


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One run has it at a time."""
    if folder.exists() and not folder.is_dir():
        raise OptionError(f"--out {folder} is a file; give a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(holding(folder / _LOCK))
        except TimeoutError:
            raise OptionError(f"another run is writing to {folder}; wait for it, or give another folder") from None
        for pattern in (_PARTIAL, f"unfinished/{_PARTIAL}", f"unfinished/samples/{_PARTIAL}"):
            for path in folder.glob(pattern):
                path.unlink()
        yield


def check_holds_only(folder: Path, *patterns: str) -> None:
    others = set(folder.glob("[!.]*")).difference(*map(folder.glob, patterns))
    if others:
        raise OptionError(f"{folder} already holds {min(others).name}; give a new --out, so that nothing is lost")


class RunFolder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._work = folder, folder / "unfinished"
        self._checkpoint, self._result, self.samples = (
            self._work / name for name in ("checkpoint.pt", "result", "samples")
        )
        self._settings: dict[str, Any] = {}
        self.state: dict[str, Any] = {}  # what `save` was last given
        if self._checkpoint.exists():
            self._read()
        else:
            check_holds_only(self._work)
        if "result" not in self.state:
            check_holds_only(folder, "unfinished")

    def begin(self, settings: dict[str, Any]) -> None:
        for name in self._settings and self._settings | settings:  # an earlier release had fewer
            if settings.get(name) != (theirs := self._settings.get(name)):
                raise OptionError(
                    f"the run in {self._folder} began with another {name} ({theirs}, not {settings.get(name)}); "
                    "repeat its command, or give a new --out"
                )
        self._settings = settings

    def save(self, state: dict[str, Any]) -> None:
        self._work.mkdir(exist_ok=True)
        torch.save({"version": _VERSION, "settings": self._settings, "state": state}, buffer := io.BytesIO())
        write_atomically(self._checkpoint, buffer.getbuffer())

    def hold_result(self, write: Callable[[Path], None], result: dict[str, Any]) -> None:
        shutil.rmtree(self._result, ignore_errors=True)
        self._result.mkdir()
        write(self._result)
        for path in self._result.iterdir():
            if path.is_file():
                shutil.copymode(self._checkpoint, path)  # safetensors makes its files private
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        self.save({"result": result})

    def finish(self) -> None:
        """It can be repeated after a kill. The weights come last, since a folder with weights is taken for whole."""
        for path in sorted(self._result.glob("*"), key=lambda path: "safetensors" in path.name):
            if (self._folder / path.name).exists():
                raise OptionError(f"{self._folder} already holds {path.name}; move that away, and run this again")
            path.rename(self._folder / path.name)
        for path in [*self.samples.glob("*-??????.safetensors"), self._checkpoint]:
            path.unlink()
        for folder in (self.samples, self._result, self._work):
            with suppress(OSError):  # it was never made, or someone has put more in it
                folder.rmdir()

    def _read(self) -> None:
        try:
            saved = torch.load(self._checkpoint, "cpu", weights_only=True)
            version, self._settings, self.state = saved["version"], dict(saved["settings"]), dict(saved["state"])
        except Exception as error:  # torch raises errors of many types for a damaged file
            raise OptionError(f"{self._checkpoint} is damaged ({one_line(error)}); give a new --out") from error
        check_version(self._checkpoint, version, _VERSION)
