"""Reads text as people really save it, and writes files whole or not at all."""

import codecs
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from forerun.errors import OptionError, PromptError

# UTF-32's marks come first, since one begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def user_path(name: str | os.PathLike[str]) -> Path:
    """With `~` expanded. A name that the system cannot even look up is refused here."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    try:
        path.exists()
    except OSError as error:
        raise OptionError(f"{path} cannot be used: {error.strerror}") from None
    return path


def cache_folder() -> Path:
    """For what is safe to delete."""
    if folder := os.environ.get("FORERUN_CACHE_DIR"):
        return Path(folder)
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "forerun"


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or whatever a byte-order mark says, with every kind of line end read as a newline."""
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PromptError(f"{source}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise PromptError(f"{source} is binary, or UTF-16 without a byte-order mark; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise PromptError(f"{path} cannot be read: {error.strerror}") from None


def write_atomically(path: Path, data: bytes | memoryview | Iterable[bytes | memoryview], mode: int = 0o666) -> None:
    """A file that is replaced keeps its own mode, and any link to it."""
    path, pieces = Path(os.path.realpath(path)), [data] if isinstance(data, bytes | memoryview) else data
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        path.write_bytes(b"".join(pieces))
        return
    partial = path.with_name(f".forerun-{secrets.token_hex(8)}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if path.exists():
                shutil.copymode(path, partial)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
