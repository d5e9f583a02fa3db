"""One NVIDIA GPU. All work but the streaming of weights is on one stream."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.cuda
from torch import Tensor

from forerun.errors import ModelError, one_line
from forerun.ops.memory import memory_errors

cuda: Any = torch.cuda


def gpu_count() -> int:
    return int(cuda.device_count()) if cuda.is_available() and not torch.version.hip else 0


def upload(host: Tensor, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Without waiting for the work that is queued. PyTorch keeps the pinned copy until the GPU has read it."""
    if device.type == "cpu":
        return host
    out = torch.empty(host.shape, dtype=host.dtype, device=device) if out is None else out
    return out.copy_(host.pin_memory(), non_blocking=True)


@contextmanager
def without_collection() -> Iterator[None]:
    """If the garbage collector destroyed a graph during a capture, that would break the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Gpu:
    def __init__(self, number: int) -> None:
        self.device = torch.device("cuda", number)
        properties = cuda.get_device_properties(number)
        self.name: str = properties.name
        self.capability: tuple[int, int] = properties.major, properties.minor
        self.processors: int = properties.multi_processor_count
        self.shared_bytes: int = properties.shared_memory_per_block_optin
        self._copies, self._captures = cuda.Stream(self.device), cuda.Stream(self.device)
        self._stream = cuda.default_stream(self.device)
        self._mutex = threading.RLock()
        self._kept_graphs: list[Any] = []

    @contextmanager
    def lock(self) -> Iterator[None]:
        """For queueing work that another thread's may not come between. Triton launches on the current device."""
        with self._mutex, cuda.device(self.device), memory_errors():
            callers = cuda.current_stream(self.device)
            if callers == self._stream:
                yield
                return
            self._stream.wait_stream(callers)
            with cuda.stream(self._stream):
                yield
            callers.wait_stream(self._stream)

    def make_current(self) -> None:
        """For a thread of our own, which would start on the first GPU."""
        cuda.set_device(self.device)

    def free_memory(self) -> int:
        cached = cuda.memory_reserved(self.device) - cuda.memory_allocated(self.device)
        return int(cuda.mem_get_info(self.device)[0] + cached)

    def wait(self) -> None:
        self._stream.synchronize()

    def capture(self, work: Callable[[], None], uses_cublas: bool = False) -> Callable[[], None]:
        """Returns what replays the work. `torch.cuda.graph` would also wait for the GPU and empty the allocator."""
        graph = cuda.CUDAGraph()
        if uses_cublas:  # graphs share its workspace, which some versions of PyTorch free with any one of them
            self._kept_graphs.append(graph)
        with cuda.stream(self._captures), without_collection():
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        replay: Callable[[], None] = graph.replay
        return replay

    def pin(self, host: Tensor) -> Tensor:
        """In place, for as long as the tensor lives. `pin_memory` would round its size up to a power of two."""
        runtime, address = cuda.cudart(), host.data_ptr()
        try:
            cuda.check_error(runtime.cudaHostRegister(address, host.nbytes, 0))
        except RuntimeError as error:
            raise ModelError(f"offloaded weights cannot be pinned ({one_line(error)}); free some memory") from error

        def unpin(copies: Any, _storage: object) -> None:
            copies.synchronize()
            runtime.cudaHostUnregister(address)

        weakref.finalize(host, unpin, self._copies, host.untyped_storage()).atexit = False
        return host

    def copy_beside(self, pinned: Tensor, out: Tensor) -> Callable[[], None]:
        """Starts after the work queued so far, and runs beside what follows. Returns what makes later work await it."""
        self._copies.wait_stream(self._stream)
        with cuda.stream(self._copies):
            out.copy_(pinned, non_blocking=True)
        out.record_stream(self._copies)
        arrived = self._copies.record_event()
        return lambda: self._stream.wait_event(arrived)
