"""What a run needs of whatever it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

from forerun.errors import ForerunError
from forerun.models import Model
from forerun.train.batches import Batch, Batches
from forerun.train.samples import Samples

_WARM_UP_STEPS = 16
_CLIP = 0.5


class Score(NamedTuple):
    loss: float
    acceptance: list[float]
    batches: int


class Learner(ABC):
    """A network with its optimiser and its batches."""

    acceptance_by: str  # what each share in a score is for

    def __init__(
        self, network: nn.Module, optimiser: torch.optim.Optimizer, batches: Batches, held_out: Batches
    ) -> None:
        self._network, self._optimiser, self.batches, self._held_out = network, optimiser, batches, held_out
        self._rates = [group["lr"] for group in optimiser.param_groups]
        self.steps = 0

    @abstractmethod
    def _loss(self, batch: Batch, time_left: float) -> Tensor: ...

    @abstractmethod
    def _evaluate(self, batch: Batch) -> tuple[float, list[tuple[int, int]]]:
        """The loss, and the hits and the tries for each share of acceptance."""

    @abstractmethod
    def write(self, folder: Path, result: dict[str, Any]) -> None:
        """The trained weights, with their config and their model card."""

    @abstractmethod
    def drafter(self, folder: Path) -> str: ...

    def step(self, time_left: float) -> float:
        """`time_left` is a share of the time for training. The rate falls with it, to nothing. Returns the loss."""
        torch.manual_seed(self.batches.seed + self.steps)
        self._network.train()
        loss = self._loss(self.batches[self.steps], time_left)
        if not loss.isfinite():
            raise ForerunError(f"the loss is not finite at step {self.steps}; try a lower --learning-rate")
        self._optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        clip_grad_norm_(self._network.parameters(), _CLIP)
        self.steps += 1
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = rate * min(self.steps / _WARM_UP_STEPS, time_left)
        self._optimiser.step()
        return loss.item()

    @torch.no_grad()
    def score(self, most_batches: int, has_time: Callable[[], bool] = lambda: True) -> Score:
        """On replies that it was not trained on."""
        self._network.eval()
        scored = [self._evaluate(self._held_out[0])]
        while len(scored) < min(most_batches, self._held_out.steps_per_epoch) and has_time():
            scored.append(self._evaluate(self._held_out[len(scored)]))
        losses, counts = zip(*scored, strict=True)
        totals = torch.tensor(counts).sum(0).tolist()
        return Score(sum(losses) / len(losses), [hits / max(tries, 1) for hits, tries in totals], len(scored))

    def state(self) -> dict[str, Any]:
        return {"steps": self.steps, "network": self._network.state_dict(), "optimiser": self._optimiser.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self._network.load_state_dict(state["network"])
        self._optimiser.load_state_dict(state["optimiser"])
        self.steps = state["steps"]


class Recipe(Protocol):
    """The user's choices for one method."""

    @property
    def method(self) -> str: ...

    def settings(self, target: Model) -> dict[str, Any]:
        """By flag, those that a resumed run must repeat. It also checks that they suit the target."""

    def disk_bytes(self, target: Model) -> int:
        """The most that a run keeps beside its samples."""

    def learner(self, target: Model, samples: Samples, seed: int, device: torch.device) -> Learner: ...
