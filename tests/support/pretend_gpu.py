"""A stand-in for a GPU, which computes on the CPU and refuses what a GPU would.

Tensors on it say that they are on cuda:0, and do not mix with the host's. A graph replays what it captured, with the
arguments of that time. A copy on a side stream arrives only when it is awaited, and may not overtake a reader.
"""

import contextlib
import gc
import itertools
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from forerun import ops
from forerun.ops import gpu
from forerun.utils.log import notice_once

DEVICE = torch.device("cuda", 0)
_TO_HOST = {"cpu", "tolist", "item", "__bool__", "__int__", "__float__", "__index__"}
_VIEWS = {"__getitem__", "view", "__get__", "__len__", "data_ptr", "is_contiguous", "stride"}


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_on_gpu(tensor):
    return hasattr(_storage(tensor), "last_use")


class _Stream:
    def __init__(self, owner):
        self._owner, self.follows, self.pending = owner, -1, []

    def wait_stream(self, other):
        self.follows = next(self._owner.ticks)

    def record_event(self):
        return self, list(self.pending)

    def wait_event(self, event):
        stream, copies = event
        while stream.pending and any(stream.pending[0] is copy for copy in copies):
            with torch._C.DisableTorchFunction():
                Tensor.copy_(*stream.pending.pop(0))

    def synchronize(self):
        self.wait_event(self.record_event())


class _Graph:
    def __init__(self, owner):
        self._owner, self._work = owner, []

    def capture_begin(self, capture_error_mode):
        assert self._owner.current is not self._owner.main, "the default stream cannot be captured"
        assert not gc.isenabled(), "the collector could destroy another graph meanwhile"
        self._owner.capturing = self._work

    def capture_end(self):
        self._owner.capturing = None
        self._owner.captures += 1

    def replay(self):
        self._owner.replays += 1
        for work in self._work:
            work()


class PretendGpu(TorchFunctionMode):
    """It is also what `forerun.ops.gpu` takes for `torch.cuda`."""

    active = None

    def __init__(self, memory=10**9, processors=4, capability=(9, 0), shared_bytes=232_448):
        super().__init__()
        self.memory, self.ticks, self.storages = memory, itertools.count(), weakref.WeakValueDictionary()
        self.main = self.current = _Stream(self)
        self.capturing, self.pinned, self.threads_on_it = None, set(), {threading.get_ident()}
        self.transfers_back = self.captures = self.replays = self.launches = self.streamed_bytes = 0
        self.properties = SimpleNamespace(
            name="pretend GPU",
            major=capability[0],
            minor=capability[1],
            multi_processor_count=processors,
            shared_memory_per_block_optin=shared_bytes,
        )

    @contextlib.contextmanager
    def installed(self):
        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(gpu, "cuda", self._as_module())
            patch.setattr(Tensor, "record_stream", lambda tensor, stream: None)
            patch.setattr(PretendGpu, "active", self)
            patch.setattr(ops, "_tested_gpu_or", lambda host: ops.open_backend("torch:cuda", host.threads))
            try:
                ops._gpu.cache_clear()
                notice_once.cache_clear()
                yield self
            finally:
                ops._gpu.cache_clear()

    def queue(self, work, tensors):
        """Runs a kernel, or records it."""
        assert all(map(is_on_gpu, tensors)), "a kernel was given a tensor of the host"
        self._use(tensors)
        if self.capturing is None:
            assert self.current is self.main
            work()
        else:
            self.capturing.append(work)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
        remote = [one for one in tensors if is_on_gpu(one)]
        if name == "__get__" and remote and getattr(func.__self__, "__name__", "") == "device":
            return DEVICE
        if name == "pin_memory":
            return args[0].clone()
        if name == "to" and len(args) > 1 and isinstance(args[1], torch.device | str):
            kwargs["device"], args = args[1], args[:1] + args[2:]
            kwargs |= {"dtype": args[1]} if len(args) > 1 else {}
            args = args[:1]
        wanted = kwargs.get("device") and torch.device(kwargs["device"]).type
        if wanted == "cuda":
            kwargs["device"] = "cpu"
        if not remote and wanted != "cuda":
            return func(*args, **kwargs)
        if name in _VIEWS and len(tensors) == 1 and not (name == "__getitem__" and isinstance(args[1], list)):
            return func(*args, **kwargs)
        if name == "mm" and "out" in kwargs:
            kwargs.pop("out_dtype", None)
            return self.queue(lambda: func(args[0].float(), args[1].float(), **kwargs), tensors)
        assert self.capturing is None, f"{name} in a graph"
        if name == "copy_" and self.current is not self.main:
            return self._copy_beside(*args)
        return self._compute(func, name, args, kwargs, tensors, remote, wanted)

    def _compute(self, func, name, args, kwargs, tensors, remote, wanted):
        assert name not in ("numpy", "__array__"), "numpy cannot read a GPU's tensor"
        copies = name == "copy_" or (name == "__setitem__" and len(tensors) == 2 and isinstance(args[2], Tensor))
        indexes = name == "__getitem__" and is_on_gpu(args[0])
        if remote and not (copies or indexes):
            assert all(is_on_gpu(one) or one.dim() == 0 for one in tensors), f"{name} mixes the host and the GPU"
        self._use(remote)
        if kwargs.pop("out_dtype", None):
            args = [factor.float() for factor in args]
        result = func(*args, **kwargs)
        leaves = name in _TO_HOST or wanted == "cpu" or (copies and not is_on_gpu(args[0]))
        self.transfers_back += leaves
        if name in ("to", "cpu") and (leaves or not remote):
            result = result.clone()
        for one in [] if leaves else tree_leaves(result):
            if isinstance(one, Tensor) and not is_on_gpu(one):
                self._adopt(_storage(one))
        return result

    def _adopt(self, storage):
        if storage.nbytes() > self._free():
            raise torch.OutOfMemoryError("the pretend GPU is full")
        storage.last_use = next(self.ticks)
        self.storages[id(storage)] = storage

    def _use(self, tensors):
        for tensor in tensors:
            _storage(tensor).last_use = next(self.ticks)

    def _copy_beside(self, out, host):
        assert host.data_ptr() in self.pinned, "a copy from memory that is not pinned waits for the host"
        assert _storage(out).last_use < self.current.follows, "a copy may overwrite what is still being read"
        out.fill_(255)  # NaN in every type
        self.current.pending.append((out, host))
        self.streamed_bytes += host.nbytes
        return out

    def _free(self):
        return self.memory - sum(storage.nbytes() for storage in list(self.storages.values()))

    @contextlib.contextmanager
    def _on(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def _as_module(self):
        runtime = SimpleNamespace(
            cudaHostRegister=lambda address, size, flags: self.pinned.add(address),
            cudaHostUnregister=self.pinned.remove,
        )
        return SimpleNamespace(
            is_available=lambda: True,
            device_count=lambda: 1,
            get_device_properties=lambda number: self.properties,
            device=contextlib.nullcontext,
            set_device=lambda device: self.threads_on_it.add(threading.get_ident()),
            Stream=lambda device: _Stream(self),
            default_stream=lambda device: self.main,
            current_stream=lambda device: self.current,
            stream=self._on,
            CUDAGraph=lambda: _Graph(self),
            mem_get_info=lambda device: (self._free(), self.memory),
            memory_reserved=lambda device: 0,
            memory_allocated=lambda device: 0,
            cudart=lambda: runtime,
            check_error=lambda status: None,
        )
