"""ImageGPT: a token is a pixel's colour, from a palette. It takes no prompt."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from forerun.errors import ModelError, OptionError
from forerun.image.checkpoint import ImageCheckpoint, ImageModule
from forerun.loader.hub.files import ModelFiles


class _Module(ImageModule):
    def __init__(self, model: Any) -> None:
        super().__init__(model.transformer)
        self.head = model.lm_head

    def embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.body.wte(tokens)
        return embedded

    def read_out(self, states: Tensor) -> Tensor:
        logits: Tensor = self.head(states)
        return logits


class ImageGpt(ImageCheckpoint):
    model_class = "ImageGPTForCausalImageModeling"

    def __init__(self, files: ModelFiles, guidance: float | None) -> None:
        if guidance is not None:
            raise OptionError(f"{files.name} takes no prompt, so --guidance has no effect")
        super().__init__(files)
        # The last pixel is never fed back, so it needs no position.
        self.spec = replace(self.spec, max_positions=self.spec.max_positions + 1)
        self._palette = self._numbers("clusters")
        if self._palette.shape != (self.codes, 3):
            raise ModelError(f"{self.name} has {self.codes} colours, and its clusters are {list(self._palette.shape)}")

    def _sizes(self) -> tuple[int, int]:
        return self.config["vocab_size"] - 1, math.isqrt(
            self.config["n_positions"]
        )  # the last id only starts a picture

    def prompt(self, text: str | None) -> list[int]:
        if text is not None:
            raise OptionError(f"{self.name} takes no prompt; leave it out")
        return [self.codes]

    def module(self) -> ImageModule:
        return _Module(self._model)

    def pixels(self, tokens: Tensor) -> Tensor:
        return (self._palette[tokens].view(self.side, self.side, 3) + 1) / 2
