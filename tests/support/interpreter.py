"""Runs Triton's interpreter on the pretend GPU, with what it lacks for these tests.

It computes wrongly with bfloat16, its matrix product has no fixed order, and it checks no address.
"""

import functools
import os
import re
import warnings
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

import numpy as np
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from support.pretend_gpu import PretendGpu

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
_bounds = []
_launch = SimpleNamespace(table=None, is_early=False, has_waited=False)  # for the rules in kernels/overlap.py


def _floats(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32, copy=False)


def _cast(self, source, to, cast=Builder.cast_impl):
    if source.dtype.scalar == tl.bfloat16:
        source = Handle(_floats(source), tl.float32)
    if to.scalar == tl.bfloat16:
        return Handle(torch.from_numpy(_floats(source).copy()).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    return cast(self, source, to)


def _dot(self, a, b, sums, *_):
    """One term after another, so that a change of order changes the bits."""
    terms = np.empty((1 + a.data.shape[1], *sums.data.shape), np.float32)
    terms[0] = sums.data
    np.multiply(_floats(a).T[:, :, None], _floats(b)[:, None, :], out=terms[1:])
    return Handle(np.add.reduce(terms), tl.float32)


def _binary(self, left, right, operation):
    """Its own gives a comparison the type of the numbers that were compared."""
    result = operation(left.data, right.data)
    return Handle(result, tl.int1 if result.dtype == bool else left.dtype.scalar)


def _assembly(self, text, constraints, arguments, *_):
    """Each piece of PTX that the kernels have."""
    if text.startswith("fma.rn.bf16x2"):
        a, b, c = map(_floats, arguments)
        exact = a.astype(np.float64) * b + c
        assert np.array_equal(exact, exact.astype(np.float32), equal_nan=True), "it would be rounded twice here"
        result = _cast(self, Handle(exact.astype(np.float32), tl.float32), tl.bfloat16)
    else:
        found = re.fullmatch(r"shr.b32 \$0, \$1, (\d+); lop3.b32 \$0, \$0, (\d+), (\d+), 0x6A;", text)
        shift, mask, flip = map(np.uint32, found.groups())
        pairs = np.ascontiguousarray(arguments[0].data).view(np.uint32)
        result = Handle((pairs >> shift & mask ^ flip).view(np.uint16), tl.bfloat16)
    return SimpleNamespace(get_result=lambda _: result)


def _check(pointers, mask):
    if (addresses := pointers.data[mask.data.astype(bool, copy=False)]).size:
        low, high = int(addresses.min()), int(addresses.max())
        assert any(start <= low and high < end for start, end in _bounds), "an address is outside its tensor"
        assert not _launch.is_early or _launch.table[0] <= low <= high < _launch.table[1], "it has not awaited that"


def _start_program(self, *index, start=Builder.set_grid_idx):
    _launch.is_early = _launch.table is not None
    start(self, *index)


def _wait():
    _launch.is_early, _launch.has_waited = False, True


def _start_next():
    assert not _launch.is_early, "the next kernel could overtake the last one"


def _load(self, pointers, mask, other, *more, load=Builder.create_masked_load):
    _check(pointers, mask)
    if other is None and pointers.get_element_ty() == tl.float32:  # a GPU leaves these undefined
        other = Handle(np.full(pointers.data.shape, np.nan, np.float32), tl.float32)
    return load(self, pointers, mask, other, *more)


def _store(self, pointers, values, mask, *more, store=Builder.create_masked_store):
    _check(pointers, mask)
    return store(self, pointers, values, mask, *more)


def _run(self, *args, run=interpreter.InterpretedFunction.run, **arguments):
    if arguments["warmup"]:
        return
    gpu = PretendGpu.active
    tensors = [one for one in (*args, *arguments.values()) if isinstance(one, torch.Tensor)]

    def work():
        with torch._C.DisableTorchFunction(), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            reaches_far = arguments.get("others") is not None
            storages = list(gpu.storages.values()) if reaches_far else [one.untyped_storage() for one in tensors]
            _bounds[:] = [(one.data_ptr(), one.data_ptr() + one.nbytes()) for one in storages]
            _launch.table, _launch.has_waited = None, False
            if arguments.get("launch_pdl"):
                table = arguments.get("table", arguments.get("count")).untyped_storage()
                _launch.table = (0, 0) if reaches_far else (table.data_ptr(), table.data_ptr() + table.nbytes())
            run(self, *args, **arguments)
            assert _launch.has_waited or _launch.table is None, "no program awaited the last kernel"

    gpu.launches += 1
    gpu.queue(work, tensors)


@functools.cache
def _patch_once(function, patch=interpreter._patch_lang):
    """It would patch the language again at every call, which takes most of the time."""
    scope = patch(function)
    scope.restore = lambda: None
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # its own fails with NumPy 2.4
    return scope


Builder.cast_impl, Builder.create_dot, Builder.binary_op = _cast, _dot, _binary
Builder.create_masked_load, Builder.create_masked_store, Builder.create_inline_asm = _load, _store, _assembly
Builder.set_grid_idx = _start_program
tl.target_info.current_target = lambda: GPUTarget("cuda", 90, 32)
tl.extra.cuda.gdc_wait, tl.extra.cuda.gdc_launch_dependents = _wait, _start_next
Builder.get_bf16 = lambda self, value: _cast(self, self.get_fp32(value), tl.bfloat16)
interpreter.InterpretedFunction.run, interpreter._patch_lang = _run, _patch_once
interpreter.GridExecutor._init_args_hst = lambda self, args, arguments: (args, arguments)
interpreter.GridExecutor._restore_args_dev = lambda *_: None
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
