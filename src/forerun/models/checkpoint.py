"""Reads a Hugging Face checkpoint: its configs, its tokenizer and its tensors. None of its code runs."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from forerun.errors import ModelError, OptionError, one_line
from forerun.models.families import read_spec
from forerun.models.hub import ModelFiles

Tokenizer = PreTrainedTokenizerBase

_INDEX = "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str]) -> None:
        if not isinstance(model, str | os.PathLike):
            raise OptionError(f"a model is a Hugging Face id or a folder, not {model!r}")
        self.name = os.fspath(model)
        self._files = ModelFiles(self.name)
        config = self._read_json("config.json")
        if config is None:
            raise ModelError(f"{self.name} has no config.json; give a model saved by transformers")
        self._config, self.spec = read_spec(self.name, config)
        # Without a file of their own, the generation defaults are in the config, as in transformers.
        self.generation_config = self._read_json("generation_config.json") or config

    @cached_property
    def tokenizer(self) -> Tokenizer:
        folder = self._files.folder
        if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise ModelError(f"{self.name} has no tokenizer; save one beside the weights with `save_pretrained`")
        try:
            return AutoTokenizer.from_pretrained(folder, config=self._config, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain exceptions
            raise ModelError(f"the tokenizer of {self.name} cannot be read: {one_line(error)}") from error

    def has(self, name: str) -> bool:
        return name in self._homes

    def tensor(self, name: str, *shape: int) -> Tensor:
        """The tensor is mapped from its file, and leaves memory again as soon as it is dropped."""
        if name not in self._homes:
            raise ModelError(f"{self.name} lacks the tensor {name}; its weights do not match its config.json")
        with self._open(self._homes[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ModelError(f"in {self.name}, {name} has shape {list(tensor.shape)}; config.json needs {list(shape)}")
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ModelError(f"in {self.name}, {name} is {tensor.dtype}; save it as bfloat16, float16 or float32")
        return tensor

    @cached_property
    def _homes(self) -> dict[str, Path]:
        """The file of each tensor. Every file is checked here, before any is loaded."""
        filenames = ["model.safetensors"]
        if not (self._files.folder / filenames[0]).is_file() and (index := self._read_json(_INDEX)) is not None:
            shards = index.get("weight_map")
            if not isinstance(shards, dict) or not all(
                isinstance(x, str) and Path(x).name == x for x in shards.values()
            ):
                raise ModelError(f"{_INDEX} of {self.name} has no weight_map of plain file names; download it again")
            filenames = sorted(set(shards.values()))
        homes: dict[str, Path] = {}
        for filename in filenames:
            path = self._files.fetch(filename)
            if path is None:
                raise ModelError(f"{self.name} has no {filename}; Forerun needs all the weights, as safetensors")
            with self._open(path) as file:
                homes.update(dict.fromkeys(file.keys(), path))
        return homes

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            with safe_open(path, framework="pt") as file:
                yield file
        except SafetensorError as error:
            raise ModelError(
                f"{path} is cut off or damaged ({one_line(error)}); delete {path.resolve().name} and download it again"
            ) from error
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {one_line(error)}") from error

    def _read_json(self, filename: str) -> dict[str, Any] | None:
        path = self._files.folder / filename
        if not path.is_file():
            return None
        try:
            content = json.loads(path.read_bytes())  # from bytes, json finds the encoding and skips a BOM
        except (OSError, ValueError) as error:
            raise ModelError(
                f"{path} is not readable JSON ({one_line(error)}); mend it or download it again"
            ) from error
        if not isinstance(content, dict):
            raise ModelError(f"{path} does not hold a JSON object; mend it or download it again")
        return content
