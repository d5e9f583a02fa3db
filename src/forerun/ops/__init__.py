"""One set of operators, with three backends: native for the CPU, Triton for CUDA, and PyTorch's for either."""

import functools
import importlib.util
import re

from forerun import _native
from forerun.errors import OptionError, check_integer
from forerun.ops.base import (
    PAGE_SLOTS,
    Activation,
    Backend,
    Experts,
    KVShape,
    KVStore,
    Matrix,
    Pick,
    Program,
    Ranking,
    Span,
    Walk,
)
from forerun.ops.cpu import CpuBackend
from forerun.ops.formats import QuantizedTensor
from forerun.ops.gpu import Gpu, gpu_count
from forerun.ops.reference import TorchBackend, TorchGpuBackend
from forerun.utils.hardware import usable_cores
from forerun.utils.log import notice, notice_once

__all__ = [
    "PAGE_SLOTS",
    "Activation",
    "Backend",
    "Experts",
    "KVShape",
    "KVStore",
    "Matrix",
    "Pick",
    "Program",
    "QuantizedTensor",
    "Ranking",
    "Span",
    "Walk",
    "devices",
    "open_backend",
]

_GPU_NAME = re.compile(r"(?P<torch>torch:)?cuda(:(?P<number>[0-9]{1,4}))?(?P<cublas>(?(torch)|(:cublas)?))")
_AUTO_GPU = "torch:cuda"  # until the Triton kernels have run on a GPU
_LEAST_CAPABILITY = (8, 0)  # for bfloat16


def devices() -> list[str]:
    """Every backend that runs on this processor, the default first."""
    return [*(f"cpu:{name}" for name in _native.instruction_sets()), "torch"]


def open_backend(device: str = "auto", threads: int | None = None) -> Backend:
    threads = usable_cores() if threads is None else check_integer("threads", threads, 1, 1024)
    host = functools.partial(CpuBackend, _native.instruction_sets()[0], threads)  # each one starts its threads
    if device == "auto" and gpu_count():
        if _gpu(0).capability >= _LEAST_CAPABILITY:
            return open_backend(_AUTO_GPU, threads)
        notice(f"running on the CPU, since the {_gpu(0).name} is older than Ampere")
    if device in ("auto", "cpu"):
        return host()
    if isinstance(device, str) and (parts := _GPU_NAME.fullmatch(device)):
        return _open_gpu(device, int(parts["number"] or 0), bool(parts["torch"]), bool(parts["cublas"]), host())
    if device not in devices():
        choices = ["auto", "cpu", *devices(), *["cuda[:N]", "cuda[:N]:cublas", "torch:cuda[:N]"] * bool(gpu_count())]
        raise OptionError(f"device {device!r} is not available; choose from {', '.join(choices)}")
    return TorchBackend(host()) if device == "torch" else CpuBackend(device.removeprefix("cpu:"), threads)


@functools.cache
def _gpu(number: int) -> Gpu:
    return Gpu(number)


def _open_gpu(device: str, number: int, is_torch: bool, uses_cublas: bool, host: CpuBackend) -> Backend:
    if not gpu_count():
        raise OptionError(
            f"device {device!r} is not available, since PyTorch finds no NVIDIA GPU; "
            "check the driver and that torch is a CUDA build, or use cpu"
        )
    if number >= gpu_count():
        raise OptionError(f"device {device!r} is not available; the GPUs are numbered from 0 to {gpu_count() - 1}")
    gpu = _gpu(number)
    if gpu.capability < _LEAST_CAPABILITY:
        raise OptionError(f"device {device!r} needs an Ampere GPU or a later one, and not a {gpu.name}; use cpu")
    if is_torch:
        notice_once(
            f"running on the {gpu.name} with PyTorch's operators, which are exact only up to rounding. This path has "
            "not yet been run on a GPU by Forerun's tests. device=cuda has the exact kernels, and cpu the tested ones"
        )
        return TorchGpuBackend(host, gpu)
    if importlib.util.find_spec("triton") is None:
        raise OptionError(f"device {device!r} needs Triton; install Forerun's cuda extra, or use torch:cuda")

    from forerun.ops.cuda.backend import CudaBackend

    notice_once("the Triton kernels have not yet been run on a GPU by Forerun's tests; `make gpu-check` does that")
    return CudaBackend(host, gpu, uses_cublas)
