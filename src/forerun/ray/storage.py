"""A job's files in any storage that Ray reads, such as s3:// or gs://. The job itself works on local copies."""

import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow
from pyarrow import fs

from forerun.batch.input_file import InputFile, copied, without_secrets
from forerun.batch.job import Job
from forerun.batch.outputs import UNFINISHED, Output, open_output
from forerun.errors import OptionError, one_line

_UPLOAD_SECONDS = 10  # at least, between two objects of results


@contextmanager
def opened(uri: str, encoding: str | None) -> Iterator[InputFile]:
    with _errors_of(uri):
        store, path = fs.FileSystem.from_uri(uri)
        source = store.open_input_stream(path, compression=None)
    with source, copied(source, without_secrets(uri), encoding) as file:
        yield file


@contextmanager
def open_remote_output(uri: str, job: Job) -> Iterator[Output]:
    """An object cannot grow, so the results so far are a folder of small ones beside it."""
    with tempfile.TemporaryDirectory(prefix="forerun-") as folder:
        local, remote = Path(folder, "results"), _Remote(uri)
        log = Path(f"{local}{UNFINISHED}") if job.make_writer else local
        with _errors_of(uri):
            remote.fetch(local, log)
        try:
            with open_output(local, without_secrets(uri), job.source, job.make_writer) as output:
                output.log.listeners.append(remote.add)
                yield output
        finally:
            remote.upload_waiting()
        with _errors_of(uri):
            remote.publish(local, keeps_parts=log != local and log.exists())


class _Remote:
    def __init__(self, uri: str) -> None:
        with _errors_of(uri):
            self._store, self._path = fs.FileSystem.from_uri(uri)
        self._uri, self._parts = uri, self._path + UNFINISHED
        self._waiting, self._uploaded = list[bytes](), 0.0

    def fetch(self, local: Path, log: Path) -> None:
        """With their times, which tell whether someone has saved the table since."""
        if (whole := self._store.get_file_info(self._path)).is_file:
            self._append(self._path, local)
            os.utime(local, ns=(whole.mtime_ns or 0,) * 2)
        parts = self._store.get_file_info(fs.FileSelector(self._parts, allow_not_found=True))
        if parts := [part for part in parts if part.extension == "jsonl"]:
            for part in parts:
                self._append(part.path, log)
            os.utime(log, ns=(max(part.mtime_ns or 0 for part in parts),) * 2)

    def add(self, line: bytes) -> None:
        self._waiting.append(line)
        if time.monotonic() - self._uploaded >= _UPLOAD_SECONDS:
            self.upload_waiting()

    def upload_waiting(self) -> None:
        if self._waiting:
            with _errors_of(self._uri):
                self._store.create_dir(self._parts)
                with self._new(f"{self._parts}/{secrets.token_hex(8)}.jsonl") as target:
                    target.write(b"".join(self._waiting))
            self._waiting, self._uploaded = [], time.monotonic()

    def publish(self, local: Path, keeps_parts: bool) -> None:
        with local.open("rb") as source, self._new(self._path) as target:
            shutil.copyfileobj(source, target)
        if keeps_parts:
            with self._new(f"{self._parts}/published.jsonl"):  # for its time
                pass
        else:
            with suppress(FileNotFoundError):
                self._store.delete_dir(self._parts)

    def _append(self, path: str, local: Path) -> None:
        with self._store.open_input_stream(path, compression=None) as source, local.open("ab") as target:
            shutil.copyfileobj(source, target)

    @contextmanager
    def _new(self, path: str) -> Iterator[pyarrow.NativeFile]:
        """It gets its name only once it is whole."""
        with self._store.open_output_stream(partial := f"{path}.partial", compression=None) as target:
            yield target
        self._store.move(partial, path)


@contextmanager
def _errors_of(uri: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pyarrow.ArrowException) as error:
        name = without_secrets(uri)
        raise OptionError(f"{name} cannot be used: {one_line(error).replace(uri, name)}") from None
