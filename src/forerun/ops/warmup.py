"""Counts the time that GPUs spend on compiling and capturing, which says nothing of what a later pass will cost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

seconds = 0.0


@contextmanager
def counted(is_first_run: bool) -> Iterator[None]:
    global seconds
    began = time.perf_counter()
    yield
    seconds += (time.perf_counter() - began) * is_first_run
