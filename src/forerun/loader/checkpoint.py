"""A model that is not yet on a backend. A new kind of model file is a new subclass."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from forerun import system
from forerun.errors import ModelError
from forerun.loader.hub.files import ModelFiles
from forerun.loader.spec import ModelSpec
from forerun.loader.tensors.open_file import OpenFile
from forerun.loader.tokenizer.native import Tokenizer
from forerun.ops.arrays import HostArray
from forerun.ops.formats import BlockTensor, Weight, WeightFormat

if TYPE_CHECKING:
    from forerun.loader.vision.spec import VisionCheckpoint


class Preset(NamedTuple):
    """Defaults for requests, over those of the generation config: a Modelfile's, or the user's own."""

    system: str | None = None
    sampling: Mapping[str, Any] = {}  # among the `PRESET_FIELDS` of `SamplingParams`
    reasoning_effort: str | None = None
    messages: Sequence[dict[str, Any]] = ()  # with which each chat begins
    max_length: int | None = None


class Tensors(ABC):
    """Tensors by name: a model's, or a head's."""

    quantization: WeightFormat | None = None  # of the matrices that are stored already quantised

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def tensor(self, name: str, *shape: int) -> HostArray: ...

    def table(self, module: str, rows: int, width: int) -> HostArray | BlockTensor:
        """An embedding or an LM head. Either kind gives floats for the rows that it is indexed with."""
        return self.tensor(f"{module}.weight", rows, width)

    def weight(self, module: str, outputs: int, inputs: int, is_transposed: bool = False) -> Weight:
        """A module's matrix [outputs, inputs], dense or quantised. A transposed one is stored as [inputs, outputs]."""
        if is_transposed:
            return self.tensor(f"{module}.weight", inputs, outputs).T
        return self.tensor(f"{module}.weight", outputs, inputs)

    def expert(self, name: str, number: int, shape: tuple[int, int, int], is_transposed: bool) -> Weight:
        """One matrix of a tensor [experts, outputs, inputs]. Its shape says if it really is transposed."""
        count, outputs, inputs = shape
        if is_transposed:
            with contextlib.suppress(ModelError):
                return np.asarray(self.tensor(name, count, inputs, outputs)[number].T)
        return np.asarray(self.tensor(name, *shape)[number])


class Checkpoint(Tensors):
    name: str
    config: dict[str, Any]  # as in config.json
    spec: ModelSpec
    generation_config: dict[str, Any]
    files: ModelFiles | None = None
    trusts_code = False
    is_gguf = False
    keeps_module = False  # whether what `module` gives stays in memory, beside a packed copy
    expert_format: WeightFormat | None = None  # if its config says that the experts alone are quantised
    infill_tokens: Mapping[str, int] = {}  # that its files name, by llama.cpp's keys: pre, suf, mid, pad, rep and sep
    parse_special = False  # whether a special token that a message spells out is that token, and not text
    image_max_tokens: int | None = None  # if the user has set a limit
    vision: "VisionCheckpoint | None" = None  # its tower

    @property
    def without_vision(self) -> str:
        """What to tell someone who sends a picture, if it has no tower."""
        if self.config.get("vision_config") is not None:
            return f"Forerun does not run the vision tower of {self.name}, so it reads only text; choose another model"
        return f"{self.name} reads only text; choose a model that sees pictures"

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @property
    def has_tokenizer(self) -> bool:
        """A model that is given only token ids can do without."""
        try:
            return self.tokenizer is not None
        except ModelError:
            return False

    @property
    def original_name(self) -> str:
        """As on the Hub, without an owner, as far as that can be told."""
        return Path(self.name).name

    @property
    def stored_format(self) -> WeightFormat | None:
        """Of most of the weights in its files."""
        return None

    @property
    def stored_files(self) -> list[OpenFile]:
        """Those that hold its weights."""
        return []

    @property
    def settings_files(self) -> dict[str, list[Path]]:
        """Any others that shape its results, by what they hold."""
        return {}

    @property
    def preset(self) -> Preset:
        return Preset()

    @property
    def has_chat_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def shares_tokenizer_files(self, other: "Checkpoint") -> bool:
        """Siblings often do, and then their vocabularies need not be read to be compared."""
        return False

    @property
    def end_tokens(self) -> list[int]:
        """Those of the generation config, and then the tokenizer's."""
        end = self.generation_config.get("eos_token_id")
        ends = [*(end if isinstance(end, list) else [end]), self.tokenizer.eos_token_id]
        return [token for token in ends if token is not None]

    @abstractmethod
    def module(self) -> Any:
        """The whole model as transformers builds it."""

    def transformers_tokenizer(self) -> Any:
        """For whoever needs all of its methods. It is the `tokenizer` from then on, so that changes to it count."""
        return self.tokenizer

    def own_code(self) -> str | None:
        """Why the model may not be what its config describes."""
        return None

    def check_tensors(self) -> None:
        """Before the decoder reads any."""

    def check_unwritten(self) -> None:
        """After weights were read, and before they are used: that nothing has written to their files meanwhile."""
        for file in self.stored_files:
            file.check()

    def check_in_place(self) -> None:
        """For whoever reads its `files` by their paths: that those still lead to what was opened."""

    def stamp(self) -> tuple[str, str] | None:
        """Where the model was opened, and what tells its weights and config from any others that have been there.

        It stays the same, whatever happens to the files. Without one, nothing is cached on disk.
        """
        return None


def check_memory(
    name: str, parameters: int, bytes_per_weight: float, may_quantize: bool = True, may_offload: bool = False
) -> None:
    needed, available = parameters * bytes_per_weight, system.available_memory()
    if needed > available:
        remedy = "free some memory, or choose a smaller model"
        if may_quantize and bytes_per_weight > 1:
            remedy += " or quantize='int8'" if bytes_per_weight >= 2 else " or quantize='int4'"
        if may_offload:
            remedy += "; or set offload=True, which reads a target's layers from disk"
        raise ModelError(
            f"{name} needs {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is available; {remedy}"
        )
