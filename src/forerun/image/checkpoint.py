"""An image model as the transformers backend sees it: a causal model whose vocabulary is the image's codes."""

import inspect
from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from forerun.errors import ModelError, one_line
from forerun.loader import Checkpoint, Tokenizer
from forerun.loader.hub.files import ModelFiles
from forerun.loader.json_files import read_json
from forerun.loader.via_transformers import quiet_transformers, spec_of
from forerun.ops.arrays import HostArray


class Output(dict[str, Any]):
    @property
    def logits(self) -> Tensor:
        logits: Tensor = self["logits"]
        return logits


class ImageModule(nn.Module):
    """It wraps a stack of transformers' layers, with its own way in and out."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.body: Any = body
        self._cache_name = "cache" if "cache" in inspect.signature(body.forward).parameters else "past_key_values"

    @property
    def config(self) -> Any:
        return self.body.config

    @property
    def dtype(self) -> Any:
        return self.body.dtype

    def set_attn_implementation(self, name: str) -> None:
        self.body.set_attn_implementation(name)

    def set_experts_implementation(self, name: str) -> None:
        self.body.set_experts_implementation(name)

    def embed(self, tokens: Tensor) -> Tensor:
        """[1, rows] to [copies, rows, hidden]."""
        raise NotImplementedError

    def read_out(self, states: Tensor) -> Tensor:
        """[copies, rows, hidden] to [1, rows, codes]."""
        raise NotImplementedError

    def forward(
        self,
        input_ids: Tensor,
        logits_to_keep: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        use_cache: bool = False,
        return_dict: bool = True,
    ) -> Output:
        x = self.embed(input_ids)
        mask = None if attention_mask is None else attention_mask.expand(len(x), -1)
        arguments = {"position_ids": position_ids, "attention_mask": mask, "use_cache": use_cache}
        result = self.body(inputs_embeds=x, **arguments, **{self._cache_name: cache})
        return Output(
            logits=self.read_out(result.last_hidden_state[:, logits_to_keep]), cache=result.get(self._cache_name)
        )


class ImageCheckpoint(Checkpoint):
    """A prompt's ids lie above the codes, so no drafter can draft one."""

    model_class: ClassVar[str]

    def __init__(self, files: ModelFiles) -> None:
        self.name, self._files = files.name, files
        try:
            with quiet_transformers():
                load: Any = getattr(transformers, self.model_class).from_pretrained
                source = files.folder if files.is_local else files.name
                self._model, report = load(
                    source,
                    dtype="auto",
                    local_files_only=files.is_offline,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                )
        except Exception as error:  # transformers raises errors of many types
            raise ModelError(f"transformers cannot load {self.name}: {one_line(error)}") from error
        if lacking := [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]:
            raise ModelError(
                f"{self.name} lacks the tensor {min(lacking)}, or has it in another shape than its config's"
            )
        self.config = self._model.config.to_dict()
        self.generation_config: dict[str, Any] = read_json(files.folder / "generation_config.json") or {}
        self.codes, self.side = self._sizes()
        self.spec = replace(spec_of(self._model.config), vocabulary=self.codes)

    @abstractmethod
    def _sizes(self) -> tuple[int, int]:
        """The count of codes, and of tokens along a side of the picture."""

    @abstractmethod
    def prompt(self, text: str | None) -> list[int]: ...

    @abstractmethod
    def module(self) -> ImageModule: ...

    @abstractmethod
    def pixels(self, tokens: Tensor) -> Tensor:
        """From one picture's codes to [height, width, 3], from 0 to 1."""

    @property
    def tokenizer(self) -> Tokenizer:
        raise ModelError(f"{self.name} writes image codes, and this drafter needs text")

    def own_code(self) -> str | None:
        return "it draws pictures"

    def has(self, name: str) -> bool:
        return False

    def tensor(self, name: str, *shape: int) -> HostArray:
        raise ModelError(f"{self.name} draws pictures, and has no tensor {name} to draft with")

    def _image_settings(self) -> dict[str, Any]:
        for filename in ("preprocessor_config.json", "processor_config.json"):
            if (path := self._files.fetch(filename)) and (settings := read_json(path)):
                return dict(settings.get("image_processor") or settings)
        return {}

    def _numbers(self, name: str, default: Any = None) -> Tensor:
        try:
            return torch.tensor(self._image_settings().get(name, default), dtype=torch.float32)
        except (TypeError, ValueError):
            raise ModelError(f"the preprocessor_config.json of {self.name} is missing, or has no {name}") from None
