"""One set of operators, with a native CPU backend and a PyTorch reference."""

from forerun import _native
from forerun.errors import OptionError, check_integer
from forerun.machine import usable_cores
from forerun.ops.base import PAGE_SLOTS, Activation, Backend, Experts, KVShape, KVStore, Matrix, Program, Ranking, Span
from forerun.ops.cpu import CpuBackend
from forerun.ops.reference import TorchBackend

__all__ = [
    "PAGE_SLOTS",
    "Activation",
    "Backend",
    "Experts",
    "KVShape",
    "KVStore",
    "Matrix",
    "Program",
    "Ranking",
    "Span",
    "devices",
    "open_backend",
]


def devices() -> list[str]:
    """Every backend that runs here, fastest first."""
    return [*(f"cpu:{name}" for name in _native.instruction_sets()), "torch"]


def open_backend(device: str = "auto", threads: int | None = None) -> Backend:
    threads = usable_cores() if threads is None else check_integer("threads", threads, 1, 1024)
    name = devices()[0] if device in ("auto", "cpu") else device
    if name not in devices():
        raise OptionError(f"device {device!r} is not available; choose from auto, cpu, {', '.join(devices())}")
    return TorchBackend(threads) if name == "torch" else CpuBackend(name.removeprefix("cpu:"), threads)
