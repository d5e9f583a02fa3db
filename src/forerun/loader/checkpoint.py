"""Reads a Hugging Face checkpoint: its configs, its tokenizer and its tensors. Its code runs only if trusted."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from logging import CRITICAL
from typing import Any, Protocol

import transformers
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import logging

from forerun.errors import ModelError, OptionError, Quantize, check_flag, one_line
from forerun.loader.awq import REMEDY, Awq
from forerun.loader.config import model_spec
from forerun.loader.files import Tensors, checked_tensor, read_json
from forerun.loader.hub import ModelFiles
from forerun.loader.lora import TABLES, base_and_adapters, plain_name
from forerun.loader.shards import Shards, stamp_of
from forerun.loader.spec import ModelSpec
from forerun.loader.tokenizer import Tokenizer, has_tokenizer, read_tokenizer, saved_template
from forerun.ops import QuantizedTensor
from forerun.utils import hardware
from forerun.utils.log import notice
from forerun.utils.progress import doing

_SIGNS_OF_CODES = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", ".SCB", ".absmax", ".scales")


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
    needed, available = parameters * bytes_per_weight, hardware.available_memory()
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

    def __init__(
        self,
        model: str | os.PathLike[str],
        trust_remote_code: bool = False,
        revision: str | None = None,
        lora: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise OptionError(f"a model is a Hugging Face id or a folder, not {model!r}")
        self.name = os.fspath(model)
        self.trusts_code = check_flag("trust_remote_code", trust_remote_code)
        self.files, self._adapters = base_and_adapters(ModelFiles(self.name, trust_remote_code, revision), lora)
        base, fields = self.files.name, read_json(self.files.folder / "config.json")
        if self.files.has_only_gguf():
            raise ModelError(f"{base} holds GGUF files, which Forerun does not read; {REMEDY}")
        if fields is None:
            raise ModelError(f"{base} has no config.json; give a model saved by transformers")
        self._runs_code = trust_remote_code and "AutoModelForCausalLM" in (fields.get("auto_map") or ())
        settings = fields.get("quantization_config")
        if settings and self._adapters:
            raise ModelError(
                f"{base} is already quantised, and an adapter is merged before that; "
                f"give its 16-bit checkpoint as the model, and lora={self._adapters[0].name}"
            )
        self.awq = Awq.of(base, settings) if settings else None
        self._weights_file = fields.get("transformers_weights")
        # What an adapter was saved with is what it was trained with, so its files come first.
        self._sources = [*(adapter.files for adapter in reversed(self._adapters)), self.files]
        self.config, self.spec = self._read_config(fields)
        # Without a file of their own, the generation defaults are in the config, as in transformers.
        defaults = (read_json(files.folder / "generation_config.json") for files in self._sources)
        self.generation_config = next(filter(None, defaults), fields)

    def _read_config(self, fields: dict[str, Any]) -> tuple[PreTrainedConfig, ModelSpec]:
        family = fields.get("model_type")
        if not self._runs_code and not (isinstance(family, str) and family in transformers.CONFIG_MAPPING):
            remedy = "upgrade transformers, if the model is new"
            if fields.get("auto_map"):
                remedy = "it brings its own code, which runs with --trust-remote-code; read that code first"
            raise ModelError(f"{self.name} has model_type {family!r}, which transformers does not know; {remedy}")
        fields = {name: value for name, value in fields.items() if name != "quantization_config"}
        rows = next(filter(None, (adapter.vocabulary() for adapter in reversed(self._adapters))), None)
        if family == "mistral" and "layer_types" in fields:
            fields = fields | {"model_type": "ministral"}  # as transformers takes it
        try:
            if self._runs_code:
                config = AutoConfig.from_pretrained(self.files.plain_folder, trust_remote_code=True)
            else:
                config = AutoConfig.for_model(**_with_special_floats(fields))
            if config.is_encoder_decoder:
                raise ValueError("it is an encoder-decoder model, and not a causal one")
            config.name_or_path = self.files.name  # by which transformers knows models that name a wrong tokenizer
            if rows:
                config.get_text_config(decoder=True).vocab_size = rows
            return config, model_spec(config)
        except Exception as error:  # transformers validates configs with errors of many types
            raise ModelError(f"the config.json of {self.files.name} cannot be run: {one_line(error)}") from error

    @cached_property
    def tokenizer(self) -> Tokenizer:
        read = (read_tokenizer(files, self.config, self.trusts_code) for files in filter(has_tokenizer, self._sources))
        tokenizer = next(read, None) or read_tokenizer(self.files, self.config, self.trusts_code)
        if self._adapters:  # which may bring a tokenizer without a template, or a template alone
            tokenizer.chat_template = next(filter(None, map(saved_template, self._sources)), None)
        return tokenizer

    def own_code(self) -> str | None:
        return "it brings its own code" if self._runs_code else None

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._shards.homes

    def tensor(self, name: str, *shape: int, is_transposed: bool = False) -> Tensor:
        """With any adapters merged in, which have to know if a matrix is stored as [inputs, outputs]."""
        tensor = self._shards.read(self._stored_name(name))
        for adapter in self._adapters:
            tensor = None if tensor is None else adapter.merged(name, tensor, is_transposed)
        return checked_tensor(self.name, name, tensor, shape)

    def codes(self, module: str, outputs: int, inputs: int) -> QuantizedTensor | None:
        """None for a module that is stored in floating point."""
        if self.awq is None or self.has(f"{module}.weight"):
            return None
        return self.awq.codes(self._shards.read, module, outputs, inputs)

    def check_adapters_fit(self) -> None:
        for adapter in self._adapters:
            adapter.check_fits(self.files.name, [*self._shards.homes, *TABLES * bool(self._shared_table)])

    def stamp(self) -> tuple[str, str]:
        """Where the model is, and what changes whenever its weights do."""
        paths = [*self._shards.paths, *(adapter.path for adapter in self._adapters)]
        changes = stamp_of(paths), self.awq, *(adapter.stamp() for adapter in self._adapters)
        return " + ".join(files.place for files in reversed(self._sources)), repr(changes)

    def module(self, quantize: Quantize | None) -> Any:
        if self.awq:
            raise ModelError(f"{self.name} is AWQ, which only Forerun's own decoder runs; use its 16-bit checkpoint")
        # transformers reads the weights at their stored size, whatever they become.
        check_memory(self.name, sum(path.stat().st_size for path in self._shards.paths), 1)
        load: Any = transformers.AutoModelForCausalLM.from_pretrained
        try:
            with quiet_transformers(), doing(f"loading {self.name} with transformers"):
                module, report = load(
                    self.files.plain_folder,
                    config=self.config,
                    dtype=self._shards.stored_type(),
                    trust_remote_code=self._runs_code,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,  # to be named below
                )
        except Exception as error:
            raise ModelError(f"transformers cannot load {self.name} as a causal model: {one_line(error)}") from error
        lacking = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
        if lacking := [name for name in lacking if not any(adapter.replaces(name) for adapter in self._adapters)]:
            raise ModelError(
                f"{self.name} lacks the tensor {min(lacking)}, or has it in a shape that config.json does not give"
            )
        for adapter in self._adapters:
            adapter.merge_into(module, self.files.name)
        return module

    def _stored_name(self, name: str) -> str:
        is_shared = self._shared_table and name not in self._shards.homes and plain_name(name) in TABLES
        return self._shared_table if is_shared else name

    @cached_property
    def _shared_table(self) -> str:
        """The one tensor that is both embedding and head, if an adapter may part them."""
        is_tied = getattr(self.config.get_text_config(decoder=True), "tie_word_embeddings", False)
        if is_tied and any(adapter.changes(name) for adapter in self._adapters for name in TABLES):
            return next((name for name in self._shards.homes if plain_name(name) in TABLES), "")
        return ""

    @cached_property
    def _shards(self) -> Shards:
        shards = Shards(self.files, self._weights_file)
        if not self.awq and (sign := next((name for name in shards.homes if name.endswith(_SIGNS_OF_CODES)), None)):
            raise ModelError(f"{self.files.name} is already quantised, as its tensor {sign} shows; {REMEDY}")
        for adapter in self._adapters:
            notice(f"the LoRA adapter {adapter.name} is merged into {self.files.name}")
        return shards


def _with_special_floats(value: Any) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}, since JSON has none."""
    if isinstance(value, dict):
        if set(value) == {"__float__"}:
            return float(value["__float__"])
        return {key: _with_special_floats(one) for key, one in value.items()}
    return list(map(_with_special_floats, value)) if isinstance(value, list) else value
