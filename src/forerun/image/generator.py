"""Draws pictures, a pass at a time."""

import io
import secrets
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from forerun.draft import BaseDrafter
from forerun.drafters import methods_of
from forerun.errors import ModelError, OptionError, PromptError, UnfitForGpuError, check_number
from forerun.frontend.args import EngineArgs
from forerun.frontend.config import EngineConfig
from forerun.frontend.session import Session
from forerun.image.imagegpt import ImageGpt
from forerun.image.janus import Janus
from forerun.loader.hub.files import ModelFiles
from forerun.loader.json_files import read_json
from forerun.models.transformers_backend import TransformersModel
from forerun.models.weight_plan import WeightPlan
from forerun.ops import open_backend
from forerun.ops.threads import torch_threads
from forerun.sampling import SamplingParams
from forerun.sequence import Prompt, Sequence

_FAMILIES: dict[str, type[ImageGpt] | type[Janus]] = {"imagegpt": ImageGpt, "janus": Janus}
_DRAFTERS = ("jacobi", "lookahead", "suffix", "automaton", "recycle")  # those that need nothing of text


class ImageGenerator:
    def __init__(
        self,
        model: str,
        prompt: str | None = None,
        drafter: str | BaseDrafter = "jacobi",
        tree: str = "auto",
        verify: str = "match",
        guidance: float | None = None,
        quantize: str | None = None,
        device: str = "auto",
        threads: int | None = None,
        drafter_options: Mapping[str, Mapping[str, Any]] | None = None,
        kv_dtype: str = "auto",
    ) -> None:
        drafter = "jacobi" if drafter == "auto" else drafter
        given: dict[str, Any] = {"tree": tree, "verify": verify, "quantize": quantize, "kv_dtype": kv_dtype}
        options = {**(drafter_options or {})}
        if "jacobi" in methods_of(drafter):  # any width will do until the picture's is known
            options["jacobi"] = {"row_width": 1, **options.get("jacobi", {})}
        config = EngineConfig(EngineArgs(model, drafter=drafter, drafter_options=options, **given))
        if unfit := [method for method in methods_of(drafter) if method not in _DRAFTERS]:
            raise OptionError(f"the drafter {unfit[0]} is for text; pictures take none, {', '.join(_DRAFTERS)}")
        if guidance is not None:
            check_number("guidance", guidance, 1, 1000)
        self._backend, files = open_backend("cpu" if device == "auto" else device, threads), ModelFiles(model)
        if self._backend.has_own_memory:
            raise UnfitForGpuError(f"{model} runs on transformers' code, which Forerun does only on a CPU")
        family = (read_json(files.folder / "config.json") or {}).get("model_type")
        if not isinstance(family, str) or family not in _FAMILIES:
            raise ModelError(
                f"{model} has model_type {family!r}, and pictures need {' or '.join(_FAMILIES)} in transformers' "
                "format, such as deepseek-community/Janus-Pro-1B"
            )
        self.checkpoint = checkpoint = _FAMILIES[family](files, guidance)
        self._prompt, self.tokens = checkpoint.prompt(prompt), checkpoint.side**2
        length = len(self._prompt) + self.tokens
        if length > checkpoint.spec.max_positions:
            room = checkpoint.spec.max_positions - self.tokens
            raise PromptError(f"the prompt has {len(self._prompt)} tokens, and {model} has room for {room}; shorten it")
        if "jacobi" in options:
            options["jacobi"] = {"row_width": checkpoint.side, **(drafter_options or {}).get("jacobi", {})}
        target = TransformersModel(checkpoint, WeightPlan(self._backend, config.quantize), length)
        self.session = Session(
            target, EngineConfig(replace(config.args, drafter_options=options, max_model_len=length))
        )

    def generate(self, params: SamplingParams, on_step: Callable[[int], None] = lambda tokens: None) -> list[Sequence]:
        """One finished sequence for each of `params.n` pictures."""
        seed = secrets.randbits(128) if params.seed is None else params.seed
        length = len(self._prompt) + self.tokens
        seqs = [
            Sequence(
                Prompt(self._prompt),
                params,
                max_length=length,
                seed=seed,
                choice=choice,
                verify=self.session.args.verify,
            )
            for choice in range(params.n)
        ]
        for seq in seqs:
            seq.stats.drafter, seq.stats.verify, seq.stats.exact = (
                self.session.drafter_name,
                self.session.args.verify,
                False,
            )
        with closing(self.session.engine.run(seqs)) as steps:
            for _ in steps:
                on_step(sum(seq.generated for seq in seqs))
        return seqs

    def png(self, seqs: list[Sequence], scale: int = 1) -> bytes:
        """The pictures side by side."""
        from PIL import Image

        with torch_threads(self._backend.threads):
            pictures = [self.checkpoint.pixels(torch.tensor(seq.tokens[seq.prompt_length :])) for seq in seqs]
        image = Image.fromarray((torch.cat(pictures, 1).clamp(0, 1) * 255).round().byte().numpy())
        image.resize((image.width * scale, image.height * scale), Image.Resampling.NEAREST).save(
            data := io.BytesIO(), "PNG"
        )
        return data.getvalue()
