"""The operators that every backend provides. Activations are float32 tensors [rows, width]."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from forerun.errors import Quantize
from forerun.ops.formats import QuantizedTensor
from forerun.ops.gpu import Gpu
from forerun.sampling import SamplingRule
from forerun.sampling.rng import Distribution
from forerun.utils import hardware

PAGE_SLOTS = 32
HOST = torch.device("cpu")

Activation = Literal["silu", "gelu_tanh"]
Matrix = Any  # whatever a backend makes of a weight matrix; only that backend reads it


class Span(NamedTuple):
    """One sequence's rows in a pass. They are written to its slots from `start` on.

    A sequence's slots hold a trunk, in which slot and position agree, and then a tree whose root is
    the trunk's last slot. The tree may have been started by an earlier pass.
    """

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]  # slot s is in page pages[s // PAGE_SLOTS] of the pool
    parents: Sequence[int] = ()  # the tree, which ends with this span's last row
    outputs: int = 0  # how many of the last rows want logits


class KVShape(NamedTuple):
    layers: int
    heads: int
    dim: int
    dtype: torch.dtype


class Experts(NamedTuple):
    """Gated MLPs, of which each row takes those with the highest router logits."""

    gate_and_up: Sequence[Matrix]
    down: Sequence[Matrix]
    chosen: int
    normalise: bool  # whether the chosen ones' weights are scaled to add up to 1
    activation: Activation


class Ranking(NamedTuple):
    tokens: list[int]  # best first; the lower id wins a tie
    scores: list[float]


class Walk(NamedTuple):
    """A draft tree to be verified under the match rule."""

    first_row: int  # of the logits: the root's, which the nodes' follow
    tokens: Sequence[int]
    parents: Sequence[int]
    rules: Sequence[SamplingRule]  # for the token after the root, and after each node
    likeliest: int | None  # how many log-probabilities are wanted beside the pick's, if any is


class Pick(NamedTuple):
    token: int | None  # None where `rank` would be empty
    scores: tuple[float, Ranking] | None  # as from `log_probabilities`


class KVStore(Protocol):
    """A pool of pages of keys and values, which takes memory as pages are first written."""

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy slots of the pool, one after another, in every layer."""


class Program(Protocol):
    """Operators recorded once on fixed buffers, and replayed on the first rows of those buffers.

    The buffers are on `device`. Constants, such as a norm's weights, may be given on the host.
    """

    device: torch.device

    def embed(self, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        """out = table[tokens] * scale."""

    def embed_positions(self, table: Matrix, out: Tensor) -> None:
        """out = table[positions]. Its last row stands for any beyond it, which only a draft model reaches."""

    def linear(
        self, x: Tensor, weights: Matrix, out: Tensor, bias: Tensor | None = None, accumulate: bool = False
    ) -> None:
        """out = x @ weights.T + bias, or out += that."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None: ...

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None: ...

    def norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> None:
        """RMS-normalise each of the first heads of x in place. `weights` is [heads, dim]."""

    def rotations(self, frequencies: Tensor, scale: float, out: Tensor) -> None:
        """out = scale * [cos, sin](position * frequencies)."""

    def rope(self, x: Tensor, rotations: Tensor, heads: int, dim: int) -> None:
        """Rotate the first `heads` heads of x in place, each as far as the rotations are wide."""

    def attention(
        self, qkv: Tensor, store: KVStore, layer: int, scale: float, out: Tensor, window: int = 0, soft_cap: float = 0.0
    ) -> None:
        """Cache each row's key and value, then let each row attend to its ancestors and itself.

        It sees only the last `window` positions, and its scaled scores are capped, unless those are 0.
        """

    def gate(self, gate_and_up: Tensor, activation: Activation, out: Tensor) -> None:
        """out = activation(first half) * second half."""

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None: ...

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts, out: Tensor) -> None:
        """out += each chosen expert's output, weighted by the softmax of the router's logits."""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap)."""

    def add(self, x: Tensor, out: Tensor) -> None:
        """out += x."""

    def copy(self, x: Tensor, out: Tensor, first: int = 0) -> None:
        """out = as many columns of x as it has, from `first` on."""

    def select_outputs(self, x: Tensor, out: Tensor) -> None:
        """Gather the rows that want logits. Operators recorded after this run on those rows alone."""

    def call(self, function: Callable[[], None]) -> None:
        """Call it at this point of each pass, as the work is queued. Only a GPU's programs have this."""
        raise TypeError("this backend has no host between its operators")

    def run(self, spans: Sequence[Span]) -> None:
        """A GPU may still be at work when this returns."""


class Backend(Protocol):
    """What has a body here suits a CPU. A GPU does those in batches, since each wait for a result costs it time."""

    name: str
    threads: int
    exact: bool  # whether a row's bits are independent of the other rows and of the thread count
    gpu: Gpu | None = None
    walks: bool = False  # whether it has `walk`
    expands_codes: bool = False  # on a GPU, whether it decodes a quantised matrix again at each product
    rounds_to_bfloat16: bool = False  # on a CPU, whether it rounds the activations that meet bfloat16 weights

    @property
    def device(self) -> torch.device:
        return self.gpu.device if self.gpu else HOST

    @property
    def hardware(self) -> str:
        return self.gpu.name if self.gpu else hardware.processor()

    def free_memory(self) -> int:
        return self.gpu.free_memory() if self.gpu else hardware.available_memory()

    def wait(self) -> None:
        """For all work that is queued."""
        if self.gpu:
            self.gpu.wait()

    def matrix(self, parts: Sequence[Tensor | QuantizedTensor], quantize: Quantize | None = None) -> Matrix:
        """Stack weights [outputs, inputs], as they are or quantised. Keeps no reference to them."""

    def kv_page_bytes(self, shape: KVShape) -> int: ...

    def kv_store(self, shape: KVShape, pages: int) -> KVStore: ...

    def program(self) -> Program: ...

    def rank(self, logits: Tensor, rule: SamplingRule, count: int) -> Ranking:
        """The best tokens of one row under the rule; the first is the pick. Only differences of scores mean anything.

        Empty if the rule allows no token, or if the logits hold NaN or positive infinity.
        """

    def distribution(self, logits: Tensor, rule: SamplingRule) -> Distribution | None:
        """The chance that `rank` picks each token, at a temperature above 0. None where `rank` would be empty."""

    def noise(self, rule: SamplingRule, tokens: Sequence[int]) -> list[float]:
        """The Gumbel noise that `rank` gives these tokens, for a drafter that has no whole row of logits."""

    def log_probabilities(self, logits: Tensor, token: int, count: int) -> tuple[float, Ranking]:
        """The log-softmax of one row, at `token` and at the `count` likeliest tokens."""

    def rank_rows(self, logits: Tensor, rules: Sequence[SamplingRule], count: int) -> list[Ranking]:
        return [self.rank(row, rule, count) for row, rule in zip(logits, rules, strict=True)]

    def likeliest(self, logits: Tensor, count: int) -> list[Ranking]:
        """Of each row, with their log-probabilities."""
        return [self.log_probabilities(row, 0, count)[1] for row in logits]

    def walk(self, logits: Tensor, trees: Sequence[Walk]) -> list[list[Pick]]:
        """For each tree, the picks from the root down, for as long as a child has guessed them."""
        raise TypeError("this backend picks one row at a time")
