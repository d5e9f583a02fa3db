"""A file of earlier replies, from which the global suffix index is rebuilt. docs/drafters.md gives the format."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from forerun.errors import CorpusError, OptionError, check_version
from forerun.utils.files import user_path, write_atomically

TokenArray = NDArray[np.int32]

_FORMAT, _VERSION = "forerun-corpus", "1"


def fingerprint(vocabulary: Mapping[str, int]) -> str:
    """Equal for two tokenizers if, and only if, every id means the same in both."""
    return hashlib.sha256(json.dumps(sorted((id_, text) for text, id_ in vocabulary.items())).encode()).hexdigest()


class Corpus:
    def __init__(self, path: str | os.PathLike[str], vocabulary: Mapping[str, int]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise OptionError(f"corpus must be the path of a file, not {path!r}")
        self.path = Path(os.path.realpath(user_path(path)))
        self._tokenizer = fingerprint(vocabulary)

    def read(self) -> list[TokenArray]:
        """Oldest first. A corpus that does not exist yet is empty."""
        try:
            if not self.path.exists():
                if not self.path.parent.is_dir():
                    raise CorpusError(f"the corpus {self.path} cannot be made, as its folder does not exist")
                return []
            if not self.path.is_file():
                raise CorpusError(f"the corpus {self.path} is not a file; give a file's path")
            with safe_open(self.path, framework="numpy") as file:
                metadata = file.metadata() or {}
                self._check_header(metadata)
                tokens, lengths = file.get_tensor("tokens"), file.get_tensor("lengths")
        except (SafetensorError, TypeError, ValueError, AttributeError) as error:  # NumPy lacks some types
            raise self._unreadable() from error
        except OSError as error:
            raise CorpusError(f"the corpus {self.path} cannot be read: {error.strerror or error}") from error
        if (
            any(array.dtype != np.int32 or array.ndim != 1 or (array < 0).any() for array in (tokens, lengths))
            or lengths.sum(dtype=np.int64) != len(tokens)
            or metadata.get("sha256") != _checksum(metadata.get("tokenizer", ""), tokens, lengths)
        ):
            raise self._unreadable()
        if metadata["tokenizer"] != self._tokenizer:
            raise CorpusError(
                f"the corpus {self.path} was made with another tokenizer; give this model a corpus of its own"
            )
        return np.split(tokens, np.cumsum(lengths, dtype=np.int64))[:-1]

    def add(self, texts: Iterable[Iterable[int]]) -> list[TokenArray]:
        """Add to whatever the file holds by now, and return the whole. A repeated text moves to the end."""
        new = [np.fromiter(text, np.int32) for text in texts]
        self.read()  # a file that is no corpus gets no lock file beside it
        try:
            with FileLock(f"{self.path}.lock"):
                latest_first = {text.tobytes(): text for text in reversed(self.read() + new) if len(text)}
                whole = list(reversed(latest_first.values()))
                self._write(whole)
        except OSError as error:
            raise CorpusError(f"the corpus {self.path} cannot be written: {error.strerror or error}") from error
        return whole

    def _write(self, texts: list[TokenArray]) -> None:
        tokens = np.concatenate([np.empty(0, np.int32), *texts])
        lengths = np.array([len(text) for text in texts], np.int32)
        metadata = {"format": _FORMAT, "version": _VERSION, "tokenizer": self._tokenizer}
        metadata["sha256"] = _checksum(self._tokenizer, tokens, lengths)
        write_atomically(self.path, save({"tokens": tokens, "lengths": lengths}, metadata), is_private=True)

    def _check_header(self, metadata: Mapping[str, str]) -> None:
        if metadata.get("format") != _FORMAT:
            raise self._unreadable()
        check_version(f"the corpus {self.path}", metadata.get("version"), _VERSION, CorpusError)

    def _unreadable(self) -> CorpusError:
        return CorpusError(
            f"{self.path} is damaged or is not a corpus, and was left as it is; "
            "give another path, or make a corpus from text with `forerun corpus`"
        )


def _checksum(tokenizer: str, tokens: TokenArray, lengths: TokenArray) -> str:
    digest = hashlib.sha256(tokenizer.encode())
    for array in (lengths, tokens):
        digest.update(array.astype("<i4", copy=False).data)
    return digest.hexdigest()
