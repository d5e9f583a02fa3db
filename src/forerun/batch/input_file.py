"""A job's input, which is read a line at a time, and several times."""

import codecs
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, BinaryIO
from weakref import WeakSet

from forerun.errors import OptionError, PromptError
from forerun.utils.files import user_path

NOT_TEXT = "the line is not UTF-8 text; save the file as UTF-8, or give its --encoding"
_UNDECODED = re.compile("[\udc80-\udcff]")
_HEAD_LINES = 20
_READ_AT_ONCE = 2**16  # characters


class InputFile:
    def __init__(self, path: Path, name: str, encoding: str | None = None) -> None:
        """`name` is the user's for it. Its suffix chooses the reader."""
        self.path, self.name, self.suffix = path, name, Path(name).suffix.lower()
        with path.open("rb") as file:
            self._stamp, detected = _stamp_of(os.fstat(file.fileno())), json.detect_encoding(file.read(4))
        try:
            self.encoding = detected if codecs.lookup(encoding or "utf-8").name == "utf-8" else str(encoding)
        except LookupError:
            raise OptionError(f"there is no encoding {encoding!r}; give one such as cp1252") from None
        self._readers = WeakSet[IO[Any]]()

    def open(self, mode: str, **options: Any) -> IO[Any]:
        self._readers.add(file := self.path.open(mode, **options))
        return file

    def close(self) -> None:
        """Windows deletes no file that is open."""
        for file in list(self._readers):
            file.close()

    def check_unchanged(self, file: IO[Any]) -> None:
        """After a read, and before its use. Otherwise answers could end up beside other rows."""
        if _stamp_of(os.fstat(file.fileno())) != self._stamp:
            raise PromptError(f"{self.name} was changed during the run; run the command again to go on")

    def text_lines(self) -> Iterator[str]:
        """A byte that cannot be decoded becomes a lone surrogate, so that only its own line fails."""
        try:
            with self.open("r", encoding=self.encoding, errors="surrogateescape") as file:
                while True:
                    lines = file.readlines(_READ_AT_ONCE)
                    self.check_unchanged(file)
                    if not lines:
                        return
                    yield from lines
        except (UnicodeError, LookupError):
            raise PromptError(f"{self.name} is not {self.encoding.upper()} text; save it as UTF-8") from None

    def filled_lines(self) -> Iterator[tuple[int, str]]:
        """With their numbers. Files that were joined have byte-order marks in the middle."""
        for number, line in enumerate(self.text_lines(), 1):
            if (text := line.lstrip("\ufeff").removesuffix("\n")).strip():
                yield number, text

    def head(self) -> list[str]:
        """Its first lines, which must be text."""
        lines = [text.strip() for _, text in itertools.islice(self.filled_lines(), _HEAD_LINES)]
        if not lines:
            raise PromptError(f"{self.name} has no requests")
        if "\0" in "".join(lines):
            raise PromptError(f"{self.name} is binary, and not text; save it as UTF-8")
        return lines


@contextmanager
def opened(name: str, encoding: str | None) -> Iterator[InputFile]:
    """A pipe can be read only once, so it is copied."""
    if name != "-" and (path := user_path(name)).is_file():
        with _readable(name):
            file = InputFile(path, name, encoding)
        with closing(file):
            yield file
        return
    with _readable(name):
        stream = nullcontext(sys.stdin.buffer) if name == "-" else path.open("rb")
    with stream as source, copied(source, name, encoding) as file:
        yield file


@contextmanager
def copied(source: BinaryIO, name: str, encoding: str | None) -> Iterator[InputFile]:
    with tempfile.TemporaryDirectory(prefix="forerun-") as folder:
        with (path := Path(folder, "input")).open("wb") as copy:
            shutil.copyfileobj(source, copy)
        with closing(InputFile(path, name, encoding)) as file:
            yield file


@contextmanager
def _readable(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PromptError(f"{name} cannot be read: {error.strerror}") from None


def _stamp_of(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_size, stat.st_mtime_ns


def is_undecoded(text: str) -> bool:
    return not text.isascii() and bool(_UNDECODED.search(text))


def readable(text: str) -> str:
    return text if text.isascii() else _UNDECODED.sub("\ufffd", text)


def parsed(text: str) -> tuple[Any, str]:
    """A line's JSON, or why it is none."""
    try:
        return json.loads(readable(text)), ""
    except (ValueError, RecursionError) as error:
        return None, f"the line is not valid JSON: {getattr(error, 'msg', 'it is too large')}"


def check_one_on_each_line(head: list[str], name: str) -> None:
    if re.match(r'\[\s*([{"]|$)', head[0]):
        raise PromptError(f"{name} is a JSON array; give one object on each line, as `jq -c '.[]'` writes them")
    if head[0] == "{" and len(head) > 1:
        raise PromptError(f"{name} has objects of several lines; give one on each line, as `jq -c .` writes them")


def without_secrets(name: str) -> str:
    """A URI may have keys before its host, and options after its path."""
    scheme, is_uri, rest = name.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}" if is_uri else name
