"""One set of operators, with three backends: native for the CPU, Triton for CUDA, and PyTorch's for either."""

import functools
import re
import sys
from ctypes import CDLL
from typing import TYPE_CHECKING

from forerun import _native
from forerun.errors import OptionError, check_integer, one_line
from forerun.ops.base import (
    PAGE_SLOTS,
    Activation,
    Backend,
    Experts,
    ImageAttention,
    ImageRows,
    KVShape,
    KVStore,
    Matrix,
    Pick,
    Program,
    Ranking,
    RecurrentState,
    Routing,
    Span,
    StateShape,
    Walk,
)
from forerun.ops.cpu import CpuBackend
from forerun.ops.formats import KVFormat, QuantizedTensor, WeightFormat
from forerun.system import GPU_DRIVER, usable_cores
from forerun.utils.imports import how_to_add, is_installed, lacking, require
from forerun.utils.log import notice, notice_once

if TYPE_CHECKING:
    from forerun.ops.gpu import Gpu

__all__ = [
    "PAGE_SLOTS",
    "Activation",
    "Backend",
    "Experts",
    "ImageAttention",
    "ImageRows",
    "KVFormat",
    "KVShape",
    "KVStore",
    "Matrix",
    "Pick",
    "Program",
    "QuantizedTensor",
    "Ranking",
    "RecurrentState",
    "Routing",
    "Span",
    "StateShape",
    "Walk",
    "WeightFormat",
    "devices",
    "open_backend",
]

_GPU_NAME = re.compile(r"(?P<torch>torch:)?cuda(:(?P<number>[0-9]{1,4}))?(?P<cublas>(?(torch)|(:cublas)?))")
_FOR_TENSORS = ("torch", "threadpoolctl")
_LEAST_CAPABILITY = (8, 0)  # for bfloat16


def devices() -> list[str]:
    """Every backend that runs on this processor, the default first."""
    return [*(f"cpu:{name}" for name in _native.instruction_sets()), "torch"]


def open_backend(device: str = "auto", threads: int | None = None) -> Backend:
    threads = usable_cores() if threads is None else check_integer("threads", threads, 1, 1024)
    host = functools.partial(CpuBackend, _native.instruction_sets()[0], threads)  # each one starts its threads
    if device == "auto" and _may_have_a_gpu() and (missing := lacking(*_FOR_TENSORS)):
        notice(f"running on the CPU, since a GPU needs {' and '.join(missing)}; {how_to_add('cuda')}")
    if device == "auto" and gpu_count():
        if _gpu(0).capability >= _LEAST_CAPABILITY:
            return _tested_gpu_or(host())
        notice(f"running on the CPU, since the {_gpu(0).name} is older than Ampere")
    if device in ("auto", "cpu"):
        return host()
    if isinstance(device, str) and (parts := _GPU_NAME.fullmatch(device)):
        return _open_gpu(device, int(parts["number"] or 0), bool(parts["torch"]), bool(parts["cublas"]), host())
    if device not in devices():
        gpus = ["cuda[:N]", "cuda[:N]:cublas", "torch:cuda[:N]"] if gpu_count() else []
        choices = ["auto", "cpu", *devices(), *gpus]
        raise OptionError(f"device {device!r} is not available; choose from {', '.join(choices)}")
    if device != "torch":
        return CpuBackend(device.removeprefix("cpu:"), threads)
    require("device=torch", *_FOR_TENSORS)
    from forerun.ops.reference import TorchBackend

    return TorchBackend(host())


def gpu_count() -> int:
    if not (_may_have_a_gpu() and not lacking(*_FOR_TENSORS)):
        return 0
    from forerun.ops import gpu

    return gpu.gpu_count()


def _may_have_a_gpu() -> bool:
    """Importing PyTorch takes seconds, so it is not asked where there is no NVIDIA driver."""
    try:
        return bool(sys.modules.get("torch") or CDLL(GPU_DRIVER))
    except OSError:
        return False


@functools.cache
def _gpu(number: int) -> "Gpu":
    from forerun.ops.gpu import Gpu

    return Gpu(number)


def _tested_gpu_or(host: CpuBackend) -> Backend:
    """Never PyTorch's operators, which are not exact."""
    if not is_installed("triton"):
        notice_once(f"running on the CPU, since exact output on a GPU needs Triton; {how_to_add('cuda')}")
        return host
    try:
        from forerun.ops import self_test
        from forerun.ops.cuda.backend import CudaBackend

        if not (fault := self_test.verdict(backend := CudaBackend(host, _gpu(0), uses_cublas=False), host)):
            return backend
    except Exception as error:  # Triton's compiler and the driver raise errors of many types
        fault = one_line(error)
    notice_once(f"running on the CPU, since Forerun's kernels fail their test on the {_gpu(0).name}: {fault}")
    return host


def _open_gpu(device: str, number: int, is_torch: bool, uses_cublas: bool, host: CpuBackend) -> Backend:
    require(f"device={device}", *_FOR_TENSORS, extra="torch" if is_torch else "cuda")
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
            f"running on the {gpu.name} with PyTorch's operators, which are exact only up to rounding; "
            "device=cuda has the exact kernels"
        )
        from forerun.ops.reference import TorchGpuBackend

        return TorchGpuBackend(host, gpu)
    if not is_installed("triton"):
        raise OptionError(f"device {device!r} needs Triton; {how_to_add('cuda')}, or use torch:cuda")

    from forerun.ops.cuda.backend import CudaBackend

    return CudaBackend(host, gpu, uses_cublas)
