"""Reads JSON and tensors from a model's files. No code in them is run."""

import json
import pickle
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from forerun.errors import ModelError, one_line
from forerun.loader.hub import ModelFiles

INDEX = ".index.json"  # after the name that the file would have if it were not cut into shards


class Tensors(Protocol):
    def has(self, name: str) -> bool: ...

    def tensor(self, name: str, *shape: int) -> Tensor: ...


def checked_tensor(model: str, name: str, tensor: Tensor | None, shape: Sequence[int]) -> Tensor:
    if tensor is None:
        raise ModelError(f"{model} lacks the tensor {name}; its weights do not match its config.json")
    if tensor.shape != tuple(shape):
        raise ModelError(f"in {model}, {name} has shape {list(tensor.shape)}; config.json needs {list(shape)}")
    if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ModelError(f"in {model}, {name} is {tensor.dtype}; save it as bfloat16, float16 or float32")
    return tensor


def read_json(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())  # from bytes, json finds the encoding and skips a BOM
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not readable JSON ({one_line(error)}); mend it or download it again") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object; mend it or download it again")
    return content


def read_index(files: ModelFiles, filename: str) -> dict[str, str] | None:
    """The shard of each tensor."""
    if (index := read_json(files.folder / filename)) is None:
        return None
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(x, str) and Path(x).name == x for x in shards.values()):
        raise ModelError(f"{filename} of {files.name} has no weight_map of plain file names; download it again")
    return shards


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise _damaged(path, error) from error
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {one_line(error)}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """From safetensors, or from a file of `torch.save` that holds nothing else. They are mapped where that can be."""
    if path.suffix == ".safetensors":
        with open_safetensors(path) as file:
            return {name: file.get_tensor(name) for name in list(file.keys())}
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is damaged, or holds more than tensors and would run code; save it as safetensors"
        ) from error
    except Exception as error:  # torch raises errors of many types for a damaged file
        raise _damaged(path, error) from error
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(one, Tensor) and not one.is_sparse for name, one in content.items()
    ):
        raise ModelError(f"{path} does not hold tensors by name; save the state_dict alone")
    return {name: tensor.detach() for name, tensor in content.items()}


def _damaged(path: Path, error: Exception) -> ModelError:
    return ModelError(
        f"{path} is cut off or damaged ({one_line(error)}); delete {path.resolve().name} and download it again"
    )
