"""Saves an `LLM`'s replies to its corpus. Prompts are never saved."""

import multiprocessing
import threading
import time
from collections.abc import Iterable

from forerun.errors import CorpusError
from forerun.suffix.corpus import Corpus
from forerun.utils import forks
from forerun.utils.log import notice

_SAVING_SHARE = 0.02  # of the time; a save writes the whole file, so a large corpus is saved less often


class CorpusAutosaver:
    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._unsaved: list[list[int]] = []
        self._next_save = 0.0
        self._reported = 0  # how many unsaved replies the user has been told of
        self._lock = threading.Lock()
        self._is_forked = False
        forks.watch(self)

    def after_fork(self) -> None:
        """The parent saves what it had."""
        self._lock, self._unsaved, self._reported, self._is_forked = threading.Lock(), [], 0, True

    def add(self, replies: Iterable[list[int]]) -> None:
        with self._lock:
            self._unsaved += map(list, replies)
        # A worker process may end without Python's exit handlers, as those of a pool do, so it puts no save off.
        if self._is_forked or multiprocessing.parent_process() or time.monotonic() >= self._next_save:
            self.try_to_save()

    def save(self) -> None:
        with self._lock:
            began = time.monotonic()
            if self._unsaved:
                self._corpus.add(self._unsaved)
                self._unsaved, self._reported = [], 0
            self._next_save = began + (time.monotonic() - began) / _SAVING_SHARE

    def try_to_save(self) -> None:
        """A failure must not cost the caller its completions. The replies wait for the next try."""
        try:
            self.save()
        except CorpusError as error:
            if len(self._unsaved) > self._reported:
                notice(f"{len(self._unsaved)} replies are not saved, because {error}")
            self._reported = len(self._unsaved)
