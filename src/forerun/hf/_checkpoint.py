"""A model that transformers has already loaded, read as a checkpoint."""

import copy
from functools import cached_property
from typing import Any

from torch import Tensor

from forerun.errors import ForerunError, ModelError, Quantize, one_line
from forerun.loader import SavedCheckpoint, Tokenizer
from forerun.loader.awq import Awq
from forerun.loader.checkpoint import check_memory
from forerun.loader.config import model_spec
from forerun.loader.files import checked_tensor
from forerun.ops.formats import bytes_per_weight


class LoadedCheckpoint:
    parse_special = True  # `generate` is given token ids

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
        self.config, self.spec = copy.deepcopy(model.config), model_spec(model.config)
        self.generation_config: dict[str, Any] = {}  # `generate` applies it
        self.trusts_code = trusts_code
        self.awq: Awq | None = None
        self._model, self._tokenizer = model, tokenizer
        self._tensors = model.state_dict()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Only a draft model and a corpus need it."""
        try:
            return self._tokenizer or SavedCheckpoint(self._model.name_or_path, self.trusts_code).tokenizer
        except ForerunError as error:
            raise ModelError(f"pass accelerate the tokenizer of {self.name}, since {one_line(error)}") from error

    def own_code(self) -> str | None:
        is_stock = type(self._model).__module__.startswith("transformers.models.")
        return None if is_stock else f"its class {type(self._model).__name__} is not one of transformers' own"

    def has(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        return checked_tensor(self.name, name, self._tensors.get(name), shape)

    def module(self, quantize: Quantize | None) -> Any:
        check_memory(self.name, self._model.num_parameters(), bytes_per_weight(quantize, self._model.dtype))
        return self._model
