"""Turns running out of memory, on the host or on a GPU, into an error that names a remedy."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from forerun import system
from forerun.errors import ModelError, OutOfMemoryError


def out_of_gpu_memory() -> ModelError:
    return ModelError("the GPU is out of memory; free some, lower kv_cache_gb, or offload with a lower weights_gb")


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if (torch := sys.modules.get("torch")) and isinstance(error, torch.OutOfMemoryError):
            raise out_of_gpu_memory() from error
        if isinstance(error, ModelError) or not (isinstance(error, MemoryError) or "allocate memory" in str(error)):
            raise
        raise OutOfMemoryError(
            "the system gives no more memory; free some, raise `ulimit -v`, lower kv_cache_gb or choose a smaller model"
        ) from error


def release_memory() -> None:
    """Gives the system and the GPU back whatever nothing refers to any more."""
    gc.collect()
    system.release_freed_memory()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
