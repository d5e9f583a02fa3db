"""A model whose spec, tokenizer, template and tensors all come from one GGUF file."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from forerun.errors import ModelError, one_line
from forerun.loader.checkpoint import Checkpoint, Preset
from forerun.loader.families import text_config
from forerun.loader.families.config import model_spec
from forerun.loader.gguf.architectures import read_config
from forerun.loader.gguf.container import read_gguf
from forerun.loader.gguf.metadata import Keys
from forerun.loader.gguf.modelfile import read_modelfile
from forerun.loader.gguf.ollama_dialect import as_from_llama_cpp
from forerun.loader.gguf.ollama_store import OLLAMA, ChatFormat, chat_format
from forerun.loader.gguf.tensor_names import sources_of
from forerun.loader.gguf.tensors import GgufTensors
from forerun.loader.gguf.vocabulary import GgufVocabulary
from forerun.loader.spec import Unsupported
from forerun.loader.tensors.open_file import OpenFile
from forerun.loader.tokenizer.native import NativeTokenizer, Tokenizer
from forerun.loader.vision.gguf import PROJECTORS
from forerun.loader.vision.mmproj import mmproj_files, named_tower, own_tower, tower_among
from forerun.ops.arrays import HostArray
from forerun.ops.formats import BlockTensor, Weight, WeightFormat
from forerun.utils.log import notice_once
from forerun.vision.processors import Idefics3Processor

# transformers' name for each of general.sampling's settings, and its type.
_SAMPLING = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
}
_UNAPPLIED = ("general.sampling.xtc_probability", "general.sampling.mirostat")
_GEMMA4_SIZES = {35: "E2B", 42: "E4B", 48: "12B", 30: "26B-A4B", 60: "31B"}  # by the count of layers
_FILE_TYPE = re.compile(r"[-.](UD-|i1-)?(I?Q\d|B?F16|F32|MXFP4).*|\.gguf$", re.IGNORECASE)


class GgufCheckpoint(Checkpoint):
    is_gguf = True

    def __init__(self, name: str, paths: list[Path]) -> None:
        file = read_gguf(paths)
        self._place, self._parts = str(paths[0].resolve()), file.parts
        self.name, self._paths = name, paths
        try:
            metadata, infos, unchanged = as_from_llama_cpp(name, file)
            self._tensors = GgufTensors(name, infos, unchanged)
            self.config, architecture = read_config(name, metadata, self._tensors)
            self.spec = model_spec(self.config["model_type"], text_config(self.config))
            self._tensors.match(sources_of(self.config, self._tensors, architecture.interleaves_rope))
        except (ArithmeticError, LookupError, TypeError, ValueError, Unsupported) as error:
            raise ModelError(f"the metadata of {name} cannot be run: {one_line(error)}") from error
        chats = ChatFormat() if "tokenizer.chat_template" in metadata else chat_format(name, paths[0])
        self._vocabulary: GgufVocabulary | None = GgufVocabulary(name, file.metadata, self.spec.vocabulary, chats)
        self._has_chat_template = bool(self._vocabulary.chat_template)
        self.infill_tokens = self._vocabulary.infill_tokens
        general = Keys(name, file.metadata, "general.")
        self._marks_images = Idefics3Processor.markup_tokens[0] in file.metadata["tokenizer.ggml.tokens"]
        self._title = general.get("name", str, "")
        self.generation_config = _sampling(general) | {"eos_token_id": self._vocabulary.end_tokens}
        self.generation_config["suppress_tokens"] = self._vocabulary.suppressed_tokens
        self._unapplied = [key for key in _UNAPPLIED if str(file.metadata.get(key, 0)) not in ("0", "0.0")]
        self.quantization = self.stored_format if self.stored_format.is_gguf else None
        self.vision, self._mmproj_problem = own_tower(name, file, self.config), ""

    def open_tower(self, mmproj: Path | None = None) -> None:
        """From that file, or else one that goes with it. Text needs none, so a fault in those waits for a picture."""
        if mmproj:
            self.vision = named_tower(self.name, mmproj, self.config)
        elif not self.vision and self.may_have_tower and (paths := mmproj_files(self.name, self._paths[0])):
            try:
                self.vision = tower_among(self.name, paths, self.config, self._title, self._paths[0].name)
            except ModelError as error:
                self._mmproj_problem = str(error)

    @property
    def may_have_tower(self) -> bool:
        family = self.config["model_type"]
        return family in PROJECTORS and (family != "llama" or self._marks_images)

    @property
    def without_vision(self) -> str:
        if self._mmproj_problem:
            return f"{self.name} cannot see pictures: {self._mmproj_problem}"
        if not self.may_have_tower:
            return super().without_vision
        remedy = "put it beside the model, name it with mmproj, or fetch it with `forerun pull`"
        return f"{self.name} reads only text without an mmproj file; if it has one, {remedy}"

    @property
    def original_name(self) -> str:
        """The converter takes general.name from a folder, which may be called `models`, or named for a commit."""
        if re.search(r"\d[BM]\b", self._title, re.IGNORECASE) and not re.fullmatch("[0-9A-Fa-f]{40}", self._title):
            return str(self._title.replace(" ", "-"))
        if self.name.split(":")[:2] == ["ollama", "gemma4"] and (size := _GEMMA4_SIZES.get(self.spec.layers)):
            return f"gemma-4-{size}-it"  # Ollama's converter gives no name, and a tag may be `latest`
        return _FILE_TYPE.sub(
            "", self.name.removeprefix(OLLAMA) if self.name.startswith(OLLAMA) else self._paths[0].name
        )

    @property
    def stored_files(self) -> list[OpenFile]:
        return self._parts

    @property
    def stored_format(self) -> WeightFormat:
        return self._tensors.weights_by_format().most_common(1)[0][0]

    @property
    def has_chat_template(self) -> bool:
        return self._has_chat_template

    @cached_property
    def preset(self) -> Preset:
        return read_modelfile(self.name.removeprefix(OLLAMA)) if self.name.startswith(OLLAMA) else Preset()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        assert self._vocabulary
        tokenizer, self._vocabulary = self._vocabulary.tokenizer(), None  # its lists take tens of megabytes
        return tokenizer

    def transformers_tokenizer(self) -> Any:
        if isinstance(native := self.tokenizer, NativeTokenizer):
            from transformers import PreTrainedTokenizerFast

            vars(self)["tokenizer"] = PreTrainedTokenizerFast(
                tokenizer_object=native.backend_tokenizer,
                chat_template=native.chat_template,
                **native.special_tokens_map,
            )
        return self.tokenizer

    def check_tensors(self) -> None:
        if self._unapplied:
            notice_once(f"{self.name} sets {', '.join(self._unapplied)}, which Forerun does not apply")
        counts = self._tensors.weights_by_format()
        if widened := sorted(kind for kind in counts if kind.has_codebook):
            packed = sum(counts[kind] * kind.bytes_per_weight for kind in widened)
            stored = sum(counts[kind] * kind.block.file_bytes / kind.block.weights for kind in widened)
            notice_once(
                f"the weights of {self.name} in {', '.join(widened)} keep their values, but take {packed / 1e9:.2g} GB "
                f"of memory, which is {packed / stored:.1f} times what they take in the file"
            )

    def has(self, name: str) -> bool:
        return name in self._tensors.sources

    def tensor(self, name: str, *shape: int) -> HostArray:
        return self._read(name, shape)[:].reshape(shape)

    def table(self, module: str, rows: int, width: int) -> HostArray | BlockTensor:
        return self._read(f"{module}.weight", (rows, width))

    def weight(self, module: str, outputs: int, inputs: int, is_transposed: bool = False) -> Weight:
        """The converter has turned any transposed ones."""
        return self.table(module, outputs, inputs)

    def stamp(self) -> tuple[str, str]:
        return self._place, repr([part.stamp for part in self._parts])

    def module(self) -> NoReturn:
        raise ModelError(f"{self.name} is GGUF, which only Forerun's own decoder runs; use its safetensors checkpoint")

    def _read(self, name: str, shape: tuple[int, ...]) -> HostArray | BlockTensor:
        if not self.has(name) or self._tensors.sources[name].shape != shape:
            raise ModelError(f"{self.name} has no tensor that stands for {name} {list(shape)}")
        return self._tensors.read(name)


def _sampling(general: Keys) -> dict[str, Any]:
    """No key says whether to sample, so a temperature does."""
    given = {ours: general.get(f"sampling.{key}", kind, None) for key, (ours, kind) in _SAMPLING.items()}
    return given | {"do_sample": bool(given["temperature"])}
