"""A network with its optimiser and its batches: one step, a score, and the state to resume from."""

from typing import Any, NamedTuple

import torch
from torch.nn.utils import clip_grad_norm_

from forerun.errors import ForerunError
from forerun.models import Tables
from forerun.train.batches import Batches
from forerun.train.layer import WINDOW
from forerun.train.methods.base import Network, Start
from forerun.train.samples import Samples
from forerun.train.soap import Soap
from forerun.train.vocabulary import Vocabulary

_WARM_UP_STEPS = 16
_CLIP = 0.5
_WEIGHT_DECAY = 0.1
_STRETCHES = {"cpu": 4, "cuda": 16}  # in a batch
_SAMPLED_TOKENS = {"cpu": 2560, "cuda": 32768}
_HELD_OUT_STRETCHES = 2
_RATE_TIMES_ROOT_OF_WIDTH = 0.06


class Recipe(NamedTuple):
    method: type[Network]
    depth: int
    draft_vocabulary: int
    learning_rate: float | None
    seed: int


class Score(NamedTuple):
    loss: float
    acceptance: list[float]  # by depth: how often the first guess is the text's token, if the guesses above it were


def checkpoint_bytes(recipe: Recipe, hidden: int) -> int:
    """An upper bound on the disk that a run needs beside its samples: two checkpoints, or one and the head."""
    return 2 * 4 * hidden**2 * recipe.method.squares(recipe.depth) + 2 * hidden * recipe.draft_vocabulary + 200_000


class Learner:
    def __init__(self, recipe: Recipe, samples: Samples, tables: Tables, positions: int, device: torch.device) -> None:
        shards, held_out = samples.shards["train"], samples.shards["held-out"]
        self.batches = Batches(shards, WINDOW, _STRETCHES[device.type], recipe.seed, device)
        self._held_out = Batches(held_out, WINDOW, _HELD_OUT_STRETCHES, 0, device)
        self._vocabulary = Vocabulary(tables, shards, recipe.draft_vocabulary, _SAMPLED_TOKENS[device.type], device)
        states = self.batches[0].states.flatten(0, 1).cpu()
        # Medians, because the first token's states are thousands of times the rest.
        typical = (1.5 * states.abs().median(0).values).clamp(min=1e-4)
        torch.manual_seed(recipe.seed)
        start = Start(samples.target, positions, self._vocabulary, recipe.depth, typical, states.median(0).values)
        self.network = recipe.method(start).to(device)
        self._rate = recipe.learning_rate or recipe.method.pace * _RATE_TIMES_ROOT_OF_WIDTH / self.network.hidden**0.5
        self._optimiser = Soap(self.network.parameters(), self._rate, _WEIGHT_DECAY, widest=self.network.hidden)
        self._seed = recipe.seed
        self.steps = 0

    def step(self, time_left: float) -> float:
        """`time_left` is a share of the time for training. The rate falls with it, to nothing. Returns the loss."""
        torch.manual_seed(self._seed + self.steps)
        batch, network = self.batches[self.steps], self.network.train()
        loss = network.loss(network(batch), batch, self._vocabulary.sample(batch.tokens))
        if not loss.isfinite():
            raise ForerunError(f"the loss is not finite at step {self.steps}; try a lower --learning-rate")
        self._optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        clip_grad_norm_(network.parameters(), _CLIP)
        self.steps += 1
        self._optimiser.param_groups[0]["lr"] = self._rate * min(self.steps / _WARM_UP_STEPS, time_left)
        self._optimiser.step()
        return loss.item()

    @torch.no_grad()
    def score(self, most_batches: int) -> Score:
        """On replies that it was not trained on, with the whole of its vocabulary."""
        network, whole, losses, counts = self.network.eval(), self._vocabulary.whole(), [], []
        for number in range(min(most_batches, self._held_out.steps_per_epoch)):
            batch = self._held_out[number]
            guesses, alive, by_depth = network(batch), batch.replies, []
            losses.append(network.loss(guesses, batch, whole).item())
            for depth, rows, states in guesses:
                alive = alive & batch.reaches(rows, depth + 1)
                picks = whole.tokens[whole.logits(states[alive]).argmax(1)]
                hits = alive.masked_scatter(alive, picks == batch.tokens[:, batch.later(rows, depth + 1)][alive])
                by_depth.append([int(hits.sum()), int(alive.sum())])
                alive = hits
            counts.append(by_depth)
        totals = torch.tensor(counts).sum(0).tolist()
        return Score(sum(losses) / len(losses), [hits / max(tries, 1) for hits, tries in totals])

    def state(self) -> dict[str, Any]:
        return {"steps": self.steps, "network": self.network.state_dict(), "optimiser": self._optimiser.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self._optimiser.load_state_dict(state["optimiser"])
        self.steps = state["steps"]
