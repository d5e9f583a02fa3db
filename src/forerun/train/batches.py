"""Cuts samples into batches. A step's batch follows from its number, so a resumed run goes on where it stopped."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from forerun.train.samples import Rows


class Batch(Rows):
    """[stretches, rows, ...]. A stretch may hold several texts, and may start or end within one."""

    def later(self, rows: Tensor, ahead: int) -> Tensor:
        """Past the end it repeats the last row, which `reaches` rules out."""
        return (rows + ahead).clamp(max=self.tokens.shape[1] - 1)

    def reaches(self, rows: Tensor, ahead: int) -> Tensor:
        """[stretches, rows]: whether the row so far ahead is in the same text."""
        return (self.texts[:, rows] == self.texts[:, self.later(rows, ahead)]) & (rows + ahead < self.tokens.shape[1])

    @property
    def all_rows(self) -> Tensor:
        return torch.arange(self.tokens.shape[1], device=self.tokens.device)


class Batches:
    def __init__(
        self,
        shards: Sequence[Rows],
        rows: int,
        stretches: int,
        seed: int,
        device: torch.device,
        from_starts: bool = False,
    ) -> None:
        """With `from_starts`, each stretch begins where a text does."""
        self._shards, self._stretches, self.seed, self._device = shards, stretches, seed, device
        self._rows = rows = min(rows, max(len(shard.tokens) for shard in shards))
        self._most_shift = 1 if from_starts else rows
        self._starts = [
            (index, start)
            for index, shard in enumerate(shards)
            for start in (_text_starts(shard, rows // 2) if from_starts else range(0, len(shard.tokens), rows))
        ]
        self._epoch, self._order = -1, self._starts
        self.steps_per_epoch = -(-len(self._starts) // stretches)

    def __getitem__(self, step: int) -> Batch:
        stretches = [self._stretch(step * self._stretches + place) for place in range(self._stretches)]
        tokens, texts, replies, states = (torch.stack(part).to(self._device) for part in zip(*stretches, strict=True))
        return Batch(tokens.long(), texts, replies, states.float())

    def _stretch(self, number: int) -> Rows:
        """Each epoch has another order and other cuts. A stretch that runs off its shard goes on at the start."""
        epoch, place = divmod(number, len(self._starts))
        if epoch != self._epoch:
            rng = random.Random(f"{self.seed}/{epoch}")
            shift = rng.randrange(self._most_shift) if epoch else 0
            self._epoch = epoch
            self._order = [(index, start + shift) for index, start in rng.sample(self._starts, len(self._starts))]
        index, start = self._order[place]
        shard = self._shards[index]
        rows = torch.arange(start, start + self._rows)
        tokens, texts, replies, states = (column[rows % len(shard.tokens)] for column in shard)
        return Rows(
            tokens, texts + (rows // len(shard.tokens) << 32), replies, states
        )  # a text never runs on into itself


def _text_starts(shard: Rows, apart: int) -> list[int]:
    starts = [0]
    for start in (shard.texts.diff().nonzero().flatten() + 1).tolist():
        if start - starts[-1] >= apart:
            starts.append(start)
    return starts
