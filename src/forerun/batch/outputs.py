"""Where a job's results go. Each way has a `ResultLog`, and may pass its results on in the order of the requests."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from forerun.batch.lines import Result, Source
from forerun.batch.result_log import ResultLog
from forerun.batch.table_writers import TableWriter
from forerun.errors import OptionError
from forerun.utils.files import holding, open_stream

UNFINISHED = ".unfinished"  # added to a table's name, for its log
_SAME_MOMENT = 3  # seconds

MakeWriter = Callable[[BinaryIO], TableWriter]


class Output:
    """Results in OpenAI's format, in a file that is its own log."""

    def __init__(self, log: ResultLog) -> None:
        self.log = log

    def start(self, model: dict[str, str]) -> None:
        self.log.start(model)

    def add(self, position: int, result: Result) -> None:
        self.log.add(position, result)

    def finish(self) -> None:
        self.log.put_in_order()

    def close(self) -> None:
        self.log.close()


class OrderedOutput(Output):
    """A stream or a table, which gets each result once those before it are ready."""

    def __init__(self, log: ResultLog, open_file: Callable[[], BinaryIO], make_writer: MakeWriter | None) -> None:
        super().__init__(log)
        self._open_file, self._make_writer, self._written, self._stack = open_file, make_writer, 0, ExitStack()

    def start(self, model: dict[str, str]) -> None:
        super().start(model)
        self._stream = self._stack.enter_context(self._open_file())
        self._writer = self._make_writer(self._stream) if self._make_writer else None
        if self._writer:
            self._stack.callback(self._writer.close)
        self._write_ready()

    def add(self, position: int, result: Result) -> None:
        super().add(position, result)
        self._write_ready()

    def finish(self) -> None:
        pass

    def close(self) -> None:
        super().close()
        self._stack.close()

    def _write_ready(self) -> None:
        while line := self.log.get(self._written):
            if self._writer:
                self._writer.write(json.loads(line))
            else:
                self._stream.write(line)
            self._written += 1
        self._stream.flush()


class TableFile(OrderedOutput):
    """It is written anew from its log in each run. The log goes once every row has its answer."""

    def __init__(self, path: Path, name: str, source: Source, make_writer: MakeWriter) -> None:
        self._path, self._name, self._log_path = path, name, Path(f"{path}{UNFINISHED}")
        self._has_started = self._has_failures = self._is_whole = False
        if path.exists() and path.stat().st_size:
            if not self._log_path.exists():
                raise OptionError(f"{name} exists, and is no unfinished run; name another file, or remove it")
            if path.stat().st_mtime > self._log_path.stat().st_mtime + _SAME_MOMENT:
                raise OptionError(f"{name} was saved after the last run; rename it, and this command writes it anew")
        super().__init__(ResultLog(self._log_path, name + UNFINISHED, source), lambda: path.open("wb"), make_writer)

    def start(self, model: dict[str, str]) -> None:
        super().start(model)
        self._has_started = True
        self._log_path.touch()

    def add(self, position: int, result: Result) -> None:
        super().add(position, result)
        self._has_failures |= not result["response"]

    def finish(self) -> None:
        own = os.fstat(self._stream.fileno())
        is_own = self._path.exists() and os.path.samestat(own, self._path.stat())
        if not is_own or own.st_size != self._stream.tell():
            self._has_started = False
            os.utime(self._log_path, (0, 0))  # so that the next run leaves the table alone too
            raise OptionError(f"{self._name} was saved during the run; rename it, and this command writes it anew")
        self._is_whole = not self._has_failures

    def close(self) -> None:
        super().close()
        if self._is_whole:
            with self._path.open("ab") as file:  # the table must be on the disk before its log goes
                os.fsync(file.fileno())
            self._log_path.unlink()
        elif self._has_started:
            self._log_path.touch()


@contextmanager
def open_output(path: Path, name: str, source: Source, make_writer: MakeWriter | None) -> Iterator[Output]:
    """Without a writer for a table, the results are in OpenAI's format."""
    with ExitStack() as stack:
        output: Output
        if stream := open_stream(path):  # nothing is resumed from it
            stack.enter_context(stream)
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="forerun-"))
            output = OrderedOutput(ResultLog(Path(folder, "results"), name, source), lambda: stream, make_writer)
        else:
            stack.enter_context(_only_writer(path))
            output = (
                TableFile(path, name, source, make_writer) if make_writer else Output(ResultLog(path, name, source))
            )
        stack.callback(output.close)
        yield output


@contextmanager
def _only_writer(path: Path) -> Iterator[None]:
    if path.is_dir() or not path.parent.is_dir():
        raise OptionError(f"the results cannot be written to {path}; name a file in a folder that exists")
    with ExitStack() as stack:
        try:
            stack.enter_context(holding(Path(f"{path.resolve()}.lock")))
        except TimeoutError:
            raise OptionError(f"another run is writing {path}; wait for it, or name another file") from None
        yield
