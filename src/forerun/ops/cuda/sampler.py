"""Sends rules to the sampling kernels, and reads their results back. Each call is one upload and one transfer."""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import next_power_of_2

from forerun.ops import warmup
from forerun.ops.base import Pick, Ranking, Walk
from forerun.ops.cuda.kernels import sampling
from forerun.ops.cuda.replay import launch
from forerun.ops.gpu import Gpu, upload
from forerun.sampling import SamplingRule
from forerun.sampling.rng import Distribution
from forerun.tree import depths

_JOB = struct.Struct("<iffiffQifiiiiiiiiii")  # the fields that kernels/sampling.py names
assert _JOB.size == 4 * sampling.JOB.value
_MOST_FLOAT = float(np.finfo(np.float32).max)
_BLOCK = 4096
_NONE, _THE_PICK = -1, -2


class _Job(NamedTuple):
    """What is wanted of one row of logits."""

    row: int
    rule: SamplingRule = SamplingRule()
    ranked: int = 0
    scored: int = _NONE  # the token whose log-probability is wanted
    likeliest: int = 0
    weighs: bool = False


class _Records(NamedTuple):
    """A job's result: ranked ids, their scores, a log-probability, the likeliest ids, and theirs."""

    ranked: int
    likeliest: int

    @property
    def width(self) -> int:
        return 2 * (self.ranked + self.likeliest) + 1

    def ranking(self, record: NDArray[np.int32]) -> Ranking:
        return _ranking(record, self.ranked)

    def scores(self, record: NDArray[np.int32]) -> tuple[float, Ranking]:
        rest = record[2 * self.ranked :]
        return float(rest[:1].view(np.float32)[0]), _ranking(rest[1:], self.likeliest)


def _ranking(numbers: NDArray[np.int32], count: int) -> Ranking:
    tokens = [token for token in numbers[:count].tolist() if token != _NONE]
    return Ranking(tokens, numbers[count : count + len(tokens)].view(np.float32).tolist())


class DeviceSampler:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._compiled: set[tuple[str, int]] = set()

    def rank(self, logits: Tensor, rules: Sequence[SamplingRule], count: int) -> list[Ranking]:
        jobs = [_Job(row, rule, count) for row, rule in zip(range(len(logits)), rules, strict=True)]
        layout, records = self._fetch(logits, jobs)
        return list(map(layout.ranking, records))

    def score(self, logits: Tensor, token: int, count: int) -> list[tuple[float, Ranking]]:
        if not 0 <= token < logits.shape[1]:
            raise ValueError("the token id is outside the vocabulary")
        layout, records = self._fetch(logits, [_Job(row, scored=token, likeliest=count) for row in range(len(logits))])
        return list(map(layout.scores, records))

    def distribution(self, logits: Tensor, rule: SamplingRule) -> Distribution | None:
        with self._turn("choose", logits):
            _, _, weights, _ = self._choose(logits, [_Job(0, rule, weighs=True)])
        chances = weights[0, 0, : logits.shape[1]].cpu().numpy().astype(np.float64)
        return chances / chances.sum() if chances.any() else None

    def walk(self, logits: Tensor, trees: Sequence[Walk]) -> list[list[Pick]]:
        """Every node's pick is made at once. Only those on the accepted paths come back."""
        jobs: list[_Job] = []
        heads: list[int] = []
        nodes: list[int] = []
        for tree in trees:
            heads += len(jobs), len(tree.tokens), 3 * len(trees) + len(nodes)
            nodes += *tree.parents, *tree.tokens
            scoring = (_NONE, 0) if tree.likeliest is None else (_THE_PICK, tree.likeliest)
            jobs += (_Job(row, rule, 1, *scoring) for row, rule in enumerate(tree.rules, tree.first_row))
        steps = 1 + max(max(depths(tree.parents), default=0) for tree in trees)
        with self._turn("walk", logits):
            layout, records, _, shapes = self._choose(logits, jobs, heads + nodes)
            paths = records.new_empty(len(trees), 1 + steps * layout.width)
            sizes = {"width": layout.width, "path_width": paths.shape[1], "block": sampling.MOST_WALKED}
            launch(sampling.walk, (len(trees),), trees=shapes, records=records, paths=paths, **sizes)
        return [
            [
                Pick(
                    next(iter(layout.ranking(one).tokens), None), None if tree.likeliest is None else layout.scores(one)
                )
                for one in path[1:].reshape(steps, -1)[: path[0]]
            ]
            for tree, path in zip(trees, paths.cpu().numpy(), strict=True)
        ]

    @contextmanager
    def _turn(self, kernel: str, logits: Tensor) -> Iterator[None]:
        with self._gpu.lock(), warmup.counted((form := (kernel, logits.shape[1])) not in self._compiled):
            self._compiled.add(form)
            yield

    def _fetch(self, logits: Tensor, jobs: list[_Job]) -> tuple[_Records, Sequence[NDArray[np.int32]]]:
        if not jobs:
            return _Records(0, 0), []
        with self._turn("choose", logits):
            layout, records, _, _ = self._choose(logits, jobs)
        return layout, list(records.cpu().numpy())

    def _choose(
        self, logits: Tensor, jobs: list[_Job], more: Sequence[int] = ()
    ) -> tuple[_Records, Tensor, Tensor, Tensor]:
        """The layout of the records, the records, each job's scores or weights, and `more` on the device."""
        device, vocabulary = self._gpu.device, logits.shape[1]
        logits = logits.to(device) if logits.stride(1) == 1 else logits.to(device).contiguous()
        layout = _Records(
            *(min(max(sizes), vocabulary) for sizes in zip(*((job.ranked, job.likeliest) for job in jobs), strict=True))
        )
        packed = _pack(jobs, vocabulary)
        table = upload(torch.from_numpy(np.concatenate([packed, np.array(more, np.int32)])), device)
        block = min(max(next_power_of_2(vocabulary), 512), _BLOCK)
        scores = torch.empty(len(jobs), 2, vocabulary + -vocabulary % block, dtype=torch.float32, device=device)
        records = torch.empty(len(jobs), layout.width, dtype=torch.int32, device=device)
        sizes = {"stride": logits.stride(0), "vocabulary": vocabulary, "block": block, "num_warps": block // 256}
        counts = {"most_ranked": layout.ranked, "most_likeliest": layout.likeliest}
        launch(
            sampling.choose, (len(jobs),), logits=logits, jobs=table, scores=scores, records=records, **sizes, **counts
        )
        return layout, records, scores, table[len(packed) :]


def _pack(jobs: list[_Job], vocabulary: int) -> NDArray[np.int32]:
    """The jobs, and then the lists that they point to."""
    fields: list[bytes] = []
    lists: list[bytes] = []
    end = len(jobs) * sampling.JOB.value

    def place(values: Sequence[float], dtype: type) -> int:
        nonlocal end
        if len(values):
            lists.append(np.array(values, dtype).tobytes())
            end += len(values)
        return int(end - len(values))

    for row, rule, ranked, scored, likeliest, weighs in jobs:
        temperature = rule.temperature
        fields.append(
            _JOB.pack(
                row,
                temperature,
                min(1 / temperature, _MOST_FLOAT) if temperature else _MOST_FLOAT,
                rule.top_k if rule.top_k < vocabulary else 0,
                rule.top_p,
                temperature * math.log(rule.min_p) if rule.min_p else -math.inf,
                rule.key,
                rule.position,
                rule.repetition_penalty,
                place(rule.repeated, np.int32),
                len(rule.repeated),
                place(rule.offset_ids, np.int32),
                place(rule.offsets, np.float32),
                len(rule.offsets),
                place(rule.allowed, np.uint32),
                len(rule.allowed),
                -1 if weighs else min(ranked, vocabulary),
                scored,
                min(likeliest, vocabulary),
            )
        )
    return np.frombuffer(b"".join(fields + lists), np.int32)
