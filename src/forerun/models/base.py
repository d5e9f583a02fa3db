"""What the engine needs of a model, whether the decoder runs it or transformers does."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from forerun.cache import KVBudget, KVCache, Role
from forerun.errors import DrafterError
from forerun.loader.checkpoint import Checkpoint
from forerun.loader.spec import ModelSpec
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Backend, Span, WeightFormat
from forerun.ops.arrays import Array

if TYPE_CHECKING:
    from forerun.models.decoder import Decoder
    from forerun.models.vision import VisionTower

Speculation = Literal["trees", "chains", "none"]


class Tap(NamedTuple):
    """A hidden state of the target: what enters `layer`, or with the count of layers, what leaves the last."""

    layer: int
    normed: bool = False  # passed through the model's final norm


# The last state after the final norm, for only the rows that ask for logits. The others can then skip some work.
OUTPUT_STATES = Tap(-1, normed=True)


class Embeddings(NamedTuple):
    """What a head shares with its target. Each table is [vocabulary, hidden], and takes memory only as it is read.

    A table may be packed for PyTorch, or quantised as in GGUF, so `take_rows` is the way to read a few rows.
    """

    embedding: Array
    head: Array
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # 0 is none


class Pass(Protocol):
    """A model bound to a cache and to buffers. What a run gives is valid until the next run."""

    @property
    def taps(self) -> Mapping[Tap, Array]:
        """Each has a row for each row of the last pass, and perhaps more."""

    @property
    def experts_read(self) -> int | None:
        """By the last pass, over all layers, if that is known."""
        return None

    def run(self, spans: Sequence[Span]) -> Array:
        """Returns the logits [outputs, vocabulary] of the rows that asked for them."""


class Model(Protocol):
    """Weights on a backend. Any number of caches and passes can share them."""

    checkpoint: Checkpoint
    backend: Backend
    plan: WeightPlan
    weight_format: WeightFormat  # of most of its matrices
    offloaded_layers: int
    exact: bool  # whether a row's bits are independent of the other rows
    speculation: Speculation  # the drafts that it can check
    heads: int  # of queries
    tower: "VisionTower | None"  # if it sees pictures on this backend

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def decoder(self) -> "Decoder | None":
        """For whoever needs its weights, or to run some of its layers. None if transformers' code runs it."""

    def embeddings(self) -> Embeddings: ...

    def new_cache(self, budget: KVBudget, role: Role = "target") -> KVCache: ...

    def bind(self, cache: KVCache, max_rows: int, taps: Iterable[Tap] = ()) -> Pass: ...


def check_taps(taps: Iterable[Tap], layers: range) -> None:
    for tap in taps:
        if tap != OUTPUT_STATES and not layers.start <= tap.layer <= layers.stop:
            raise DrafterError(f"there is no state to tap at layer {tap.layer}, only {layers.start} to {layers.stop}")
