"""What the training loop needs of a method."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from forerun.drafters.heads.identity import Identity
from forerun.train.batches import Batch
from forerun.train.samples import FINAL
from forerun.train.vocabulary import Candidates, DraftVocabulary


class Prediction(NamedTuple):
    """From each of these rows, of the token `depth + 1` rows on. The target has picked the one just after."""

    depth: int
    rows: Tensor
    states: Tensor  # [stretches, rows, hidden], ready for the target's head


class Start(NamedTuple):
    """What a new network is made from."""

    target: Identity
    positions: int  # the target's
    vocabulary: DraftVocabulary
    depth: int
    typical: Tensor  # [taps, hidden]: the usual size of each dimension of the target's states
    mean: Tensor  # [taps, hidden]


class Network(nn.Module, ABC):
    drafter: ClassVar[str]  # the one that loads it
    default_depth: ClassVar[int]
    trims_vocabulary: ClassVar[bool] = False  # otherwise its files have no way to
    pace: ClassVar[float] = 1.0  # times the usual learning rate

    def __init__(self, start: Start) -> None:
        super().__init__()
        self.start, self.hidden = start, start.typical.shape[1]

    @staticmethod
    def squares(depth: int) -> int:
        """At most how many [hidden, hidden] matrices its weights and its optimiser's state come to."""
        return 100 * depth

    @abstractmethod
    def forward(self, batch: Batch) -> list[Prediction]:
        """One for each depth. In training, deeper ones may be for a sample of the rows."""

    @abstractmethod
    def loss(self, predictions: list[Prediction], batch: Batch, candidates: Candidates) -> Tensor: ...

    @abstractmethod
    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The config and the tensors."""

    def tensors(self) -> dict[str, Tensor]:
        """By module, with any rescaling folded in."""
        found = (
            (f"{name}.{kind}", getattr(module, kind, None))
            for name, module in self.named_modules()
            for kind in ("weight", "bias")
        )
        return {name: tensor.detach() for name, tensor in found if isinstance(tensor, Tensor)}

    def embed(self, batch: Batch, rows: Tensor, ahead: int) -> Tensor:
        return self.start.vocabulary.embed(batch.tokens[:, batch.later(rows, ahead)])


def masked_mean(losses: Tensor, counted: Tensor) -> Tensor:
    return (losses.view_as(counted) * counted).sum() / counted.sum().clamp(min=1)


def token_loss(prediction: Prediction, batch: Batch, candidates: Candidates) -> Tensor:
    """Cross-entropy against the tokens of the text."""
    places, counted = _labels(prediction, batch, candidates)
    losses = functional.cross_entropy(
        candidates.logits(prediction.states).flatten(0, 1), places.flatten(), reduction="none"
    )
    return masked_mean(losses, counted)


def target_distribution(batch: Batch, candidates: Candidates) -> Tensor:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return candidates.logits(batch.states[:, :, FINAL], is_target=True).softmax(-1)


def distribution_loss(prediction: Prediction, batch: Batch, candidates: Candidates, distribution: Tensor) -> Tensor:
    """Cross-entropy against the target's distribution, where the text goes on within the draft vocabulary."""
    logits, labels = (
        candidates.logits(prediction.states),
        distribution[:, batch.later(prediction.rows, prediction.depth)],
    )
    losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(0, 1), reduction="none")
    return masked_mean(losses, _labels(prediction, batch, candidates)[1])


def _labels(prediction: Prediction, batch: Batch, candidates: Candidates) -> tuple[Tensor, Tensor]:
    places, is_known = candidates.places(batch.tokens[:, batch.later(prediction.rows, prediction.depth + 1)])
    return places, is_known & batch.reaches(prediction.rows, prediction.depth + 1)


def thinned(rows: Tensor) -> Tensor:
    """The places of a random half. A deeper prediction matters less, and no other row depends on it."""
    return torch.randperm(len(rows), device=rows.device)[: (len(rows) + 1) // 2]
