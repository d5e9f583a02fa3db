"""Reads tensors from files. No code in them is run."""

import json
import pickle
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from safetensors import SafetensorError, safe_open

from forerun.errors import ModelError, one_line
from forerun.loader.tensors.open_file import OpenFile
from forerun.ops.arrays import BFLOAT16, HostArray, dtype_name, to_numpy
from forerun.utils.imports import require

_DTYPES = {"BF16": BFLOAT16, "BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{bits}": np.dtype(f"<{kind}{bits // 8}")
    for kind in "fiu"
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("f", 8)
}
_REMEDY = "save it as bfloat16, float16 or float32"


def checked_tensor(model: str, name: str, tensor: HostArray | None, shape: Sequence[int]) -> HostArray:
    if tensor is None:
        raise ModelError(f"{model} lacks the tensor {name}; its weights do not match its config.json")
    if tensor.shape != tuple(shape):
        raise ModelError(f"in {model}, {name} has shape {list(tensor.shape)}; config.json needs {list(shape)}")
    if tensor.dtype not in (BFLOAT16, np.float16, np.float32):
        raise ModelError(f"in {model}, {name} is {dtype_name(tensor.dtype)}; {_REMEDY}")
    return tensor


class TensorFile(Protocol):
    file: OpenFile
    names: Collection[str]

    def read(self, name: str) -> HostArray: ...


def open_tensors(path: Path) -> TensorFile:
    return SafetensorsFile(path) if path.suffix == ".safetensors" else _TorchFile(path)


class SafetensorsFile(TensorFile):
    """The library checks the header. Its reader for NumPy copies each tensor, and lacks bfloat16, so this maps them."""

    def __init__(self, path: Path) -> None:
        self.file = OpenFile(path)
        try:
            with safe_open(path, framework="numpy"):
                self.file.check_in_place()
        except SafetensorError as error:
            raise damaged(path, one_line(error)) from error
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {one_line(error)}") from error
        data = self.file.data()
        self._start = 8 + int.from_bytes(data[:8], "little")
        header = bytes(data[8 : self._start])
        self.file.check()
        self.entries: dict[str, Any] = json.loads(header)
        self.entries.pop("__metadata__", None)
        self.names = self.entries.keys()

    def read(self, name: str) -> HostArray:
        entry = self.entries[name]
        if entry["dtype"] not in _DTYPES:
            raise ModelError(f"in {self.file.path}, {name} is {entry['dtype']}; {_REMEDY}")
        return self.file.array(self._start + entry["data_offsets"][0], _DTYPES[entry["dtype"]], entry["shape"])


class _TorchFile(TensorFile):
    """A file of `torch.save` that holds tensors and nothing else."""

    def __init__(self, path: Path) -> None:
        self.file, self._tensors = OpenFile(path), _unpickle(path)
        self.file.check_in_place()
        self.names = self._tensors.keys()

    def read(self, name: str) -> HostArray:
        return self._tensors[name]


def _unpickle(path: Path) -> dict[str, HostArray]:
    require(f"reading {path.name}", "torch")
    import torch

    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is damaged, or holds more than tensors and would run code; save it as safetensors"
        ) from error
    except Exception as error:  # torch raises errors of many types for a damaged file
        raise damaged(path, one_line(error)) from error
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(one, torch.Tensor) and not one.is_sparse for name, one in content.items()
    ):
        raise ModelError(f"{path} does not hold tensors by name; save the state_dict alone")
    try:
        return {name: to_numpy(tensor.detach()) for name, tensor in content.items()}
    except TypeError as error:
        raise ModelError(f"{path} holds a tensor that cannot be read ({one_line(error)}); {_REMEDY}") from error


def damaged(path: Path, how: str) -> ModelError:
    return ModelError(f"{path} is cut off or damaged ({how}); delete {path.resolve().name} and download it again")
