import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from threadpoolctl import ThreadpoolController


@functools.cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Beside the native kernels PyTorch gets one, since its idle threads spin and would take their cores.

    This is for the calling thread alone. `torch.set_num_threads` would also set it for threads that start later.
    """
    torch.get_num_threads()  # PyTorch sets a thread's count at its first use, which would undo ours
    with _openmp().limit(limits=count):
        yield
