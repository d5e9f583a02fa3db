"""A model that transformers has already loaded, read as a checkpoint."""

from functools import cached_property
from typing import Any

from forerun.errors import ForerunError, ModelError, one_line
from forerun.loader import Checkpoint, SavedCheckpoint, Tokenizer
from forerun.loader.tensors.files import checked_tensor
from forerun.loader.via_transformers import spec_of
from forerun.ops.arrays import HostArray, to_numpy


class LoadedCheckpoint(Checkpoint):
    parse_special = True  # `generate` is given token ids
    keeps_module = True

    def __init__(self, model: Any, tokenizer: Tokenizer | None, trusts_code: bool) -> None:
        self.name = model.name_or_path or type(model).__name__
        if model.config.is_encoder_decoder:
            raise ModelError(f"{self.name} is an encoder-decoder model, and Forerun runs causal ones")
        if getattr(model, "is_quantized", False):
            raise ModelError(
                f"{self.name} is already quantised; load its 16-bit checkpoint, and give accelerate quantize"
            )
        if elsewhere := {weight.device.type for weight in model.parameters()} - {"cpu"}:
            raise ModelError(f"{self.name} has weights on {min(elsewhere)}; Forerun needs them on the CPU")
        self.config, self.spec = model.config.to_dict(), spec_of(model.config)
        self.generation_config: dict[str, Any] = {}  # `generate` applies it
        self.trusts_code = trusts_code
        self._model, self._tokenizer = model, tokenizer
        self._tensors = model.state_dict()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Only drafters need it."""
        try:
            return self._tokenizer or SavedCheckpoint(self._model.name_or_path, self.trusts_code).tokenizer
        except ForerunError as error:
            raise ModelError(f"pass accelerate the tokenizer of {self.name}, since {one_line(error)}") from error

    def own_code(self) -> str | None:
        is_stock = type(self._model).__module__.startswith("transformers.models.")
        return None if is_stock else f"its class {type(self._model).__name__} is not one of transformers' own"

    def has(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int) -> HostArray:
        return checked_tensor(self.name, name, to_numpy(self._tensors[name]) if self.has(name) else None, shape)

    def module(self) -> Any:
        return self._model
