"""Reads a Hugging Face checkpoint: its configs, its tokenizer and its tensors. Its code runs only if trusted."""

import codecs
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from logging import CRITICAL
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import logging

from forerun import machine
from forerun.errors import ModelError, OptionError, Quantize, check_flag, one_line
from forerun.models.awq import REMEDY, Awq
from forerun.models.config import model_spec
from forerun.models.files import INDEX, Tensors, checked_tensor, open_safetensors, read_index, read_json
from forerun.models.hub import ModelFiles
from forerun.models.spec import ModelSpec
from forerun.ops import Codes
from forerun.textfile import decode_text

Tokenizer = PreTrainedTokenizerBase

_WEIGHTS = "model.safetensors"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Checkpoint(Tensors, Protocol):
    """A model that is not yet on a backend: saved in files, or loaded by transformers."""

    name: str
    config: PreTrainedConfig
    spec: ModelSpec
    generation_config: dict[str, Any]
    trusts_code: bool
    parse_special: bool  # whether a special token that a message spells out is that token, and not text
    awq: Awq | None

    @property
    def tokenizer(self) -> Tokenizer: ...

    def own_code(self) -> str | None:
        """Why the model may not be what its config describes."""

    def module(self, quantize: Quantize | None) -> Any:
        """The whole model as transformers builds it, if there is memory to pack it."""


def check_memory(name: str, parameters: int, bytes_per_weight: float) -> None:
    needed, available = parameters * bytes_per_weight, machine.available_memory()
    if needed > available:
        smaller = " or quantize='int8'" if bytes_per_weight >= 2 else " or quantize='int4'" * (bytes_per_weight > 1)
        raise ModelError(
            f"{name} needs {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is available; "
            f"free some memory, or choose a smaller model{smaller}"
        )


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """For work whose faults Forerun reports itself, in one line."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


class SavedCheckpoint:
    parse_special = False

    def __init__(self, model: str | os.PathLike[str], trust_remote_code: bool = False) -> None:
        if not isinstance(model, str | os.PathLike):
            raise OptionError(f"a model is a Hugging Face id or a folder, not {model!r}")
        self.name = os.fspath(model)
        self.trusts_code = check_flag("trust_remote_code", trust_remote_code)
        self._files = ModelFiles(self.name, with_code=trust_remote_code)
        fields = read_json(self._files.folder / "config.json")
        if self._files.has_only_gguf():
            raise ModelError(f"{self.name} holds GGUF files, which Forerun does not read; {REMEDY}")
        if fields is None:
            raise ModelError(f"{self.name} has no config.json; give a model saved by transformers")
        self._runs_code = trust_remote_code and "AutoModelForCausalLM" in (fields.get("auto_map") or ())
        self.awq = Awq.of(self.name, settings) if (settings := fields.get("quantization_config")) else None
        self.config, self.spec = self._read_config(fields)
        # Without a file of their own, the generation defaults are in the config, as in transformers.
        self.generation_config = read_json(self._files.folder / "generation_config.json") or fields

    def _read_config(self, fields: dict[str, Any]) -> tuple[PreTrainedConfig, ModelSpec]:
        family = fields.get("model_type")
        if not self._runs_code and not (isinstance(family, str) and family in transformers.CONFIG_MAPPING):
            remedy = "upgrade transformers, if the model is new"
            if fields.get("auto_map"):
                remedy = "it brings its own code, which runs with --trust-remote-code; read that code first"
            raise ModelError(f"{self.name} has model_type {family!r}, which transformers does not know; {remedy}")
        fields = {name: value for name, value in fields.items() if name != "quantization_config"}
        if family == "mistral" and "layer_types" in fields:
            fields = fields | {"model_type": "ministral"}  # as transformers takes it
        try:
            if self._runs_code:
                config = AutoConfig.from_pretrained(self._plain_folder, trust_remote_code=True)
            else:
                config = AutoConfig.for_model(**_with_special_floats(fields))
            if config.is_encoder_decoder:
                raise ValueError("it is an encoder-decoder model, and not a causal one")
            return config, model_spec(config)
        except Exception as error:  # transformers validates configs with errors of many types
            raise ModelError(f"the config.json of {self.name} cannot be run: {one_line(error)}") from error

    @cached_property
    def tokenizer(self) -> Tokenizer:
        folder = self._files.folder
        has_code = self.trusts_code and (folder / "tokenizer_config.json").is_file()
        if not has_code and not any((folder / name).is_file() for name in _TOKENIZER_FILES):
            raise ModelError(f"{self.name} has no tokenizer; save one beside the weights with `save_pretrained`")
        try:
            tokenizer: Tokenizer = AutoTokenizer.from_pretrained(
                self._plain_folder, config=self.config, trust_remote_code=self.trusts_code
            )
        except Exception as error:  # the tokenizers library raises plain exceptions
            raise ModelError(f"the tokenizer of {self.name} cannot be read: {one_line(error)}") from error
        if not tokenizer.chat_template:  # a multimodal model may have saved it for its processor alone
            tokenizer.chat_template = (read_json(folder / "chat_template.json") or {}).get("chat_template")
        return tokenizer

    def own_code(self) -> str | None:
        return "it brings its own code" if self._runs_code else None

    def has(self, name: str) -> bool:
        return name in self._homes

    def tensor(self, name: str, *shape: int) -> Tensor:
        """The tensor is mapped from its file, and leaves memory again as soon as it is dropped."""
        return checked_tensor(self.name, name, self._read(name), shape)

    def codes(self, module: str, outputs: int, inputs: int) -> Codes | None:
        """None for a module that is stored in floating point."""
        if self.awq is None or self.has(f"{module}.weight"):
            return None
        return self.awq.codes(self._read, module, outputs, inputs)

    def stamp(self) -> tuple[str, str]:
        """Where the model is, and what changes whenever its weights do."""
        files = ((path.resolve(), path.stat()) for path in sorted(set(self._homes.values())))
        changes = [(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in files]
        return str(self._files.folder.resolve()) if self._files.is_local else self.name, repr((changes, self.awq))

    def _read(self, name: str) -> Tensor | None:
        if name not in self._homes:
            return None
        with open_safetensors(self._homes[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def module(self, quantize: Quantize | None) -> Any:
        if self.awq:
            raise ModelError(f"{self.name} is AWQ, which only Forerun's own decoder runs; use its 16-bit checkpoint")
        # transformers reads the weights at their stored size, whatever they become.
        check_memory(self.name, sum(path.stat().st_size for path in set(self._homes.values())), 1)
        load: Any = transformers.AutoModelForCausalLM.from_pretrained
        try:
            with quiet_transformers():
                module, report = load(
                    self._plain_folder,
                    config=self.config,
                    dtype=self._stored_type(),
                    trust_remote_code=self._runs_code,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,  # to be named below
                )
        except Exception as error:
            raise ModelError(f"transformers cannot load {self.name} as a causal model: {one_line(error)}") from error
        if lacking := [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]:
            raise ModelError(
                f"{self.name} lacks the tensor {min(lacking)}, or has it in a shape that config.json does not give"
            )
        return module

    @cached_property
    def _plain_folder(self) -> Path:
        """transformers refuses JSON with a byte-order mark, which Windows editors add. It then gets a copy without."""
        folder, marked = self._files.folder, set()
        for path in folder.glob("*.json"):
            with suppress(OSError), path.open("rb") as file:
                if file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                    marked.add(path)
        if not marked:
            return folder
        copy = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, copy, ignore_errors=True)
        for path in folder.iterdir():
            if path in marked:
                (copy / path.name).write_text(decode_text(path.read_bytes(), str(path)), "utf-8")
            else:
                (copy / path.name).symlink_to(path.absolute())
        return copy

    def _stored_type(self) -> torch.dtype:
        """That of the largest tensor. The config may name another, and loading as that would round the weights."""
        sizes = []
        for path in set(self._homes.values()):
            with open_safetensors(path) as file:
                sizes += [(math.prod(part.get_shape()), part.get_dtype()) for part in map(file.get_slice, file.keys())]
        return {"BF16": torch.bfloat16, "F16": torch.float16}.get(max(sizes)[1], torch.float32)

    @cached_property
    def _homes(self) -> dict[str, Path]:
        """The file of each tensor. Every file is checked here, before any is loaded."""
        filenames = [_WEIGHTS]
        if not (self._files.folder / _WEIGHTS).is_file() and (shards := read_index(self._files, _WEIGHTS + INDEX)):
            filenames = sorted(set(shards.values()))
        homes: dict[str, Path] = {}
        for filename in filenames:
            path = self._files.fetch(filename)
            if path is None:
                raise ModelError(f"{self.name} has no {filename}; Forerun needs all the weights, as safetensors")
            with open_safetensors(path) as file:
                homes.update(dict.fromkeys(file.keys(), path))
        return homes


def _with_special_floats(value: Any) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}, since JSON has none."""
    if isinstance(value, dict):
        if set(value) == {"__float__"}:
            return float(value["__float__"])
        return {key: _with_special_floats(one) for key, one in value.items()}
    return list(map(_with_special_floats, value)) if isinstance(value, list) else value
