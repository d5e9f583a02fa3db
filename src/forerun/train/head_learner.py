"""Trains a head. The target stays frozen, and only its states and its tables are read."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from forerun.drafters.heads.files import FORMAT_VERSION
from forerun.errors import OptionError
from forerun.models import Model
from forerun.train.batches import Batch, Batches
from forerun.train.card import write_head_card
from forerun.train.layer import WINDOW
from forerun.train.learner import Learner
from forerun.train.methods import METHODS
from forerun.train.methods.base import Start
from forerun.train.samples import Samples
from forerun.train.soap import Soap
from forerun.train.vocabulary import DraftVocabulary

_WEIGHT_DECAY = 0.1
_STRETCHES = {"cpu": 4, "cuda": 16}  # in a batch
_HELD_OUT_STRETCHES = 2
_RATE_TIMES_ROOT_OF_WIDTH = 0.06
_LEAST_FOR_BFLOAT16 = 256  # the hidden size from which such products save time, on a processor that has them


class HeadRecipe(NamedTuple):
    method: str
    depth: int | None = None
    draft_vocabulary: int | None = None
    learning_rate: float | None = None

    def sizes(self, target: Model) -> tuple[int, int]:
        """The depth and the draft vocabulary."""
        kind, whole = METHODS[self.method], target.spec.vocabulary
        if (self.draft_vocabulary or 0) > whole:
            raise OptionError(f"--draft-vocabulary is {self.draft_vocabulary}, and the model has only {whole} tokens")
        usual = min(whole, max(16_384, min(whole // 3, 32_000))) if kind.trims_vocabulary else whole
        return self.depth or kind.default_depth, self.draft_vocabulary or usual

    def settings(self, target: Model) -> dict[str, Any]:
        return dict(zip(("--depth", "--draft-vocabulary"), self.sizes(target), strict=True))

    def disk_bytes(self, target: Model) -> int:
        """Two checkpoints, and the head."""
        (depth, vocabulary), hidden = self.sizes(target), target.spec.hidden
        return 2 * 4 * hidden**2 * METHODS[self.method].squares(depth) + 2 * hidden * vocabulary + 200_000

    def learner(self, target: Model, samples: Samples, seed: int, device: torch.device) -> "HeadLearner":
        return HeadLearner(self, target, samples, seed, device)


class HeadLearner(Learner):
    acceptance_by = "by depth"

    def __init__(self, recipe: HeadRecipe, target: Model, samples: Samples, seed: int, device: torch.device) -> None:
        shards, (depth, size), hidden = samples.shards["train"], recipe.sizes(target), target.spec.hidden
        batches = Batches(shards, WINDOW, _STRETCHES[device.type], seed, device)
        self._vocabulary = DraftVocabulary(target.embeddings(), shards, size, device)
        states = batches[0].states.flatten(0, 1).cpu()
        # Medians, because the first token's states are thousands of times the rest.
        typical, usual = (1.5 * states.abs().median(0).values).clamp(min=1e-4), states.median(0).values
        torch.manual_seed(seed)
        start = Start(samples.target, target.spec.max_positions, self._vocabulary, depth, typical, usual)
        self.network = network = METHODS[recipe.method](start).to(device)
        rate = recipe.learning_rate or network.pace * _RATE_TIMES_ROOT_OF_WIDTH / hidden**0.5
        held_out = Batches(samples.shards["held-out"], WINDOW, _HELD_OUT_STRETCHES, 0, device)
        has_bfloat16 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
        self._in_bfloat16 = has_bfloat16 and hidden >= _LEAST_FOR_BFLOAT16
        dtype = torch.bfloat16 if self._in_bfloat16 else torch.float32
        super().__init__(network, Soap(network.parameters(), rate, _WEIGHT_DECAY, hidden, dtype), batches, held_out)

    def drafter(self, folder: Path) -> str:
        return f"{self.network.drafter}:{folder}"

    def write(self, folder: Path, result: dict[str, Any]) -> None:
        config, tensors = self.network.export()
        config["forerun"] = {"version": FORMAT_VERSION, "target": self.network.start.target._asdict()}
        stored = {
            name: (tensor.bfloat16() if tensor.is_floating_point() else tensor).cpu().contiguous()
            for name, tensor in tensors.items()
        }
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        write_head_card(folder, result, self.network.drafter)

    def _loss(self, batch: Batch, time_left: float) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._in_bfloat16):
            return self.network.loss(self.network(batch), batch, self._vocabulary.sample(batch.tokens))

    def _evaluate(self, batch: Batch) -> tuple[float, list[tuple[int, int]]]:
        """At each depth, how often the first prediction is the text's token, if the predictions above it were."""
        whole, predictions, alive, counts = self._vocabulary.whole(), self.network(batch), batch.replies, []
        for depth, rows, states in predictions:
            alive = alive & batch.reaches(rows, depth + 1)
            picks = whole.tokens[whole.logits(states[alive]).argmax(1)]
            hits = alive.masked_scatter(alive, picks == batch.tokens[:, batch.later(rows, depth + 1)][alive])
            counts.append((int(hits.sum()), int(alive.sum())))
            alive = hits
        return self.network.loss(predictions, batch, whole).item(), counts
