"""LayerSkip's recipe, which changes the model: layer dropout, and a loss at early exits."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationConfig

from forerun.errors import ModelError, check_integer
from forerun.loader.checkpoint import check_memory
from forerun.loader.via_transformers import quiet_transformers
from forerun.models import Decoder, Model
from forerun.train.batches import Batch, Batches
from forerun.train.card import write_exits_card
from forerun.train.learner import Learner
from forerun.train.methods.base import masked_mean, target_distribution
from forerun.train.samples import Samples
from forerun.train.vocabulary import DraftVocabulary

_ROWS = 256
_STRETCHES = {"cpu": 1, "cuda": 8}
_ROTATION = 5  # under that curriculum, every fifth layer has a loss at each step
_RATE_TIMES_WIDTH = 0.1
_BYTES_FOR_A_WEIGHT = 12  # with Adam's two moments


def dropout_rates(layers: int, most: float) -> list[float]:
    return [most * (2 ** (layer / (layers - 1)) - 1) for layer in range(layers)]


def exit_weights(
    layers: int, curriculum: str, step: int, progress: float, exits: Sequence[int] = ()
) -> dict[int, float]:
    """By layer, from 0, for those whose loss counts at this step. Later layers count for more, and the last always.

    `exits` are counts of layers. Without any, every layer is one.
    """
    early = sorted({count - 1 for count in exits}) or list(range(layers - 1))
    if curriculum == "rotational":
        enabled = early[step % min(_ROTATION, len(early)) :: _ROTATION]
    else:
        enabled = [layer for layer in early if progress >= 0.5 * (layers - layer) / layers]
    sums = list(itertools.accumulate(range(1, layers + 1)))
    total = sum(sums[layer] for layer in (*enabled, layers - 1))
    return {layer: sums[layer] / total for layer in (*enabled, layers - 1)}


class ExitRecipe(NamedTuple):
    curriculum: str = "rotational"
    layer_dropout: float = 0.1  # of the last layer
    exit_layer: Sequence[int] = ()
    learning_rate: float | None = None
    method: str = "layerskip"

    def settings(self, target: Model) -> dict[str, Any]:
        if not target.decoder or target.spec.layers < 2:
            raise ModelError(
                f"layerskip needs a model that runs natively and has layers to skip, unlike {target.checkpoint.name}"
            )
        if target.spec.state or target.decoder.spec.per_layer_width or target.checkpoint.expert_format:
            raise ModelError(
                f"layerskip cannot train {target.checkpoint.name}, which has recurrent layers, per-layer embeddings "
                "or quantised experts"
            )
        if target.checkpoint.quantization or target.checkpoint.is_gguf:
            raise ModelError(
                f"layerskip trains the model itself, and {target.checkpoint.name} is AWQ or GGUF; use its original"
            )
        check_memory(f"training {target.checkpoint.name}", target.spec.parameters * 2 * _BYTES_FOR_A_WEIGHT, 1)
        exits = sorted(check_integer("--exit-layer", count, 1, target.spec.layers - 1) for count in self.exit_layer)
        return {"--curriculum": self.curriculum, "--layer-dropout": self.layer_dropout, "--exit-layer": exits}

    def disk_bytes(self, target: Model) -> int:
        return 2 * _BYTES_FOR_A_WEIGHT * target.spec.parameters + 1_000_000

    def learner(self, target: Model, samples: Samples, seed: int, device: torch.device) -> "ExitLearner":
        assert target.decoder
        return ExitLearner(self, target.decoder, samples, seed, device)


class ExitLearner(Learner):
    """Every exit learns the distribution that the model had before, which keeps the last one close to it."""

    def __init__(self, recipe: ExitRecipe, target: Decoder, samples: Samples, seed: int, device: torch.device) -> None:
        spec, self._recipe, self._tokenizer = target.spec, recipe, target.checkpoint.transformers_tokenizer()
        self._model = model = target.checkpoint.module()
        self._stored_type = model.dtype
        model.to(device, torch.float32)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.requires_grad_(False)
        self._body = body = model.get_decoder()
        self._layers, self._norm = (
            getattr(body, spec.names.layer.partition(".")[0]),
            getattr(body, spec.names.final_norm),
        )
        self._outputs: list[Tensor] = []
        for layer, rate in zip(self._layers, dropout_rates(spec.layers, recipe.layer_dropout), strict=True):
            layer.register_forward_hook(functools.partial(self._after_layer, rate))
        self._scored = sorted({*recipe.exit_layer} or {max(spec.layers * quarter // 4, 1) for quarter in (1, 2, 3)})
        self.acceptance_by = f"after {', '.join(map(str, self._scored))} layers"

        shards = samples.shards["train"]
        self._vocabulary = DraftVocabulary(target.embeddings(), shards, spec.vocabulary, device)
        batches = Batches(
            shards, min(_ROWS, spec.max_positions), _STRETCHES[device.type], seed, device, from_starts=True
        )
        held_out = Batches(samples.shards["held-out"], min(_ROWS, spec.max_positions), 1, 0, device, from_starts=True)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        rate = recipe.learning_rate or _RATE_TIMES_WIDTH / spec.hidden
        optimiser = torch.optim.AdamW(weights, rate, betas=(0.9, 0.98), weight_decay=0, fused=True)
        super().__init__(model, optimiser, batches, held_out)

    def drafter(self, folder: Path) -> str:
        return "layerskip"

    def write(self, folder: Path, result: dict[str, Any]) -> None:
        # transformers refuses to save some settings that it loads, so they are carried over as they were.
        settings, self._model.generation_config = self._model.generation_config.to_json_string(), GenerationConfig()
        with quiet_transformers():
            self._model.to("cpu", self._stored_type).save_pretrained(folder)
            self._tokenizer.save_pretrained(folder)
        (folder / "generation_config.json").write_text(settings, "utf-8")
        write_exits_card(folder, result, self.acceptance_by)

    def _after_layer(self, rate: float, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        """Each stretch skips the layer with this chance, and nothing is rescaled."""
        if layer.training:
            output = torch.where(torch.rand(len(output), 1, 1, device=output.device) < rate, inputs[0], output)
        self._outputs.append(output)
        return output

    def _exits(self, batch: Batch, layers: list[int]) -> list[Tensor]:
        """Positions that start again tell transformers where one text ends and the next begins."""
        rows = batch.all_rows.expand_as(batch.texts)
        starts = torch.where(batch.texts != batch.texts.roll(1, 1), rows, 0).cummax(1).values
        try:
            self._body(input_ids=batch.tokens, position_ids=rows - starts, use_cache=False)
            return [self._norm(self._outputs[layer]) for layer in layers]
        finally:
            self._outputs = []

    def _loss(self, batch: Batch, time_left: float) -> Tensor:
        recipe = self._recipe
        weights = exit_weights(len(self._layers), recipe.curriculum, self.steps, 1 - time_left, recipe.exit_layer)
        candidates = self._vocabulary.sample(batch.tokens)
        labels = target_distribution(batch, candidates).flatten(0, 1)
        losses = [
            weight * functional.cross_entropy(candidates.logits(states, is_target=True).flatten(0, 1), labels)
            for weight, states in zip(weights.values(), self._exits(batch, list(weights)), strict=True)
        ]
        return torch.stack(losses).sum()

    def _evaluate(self, batch: Batch) -> tuple[float, list[tuple[int, int]]]:
        """The whole model's loss on the text, and how often an exit has the whole model's token."""
        *early, last = self._exits(batch, [count - 1 for count in (*self._scored, len(self._layers))])
        whole, rows = self._vocabulary.whole(), batch.all_rows
        logits, following = whole.logits(last, is_target=True), batch.tokens[:, batch.later(rows, 1)]
        losses = functional.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none")
        picks = logits[batch.replies].argmax(1)
        hits = [int((whole.logits(states[batch.replies]).argmax(1) == picks).sum()) for states in early]
        return masked_mean(losses, batch.reaches(rows, 1)).item(), [(count, len(picks)) for count in hits]
