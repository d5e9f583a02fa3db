"""The small heads that make a row's logits depend on the token before it, at no further pass."""

import math
from typing import Protocol

import numpy as np

from forerun.drafters.heads.base import project_by
from forerun.drafters.heads.files import HeadFiles
from forerun.errors import DrafterError
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Backend
from forerun.ops.arrays import Array, take_rows, to_float32, to_host


class Transition(Protocol):
    def __call__(self, logits: Array, states: Array, previous: list[int]) -> Array:
        """Each has a row for each node: its depth's logits and final state, and its own token."""


class MarkovHead:
    """DSpark's: a bigram model of low rank is added to the logits."""

    def __init__(self, files: HeadFiles, plan: WeightPlan, sizes: tuple[int, int]) -> None:
        """`sizes` are the target's vocabulary, and the drafter's."""
        rank, self._backend = files.shape("markov_head.markov_w1.weight")[-1], plan.backend
        self._latents = files.tensor("markov_head.markov_w1.weight", sizes[0], rank).copy()  # its file may change
        weights = files.tensor("markov_head.markov_w2.weight", sizes[1], rank)
        self._project = project_by(plan, weights).readout(plan.backend)

    def __call__(self, logits: Array, states: Array, previous: list[int]) -> Array:
        logits += self._project(self._backend.asarray(to_float32(take_rows(self._latents, previous))))
        return logits


class CandidateSelector:
    """DFlash 2's: it keeps a row's best few tokens, and scores each as a successor."""

    def __init__(self, files: HeadFiles, backend: Backend, top_k: int, sizes: tuple[int, int], hidden: int) -> None:
        if sizes[0] != sizes[1] or top_k < 1:
            raise DrafterError(f"the selector of {files.name} needs the whole vocabulary, and selector_top_k above 0")
        projection = "candidate_selector.hidden_projection.weight"
        rank, self._backend, self._top_k = files.shape(projection)[0], backend, top_k
        self._project = project_by(WeightPlan(backend), files.tensor(projection, rank, hidden)).readout(backend)
        names = (f"candidate_selector.{side}_codebook" for side in ("predecessor", "successor"))
        tables = (files.tensor(x if files.has(x) else f"{x}.weight", sizes[0], rank) for x in names)
        self._before, self._after = (table.copy() for table in tables)  # their file may change

    def __call__(self, logits: Array, states: Array, previous: list[int]) -> Array:
        queries = to_host(self._project(states)) * to_float32(self._before[previous])
        scored = np.full(logits.shape, -math.inf, np.float32)
        for row, query, (tokens, logprobs) in zip(
            scored, queries, self._backend.likeliest(logits, self._top_k), strict=True
        ):
            row[tokens] = logprobs + to_float32(self._after[tokens]) @ query
        return self._backend.asarray(scored)
