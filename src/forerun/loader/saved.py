"""A Hugging Face checkpoint in files: its configs, its tokenizer and its tensors. Its code runs only if trusted."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from forerun.errors import ModelError, one_line
from forerun.loader.checkpoint import Checkpoint, check_memory
from forerun.loader.families import is_native, text_config
from forerun.loader.families.config import model_spec
from forerun.loader.hub.files import ModelFiles
from forerun.loader.json_files import read_json
from forerun.loader.spec import ModelSpec
from forerun.loader.tensors import mxfp4
from forerun.loader.tensors.awq import REMEDY, Awq
from forerun.loader.tensors.files import checked_tensor
from forerun.loader.tensors.lora import TABLES, base_and_adapters, plain_name
from forerun.loader.tensors.open_file import FolderListing, OpenFile
from forerun.loader.tensors.shards import ModelShards
from forerun.loader.tokenizer.files import are_identical, has_tokenizer, read_tokenizer, saved_template
from forerun.loader.tokenizer.native import NativeTokenizer, Tokenizer
from forerun.loader.vision.families import has_tower
from forerun.loader.vision.saved import SavedVision
from forerun.ops.arrays import HostArray
from forerun.ops.formats import Weight, WeightFormat
from forerun.utils.imports import require
from forerun.utils.log import notice
from forerun.utils.progress import doing

_QUANTIZED_ENDINGS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", ".SCB", ".absmax", ".scales")
_CONFIG_FILES = ("config.json", "generation_config.json", "adapter_config.json")
_WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json", "adapter_model.bin")
_TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("*.model", "*.tiktoken"),  # vocabularies that only transformers reads
    *("chat_template.*", "additional_chat_templates/*"),
)


class SavedCheckpoint(Checkpoint):
    files: ModelFiles

    def __init__(
        self,
        model: str | os.PathLike[str] | ModelFiles,
        trust_remote_code: bool = False,
        revision: str | None = None,
        lora: str | os.PathLike[str] | None = None,
    ) -> None:
        named = model if isinstance(model, ModelFiles) else ModelFiles(os.fspath(model), trust_remote_code, revision)
        self.name, self.trusts_code = named.name, trust_remote_code
        self.files, self._adapters = base_and_adapters(named, lora)
        # What an adapter was saved with is what it was trained with, so its files come first.
        self._sources = [*(adapter.files for adapter in reversed(self._adapters)), self.files]
        self._place = " + ".join(files.place for files in reversed(self._sources))
        folders = [files.folder for files in self._sources]
        self._config_files = FolderListing(folders, _CONFIG_FILES)
        self._weight_files = FolderListing(folders, _WEIGHT_FILES)
        self._tokenizer_files = FolderListing(folders, _TOKENIZER_FILES)
        base, fields = self.files.name, read_json(self.files.folder / "config.json")
        if self.files.has_only_gguf():
            raise ModelError(
                f"{base} holds GGUF files, and an adapter is merged only into safetensors; use that checkpoint"
            )
        if fields is None:
            raise ModelError(f"{base} has no config.json; give a model saved by transformers")
        self._runs_code = trust_remote_code and "AutoModelForCausalLM" in (fields.get("auto_map") or ())
        settings = fields.pop("quantization_config", None)
        if settings and self._adapters:
            raise ModelError(
                f"{base} is already quantised, and an adapter is merged before that; "
                f"give its 16-bit checkpoint as the model, and lora={self._adapters[0].name}"
            )
        is_mxfp4 = isinstance(settings, dict) and settings.get("quant_method") == "mxfp4"
        if is_mxfp4 and fields.get("model_type") == "gpt_oss":
            self.expert_format, settings = WeightFormat.MXFP4, None
        self._awq = Awq.of(base, settings) if settings else None
        self.quantization = WeightFormat.INT4 if self._awq else None
        if fields.get("model_type") == "mistral" and "layer_types" in fields:
            fields["model_type"] = "ministral"  # as transformers takes it
        self._vocabulary = next(filter(None, (adapter.vocabulary() for adapter in reversed(self._adapters))), None)
        if self._vocabulary:
            (fields["text_config"] if isinstance(fields.get("text_config"), dict) else fields)["vocab_size"] = (
                self._vocabulary
            )
        self.config = fields
        self.spec = self._read_spec()
        if has_tower(fields):
            self.vision = SavedVision(self, self._sources, lambda: self._shards)
        # Without a file of their own, the generation defaults are in the config, as in transformers.
        defaults = (read_json(files.folder / "generation_config.json") for files in self._sources)
        self.generation_config = next(filter(None, defaults), fields)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        files = self.tokenizer_files
        if not has_tokenizer(files) and not (self.trusts_code and (files.folder / "tokenizer_config.json").is_file()):
            raise ModelError(f"{files.name} has no tokenizer; save one beside the weights with `save_pretrained`")
        native = None if self._runs_code else read_tokenizer(files, self.config)
        tokenizer = self._read_with_transformers() if native is None else native
        if self._adapters:  # which may bring a tokenizer without a template, or a template alone
            tokenizer.chat_template = next(filter(None, map(saved_template, self._sources)), None)
        self._tokenizer_files.check()
        return tokenizer

    def transformers_tokenizer(self) -> Any:
        if isinstance(native := self.tokenizer, NativeTokenizer):
            vars(self)["tokenizer"] = theirs = self._read_with_transformers()
            theirs.chat_template = native.chat_template
        return self.tokenizer

    def shares_tokenizer_files(self, other: Checkpoint) -> bool:
        return isinstance(other, SavedCheckpoint) and are_identical(self.tokenizer_files, other.tokenizer_files)

    @property
    def stored_files(self) -> list[OpenFile]:
        return [*self._shards.files, *(adapter.tensors.file for adapter in self._adapters)]

    @property
    def settings_files(self) -> dict[str, list[Path]]:
        self._config_files.check()
        self._tokenizer_files.check()
        files = {"config": sorted(self._config_files.versions), "tokenizer": sorted(self._tokenizer_files.versions)}
        return files | {"code": sorted(self.files.folder.glob("*.py")) if self.trusts_code else []}

    @property
    def stored_format(self) -> WeightFormat:
        return self._shards.stored_format

    def own_code(self) -> str | None:
        return "it brings its own code" if self._runs_code else None

    def has(self, name: str) -> bool:
        homes = self._shards.homes
        return self._stored_name(name) in homes or bool(self.expert_format and name + mxfp4.BLOCKS in homes)

    def tensor(self, name: str, *shape: int, is_transposed: bool = False) -> HostArray:
        """With any adapters merged in, which have to know if a matrix is stored as [inputs, outputs]."""
        tensor = self._shards.read(self._stored_name(name))
        for adapter in self._adapters:
            tensor = None if tensor is None else adapter.merged(name, tensor, is_transposed)
        return checked_tensor(self.name, name, tensor, shape)

    def weight(self, module: str, outputs: int, inputs: int, is_transposed: bool = False) -> Weight:
        if self._awq and not self.has(f"{module}.weight"):
            return self._awq.weight(self._shards.read, module, outputs, inputs)
        if is_transposed:
            return self.tensor(f"{module}.weight", inputs, outputs, is_transposed=True).T
        return self.tensor(f"{module}.weight", outputs, inputs)

    def expert(self, name: str, number: int, shape: tuple[int, int, int], is_transposed: bool) -> Weight:
        if self.expert_format and name not in self._shards.homes:
            return mxfp4.read_expert(self.name, self._shards.read, name, number, shape)
        return super().expert(name, number, shape, is_transposed)

    def check_tensors(self) -> None:
        for adapter in self._adapters:
            names = [*self._shards.homes, *(TABLES if self._shared_table else ())]
            adapter.check_fits(self.files.name, names, sees=bool(self.vision and not self.vision.problem))

    def check_in_place(self) -> None:
        self._config_files.check()
        self._weight_files.check(may_grow=True)  # by downloads

    def stamp(self) -> tuple[str, str]:
        files, adapters = [file.stamp for file in self.stored_files], [adapter.stamp() for adapter in self._adapters]
        return self._place, repr((files, self.config, self._awq, adapters))

    def module(self) -> Any:
        if kind := "AWQ" if self._awq else self.expert_format:
            raise ModelError(f"{self.name} is {kind}, which only Forerun's own decoder runs; use its 16-bit checkpoint")
        config = self._transformers_config
        from forerun.loader.via_transformers import least_parameters, read_module

        check_memory(self.name, least_parameters(self.name, config, self._runs_code), 2, may_quantize=False)
        # transformers reads the weights at their stored size, whatever they become.
        check_memory(self.name, sum(file.size for file in self._shards.files), 1)
        with doing(f"loading {self.name} with transformers"):
            module = read_module(self.files, config, self.stored_format, self._runs_code, self._adapters)
        self.check_in_place()
        return module

    def _read_spec(self) -> ModelSpec:
        try:
            text = self._text_config
            return model_spec(self.config.get("model_type") or text.model_type, text)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"the config.json of {self.files.name} cannot be run: {one_line(error)}") from error

    @property
    def _text_config(self) -> Any:
        if is_native(self.config) and not self._runs_code:
            return text_config(self.config)
        return self._transformers_config.get_text_config(decoder=True)

    @cached_property
    def _transformers_config(self) -> Any:
        require(f"{self.name}, whose model_type is {self.config.get('model_type')!r},")
        from forerun.loader.via_transformers import read_config

        return read_config(self.files, self.config, self._runs_code, self._vocabulary)

    @property
    def tokenizer_files(self) -> ModelFiles:
        return next(filter(has_tokenizer, self._sources), self.files)

    def _read_with_transformers(self) -> Tokenizer:
        require(f"the tokenizer of {self.name}")
        from forerun.loader import via_transformers

        tokenizer: Tokenizer = via_transformers.read_tokenizer(
            self.tokenizer_files, self._transformers_config, self.trusts_code
        )
        self._tokenizer_files.check()
        return tokenizer

    def _stored_name(self, name: str) -> str:
        is_shared = self._shared_table and name not in self._shards.homes and plain_name(name) in TABLES
        return self._shared_table if is_shared else name

    @cached_property
    def _shared_table(self) -> str:
        """The one tensor that is both embedding and LM head, if an adapter may part them."""
        if not any(adapter.changes(name) for adapter in self._adapters for name in TABLES):
            return ""
        is_tied = getattr(self._text_config, "tie_word_embeddings", False)
        return next((name for name in self._shards.homes if is_tied and plain_name(name) in TABLES), "")

    @cached_property
    def _shards(self) -> ModelShards:
        shards = ModelShards(self.files, self.config.get("transformers_weights"))
        if not self._awq and (sign := next((one for one in shards.homes if one.endswith(_QUANTIZED_ENDINGS)), None)):
            raise ModelError(f"{self.files.name} is already quantised, as its tensor {sign} shows; {REMEDY}")
        for adapter in self._adapters:
            notice(f"the LoRA adapter {adapter.name} is merged into {self.files.name}")
        self.check_in_place()
        return shards
