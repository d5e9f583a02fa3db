"""Where the suite runs. FORERUN_TEST_GPU is unset, `real`, or `interpreted` for Triton's interpreter."""

import os

from torch import Tensor

from forerun.ops import WeightFormat, devices
from forerun.ops.arrays import to_numpy, to_torch

GPU = os.environ.get("FORERUN_TEST_GPU")
INTERPRETED = GPU == "interpreted"
assert GPU in (None, "real", "interpreted")


class OnTensors:
    """Any backend, for tests that work on the host's tensors. A GPU gets them before each run, and gives them back."""

    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        return _taking_tensors(self._backend, name, to_torch if self._backend.gpu else self._backend.asarray)

    def matrix(self, parts, quantize=None):
        return self._backend.matrix([_converted(part, to_numpy) for part in parts], quantize and WeightFormat(quantize))

    def quantize(self, weights, kind):
        return self._backend.quantize(to_numpy(weights), kind and WeightFormat(kind))

    def program(self):
        program = self._backend.program()
        return _MirroredProgram(program) if self._backend.gpu else _HostProgram(program, self._backend.asarray)


def _converted(value, convert):
    return convert(value) if isinstance(value, Tensor) else value


def _taking_tensors(owner, name, convert):
    found = getattr(owner, name)
    return (
        (lambda *args, **named: found(*(_converted(x, convert) for x in args), **named)) if callable(found) else found
    )


class _HostProgram:
    def __init__(self, program, convert):
        self._program, self._convert = program, convert

    def __getattr__(self, name):
        return _taking_tensors(self._program, name, self._convert)


class _MirroredProgram:
    def __init__(self, program):
        self._program, self._memories, self._views = program, {}, {}

    def __getattr__(self, name):
        return lambda *args, **named: getattr(self._program, name)(*map(self._mirror, args), **named)

    def run(self, spans):
        for host, remote in self._memories.values():
            remote.copy_(host)
        self._program.run(spans)
        for host, remote in self._memories.values():
            host.copy_(remote)

    def _mirror(self, tensor):
        if not isinstance(tensor, Tensor):
            return tensor
        if (address := tensor.untyped_storage().data_ptr()) not in self._memories:
            host = tensor.as_strided([tensor.untyped_storage().nbytes() // 4], [1], 0)
            self._memories[address] = host, host.to(self._program.device)
        view = self._memories[address][1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return self._views.setdefault(id(tensor), (tensor, view))[1]


def few(everything, *chosen):
    """The interpreter takes most of a second for a pass, so it gets fewer cases."""
    return list(chosen) if INTERPRETED else everything


def rounded(backend, x, dtype):
    """x as a product of this backend reads it, beside weights of this type."""
    return x.to(dtype).float() if backend.gpu else x


def exact_devices():
    return ["cuda"] if GPU else [device for device in devices() if device != "torch"]


def all_devices():
    return [*exact_devices(), *(["cuda:cublas", "torch:cuda"] if GPU else ["torch"])]
