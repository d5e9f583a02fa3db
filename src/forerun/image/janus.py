"""Janus: text to image, with classifier-free guidance."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import AutoProcessor

from forerun.errors import ModelError, OptionError, PromptError, one_line
from forerun.image.checkpoint import ImageCheckpoint, ImageModule
from forerun.loader.hub.files import ModelFiles
from forerun.loader.via_transformers import quiet_transformers

_USUAL_GUIDANCE = 5.0


class _Module(ImageModule):
    """Each row runs twice: with the prompt, and with padding in its place. Both copies share a slot of the cache."""

    def __init__(self, model: Any, guidance: float, kept: list[int], padding: int) -> None:
        super().__init__(model.language_model)
        self.embeddings, self.aligner, self.head = (
            model.generation_embeddings,
            model.generation_aligner,
            model.generation_head,
        )
        self._codes, self._guidance, self._kept, self._padding = (
            model.config.vq_config.num_embeddings,
            guidance,
            kept,
            padding,
        )

    def embed(self, tokens: Tensor) -> Tensor:
        text = (tokens - self._codes).clamp(min=0)
        if self._guidance != 1:
            text = torch.cat([text, torch.where(torch.isin(text, torch.tensor(self._kept)), text, self._padding)])
        drawn = self.aligner(self.embeddings(tokens.clamp(max=self._codes - 1)))
        return torch.where((tokens < self._codes)[..., None], drawn, self.body.get_input_embeddings()(text))

    def read_out(self, states: Tensor) -> Tensor:
        logits: Tensor = self.head(states)
        return logits if self._guidance == 1 else logits[1:] + self._guidance * (logits[:1] - logits[1:])


class Janus(ImageCheckpoint):
    model_class = "JanusForConditionalGeneration"

    def __init__(self, files: ModelFiles, guidance: float | None) -> None:
        super().__init__(files)
        settings = self.generation_config
        self._guidance = guidance or settings.get("guidance_scale") or _USUAL_GUIDANCE
        ids = {name: settings.get(name) for name in ("bos_token_id", "pad_token_id")}
        ids["boi_token_id"] = (settings.get("generation_kwargs") or {}).get("boi_token_id")
        if missing := [name for name, value in ids.items() if not isinstance(value, int)]:
            raise ModelError(f"the generation_config.json of {self.name} lacks {missing[0]}")
        self._ids: dict[str, Any] = ids
        self._mean, self._spread = self._numbers("image_mean", 0.5), self._numbers("image_std", 0.5)
        self._decoder = self._model.model.vqmodel.float()

    def _sizes(self) -> tuple[int, int]:
        config = self._model.config
        return config.vq_config.num_embeddings, math.isqrt(config.vision_config.num_image_tokens)

    def prompt(self, text: str | None) -> list[int]:
        if not (text and text.strip()):
            raise OptionError(f"{self.name} needs a prompt that says what to draw")
        if text.encode(errors="replace").decode() != text:
            raise PromptError("the prompt is not valid Unicode; give it as UTF-8")
        try:
            with quiet_transformers():
                load: Any = AutoProcessor.from_pretrained
                processor = load(self._files.folder if self._files.is_local else self.name)
                messages = [{"role": "user", "content": [{"type": "text", "text": text}]}]
                written = processor.apply_chat_template(messages, add_generation_prompt=True)
                tokens = processor(text=[written], generation_mode="image", return_tensors="pt")["input_ids"][0]
        except Exception as error:  # transformers raises errors of many types
            raise ModelError(f"the processor of {self.name} cannot write the prompt: {one_line(error)}") from error
        return [self.codes + token for token in tokens.tolist()]

    def module(self) -> ImageModule:
        model, self._model = self._model.model, None  # each matrix can then leave memory as it is packed
        return _Module(
            model, self._guidance, [self._ids["bos_token_id"], self._ids["boi_token_id"]], self._ids["pad_token_id"]
        )

    @torch.no_grad()
    def pixels(self, tokens: Tensor) -> Tensor:
        normalised: Tensor = self._decoder.decode(tokens[None])[0].permute(1, 2, 0)
        return normalised * self._spread + self._mean
