"""The operators that every backend provides. Activations are float32 arrays [rows, width].

Except for the Triton kernels, an operator may also be given a range of a buffer's columns.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Self

from forerun import system
from forerun.ops.arrays import Array, HostArray, spread
from forerun.ops.formats import KVFormat, Weight, WeightFormat
from forerun.sampling import SamplingRule
from forerun.sampling.rng import Distribution

if TYPE_CHECKING:
    from forerun.ops.gpu import Gpu

PAGE_SLOTS = 32

# gpt-oss has the last: it clamps the gate and the up projection to 7, and adds 1 to the latter.
Activation = Literal["silu", "gelu", "gelu_tanh", "sigmoid", "swiglu_oai"]
Matrix = Any  # whatever a backend makes of a weight matrix; only that backend reads it


class ImageAttention(IntEnum):
    """Where the rows of a picture also see its later rows."""

    CAUSAL = 0
    WHOLE_IN_WINDOWS = 1  # in the layers that have a sliding window
    WHOLE_IN_ALL_LAYERS = 2


class ImageRows(NamedTuple):
    """Rows of a span that stand for a picture. Unless they are causal, they must reach to its end."""

    start: int  # slot
    embeddings: HostArray  # [rows, parts * hidden]
    attention: ImageAttention = ImageAttention.CAUSAL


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
    state: "RecurrentState | None" = None  # if the model has recurrent layers
    # With M-RoPE a picture takes fewer positions than slots. Only the rotations go by these two.
    position_delta: int = 0
    positions: Sequence[int] = ()  # time, height and width for each of the first rows, which then take no delta
    images: Sequence[ImageRows] = ()


class KVShape(NamedTuple):
    layers: int
    heads: int
    dim: int
    dtype: KVFormat  # as `Backend.kv_format` gave it


class StateShape(NamedTuple):
    """Of a model's recurrent layers. Each has a causal convolution, and perhaps the delta rule after it."""

    layers: int
    channels: int
    taps: int
    heads: int = 0  # of values. Each has a state [key_dim, value_dim]
    key_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    tiled_heads: bool = False  # head h has key head h % key_heads, as in GGUF. Otherwise neighbours share one

    @property
    def bytes(self) -> int:
        return 4 * self.layers * ((self.taps - 1) * self.channels + self.heads * self.key_dim * self.value_dim)


class Routing(NamedTuple):
    """How a row chooses its experts from the router's logits, and weighs them."""

    experts: int
    chosen: int
    normalise: bool  # whether the chosen ones' scores are divided by their sum, plus `eps`
    is_sigmoid: bool = False  # otherwise the scores are the softmax of the logits
    groups: int = 1  # of neighbouring experts. A group's score is the sum of its best two
    chosen_groups: int = 1  # that a row may choose its experts from
    scale: float = 1.0
    eps: float = 0.0


class Experts(NamedTuple):
    """Gated MLPs, of which each row takes those with the highest scores."""

    gate_and_up: Sequence[Matrix]
    down: Sequence[Matrix]
    routing: Routing
    activation: Activation
    choice_bias: HostArray | None = None  # [experts]; added to sigmoid scores to choose, and not to weigh
    scales: HostArray | None = None  # [experts]; each multiplies its expert's weight
    gate_and_up_bias: HostArray | None = None  # [experts, outputs]
    down_bias: HostArray | None = None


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

    def scale_channels(self, layer: int, scales: HostArray) -> None:
        """Before the layer's first use: powers of two [keys or values, head, dim] that those are stored divided by.

        They change nothing but the rounding to integers.
        """

    def discard(self, pages: Sequence[int]) -> None:
        """Nothing will read what these pages hold. A backend that `discards` frees their memory."""


class RecurrentState(Protocol):
    """What the recurrent layers remember of one sequence. It is float32, and cannot step back.

    A span's rows before its tree advance the state in place, and a span that starts at 0 starts it afresh.
    """

    @property
    def length(self) -> int:
        """The tokens that it has seen."""

    def commit(self, path: Sequence[int]) -> None:
        """Advance it through these nodes of the last tree, and forget the others."""

    def copy_from(self, other: Self) -> None: ...

    def save_at(self, length: int, copy: Self) -> None:
        """As it reaches this length, even in the middle of a pass, it is copied."""

    def save_each_page(self, copy: Self) -> None:
        """From now on the copy follows it, to the last multiple of PAGE_SLOTS that it has passed."""

    def clear(self) -> None:
        """Its length is 0 again, and no copy is due."""


class Program(Protocol):
    """Operators recorded once on fixed buffers, and replayed on the first rows of those buffers.

    Constants, such as a norm's weights, are NumPy's arrays on every backend.
    """

    @property
    def experts_read(self) -> int | None:
        """How many experts the last run read, over all layers, if that is known without a wait."""
        return None

    def buffer(self, rows: int, width: int) -> Array:
        """It is not cleared. On the host, its rows take memory once they are used."""

    def embed(self, table: Matrix, out: Array, scale: float = 1.0) -> None:
        """out = table[tokens] * scale."""

    def embed_images(self, out: Array, part: int = 0) -> None:
        """In the rows of pictures, part 0 of their embeddings replaces out. A later part is added, if they have it."""

    def embed_positions(self, table: Matrix, out: Array) -> None:
        """out = table[positions]. Its last row stands for any beyond it, which only a draft model reaches."""

    def linear(
        self, x: Array, weights: Matrix, out: Array, bias: HostArray | None = None, accumulate: bool = False
    ) -> None:
        """out = x @ weights.T + bias, or out += that."""

    def linear_heads(self, x: Array, weights: Sequence[Matrix], out: Array) -> None:
        """Each head of x has its own matrix, which reads its last columns and writes the last of that head of out.

        Any columns of the head of out before those are copied from the start of the head of x.
        """

    def rms_norm(self, x: Array, weight: HostArray, eps: float, out: Array) -> None: ...

    def layer_norm(self, x: Array, weight: HostArray, bias: HostArray, eps: float, out: Array) -> None: ...

    def norm_heads(self, x: Array, weights: HostArray, eps: float) -> None:
        """RMS-normalise each of the first heads of x in place. `weights` is [heads, dim]."""

    def rotations(
        self, frequencies: HostArray, scale: float, out: Array, offset: int = 0, axes: Sequence[int] = ()
    ) -> None:
        """out = scale * [cos, sin]((position + offset) * frequencies). Each takes its axis of a span's `positions`."""

    def scale_by_position(self, x: Array, beta: float, period: int) -> None:
        """x *= 1 + beta * ln(1 + position // period)."""

    def rope(self, x: Array, rotations: Array, heads: int, dim: int) -> None:
        """Rotate the first `heads` heads of x in place, each as far as the rotations are wide."""

    def attention(
        self,
        qkv: Array,
        store: KVStore,
        layer: int,
        scale: float,
        out: Array,
        window: int = 0,
        soft_cap: float = 0.0,
        causal: bool = True,
        sinks: HostArray | None = None,
    ) -> None:
        """Cache each row's key and value, then let each row attend to its ancestors and itself.

        It sees only the last `window` positions, and its scaled scores are capped, unless those are 0.
        Unless it is `causal`, a row also sees the later rows of its span, which may then have no tree.
        A head's sink is one more score in its softmax, with no value. If `qkv` has only queries, nothing is cached.
        """

    def cache_kv(self, x: Array, store: KVStore, layer: int) -> None:
        """Cache each row's key and value, which are the last columns of x, and attend to nothing."""

    def convolve(self, x: Array, kernel: HostArray, shifts: Array, block: int, out: Array) -> None:
        """out[row] = the sum over taps of x[row - tap] * (kernel[tap] + shifts[row, tap]), within each `block` of rows.

        `kernel` is [taps, width]. A row of `shifts` is [taps, groups], and neighbouring channels form a group.
        """

    def short_conv(self, x: Array, weights: HostArray, shape: StateShape, layer: int, out: Array) -> None:
        """out = the sum of `weights` [taps, channels] times the x of the row's nearest ancestors, and last its own."""

    def delta_rule(
        self, qkv: Array, gates: Array, constants: HostArray, shape: StateShape, layer: int, out: Array
    ) -> None:
        """For each head, from its parent's state S: u = beta * (v - decay * S.T @ k), S = decay * S + k u.T, S.T @ q.

        `gates` holds b and then a for each head, and is overwritten. `constants` holds a row of rates and one of
        biases. Then beta = sigmoid(b), and decay = exp(rate * softplus(a + bias)).
        """

    def gate(self, gate_and_up: Array, activation: Activation, out: Array) -> None:
        """out = activation(first half) * second half."""

    def activate(self, x: Array, activation: Activation, out: Array) -> None: ...

    def mix_experts(self, x: Array, router_logits: Array, experts: Experts, out: Array) -> None:
        """out += each chosen expert's output, weighted as its routing says."""

    def soft_cap(self, x: Array, cap: float) -> None:
        """x = cap * tanh(x / cap)."""

    def clamp(self, x: Array, low: float, high: float, out: Array) -> None: ...

    def add(self, x: Array, out: Array, scale: float = 1.0) -> None:
        """out += x * scale."""

    def scale(self, x: Array, factor: float) -> None: ...

    def multiply(self, x: Array, out: Array) -> None:
        """out *= x, which may have a single column."""

    def copy(self, x: Array, out: Array, first: int = 0) -> None:
        """out = as many columns of x as it has, from `first` on."""

    def select_outputs(self, x: Array, out: Array) -> None:
        """Gather the rows that want logits. Operators recorded after this run on those rows alone.

        Further buffers that were written before the first gathering may be gathered too.
        """

    def call(self, function: Callable[[], None]) -> None:
        """Call it at this point of each pass, as the work is queued."""

    def run(self, spans: Sequence[Span]) -> None:
        """A GPU may still be at work when this returns."""


class Backend(Protocol):
    """What has a body here suits a CPU. A GPU does those in batches, since each wait for a result costs it time."""

    name: str
    threads: int
    exact: bool  # whether a row's bits are independent of the other rows and of the thread count
    gpu: "Gpu | None" = None
    # What it can do. Code outside this package asks for one of these, and never for the kind of backend.
    verifies_on_device: bool = False  # it has `walk`
    discards: bool = False  # its KV stores can free the memory of single pages
    has_integer_kv: bool = False
    multiplies_gguf: bool = False  # GGUF's blocks stay as they are, and do not become float32
    exposes_bytes: bool = False  # of its pages and its matrices, so that they can be kept in files
    has_int16: bool = False  # it has `int16_matrix`
    prefers_int16: bool = False  # which it multiplies faster than floats
    can_offload: bool = False
    reads_images: bool = False
    has_every_operator: bool = True
    gathers_repeatedly: bool = True  # a program may call `select_outputs` for several buffers
    has_own_memory: bool = False  # which the host cannot read, so transformers' code does not run on it
    is_launch_bound: bool = False  # a small pass costs its launches and not its bytes, so large ones are cheap

    @property
    def hardware(self) -> str:
        return self.gpu.name if self.gpu else system.processor()

    def free_memory(self) -> int:
        return self.gpu.free_memory() if self.gpu else system.available_memory()

    def wait(self) -> None:
        """For all work that is queued."""
        if self.gpu:
            self.gpu.wait()

    def matrix(self, parts: Sequence[Weight], kind: WeightFormat | None = None) -> Matrix:
        """Stack weights [outputs, inputs], as they are or in that format. Keeps no reference to them."""

    def int16_matrix(self, parts: Sequence[HostArray], compress: bool) -> Matrix:
        """Its products round the activations to 16-bit integers too. Compressing changes none of their bits."""
        raise TypeError(f"{self.name} has no products in int16")

    def asarray(self, array: Array) -> Array:
        """From either library, on the host, to this backend's. It is the same memory where that can be."""

    def kv_format(self, name: str) -> KVFormat:
        """For a `kv_dtype`. Each backend has one format of 16 bits, which auto and either name of one stand for."""

    def kv_page_bytes(self, shape: KVShape) -> int: ...

    def kv_store(self, shape: KVShape, pages: int) -> KVStore: ...

    def recurrent_state(self, shape: StateShape) -> RecurrentState: ...

    def program(self) -> Program: ...

    def rank(self, logits: Array, rule: SamplingRule, count: int) -> Ranking:
        """The best tokens of one row under the rule; the first is the pick. Only differences of scores mean anything.

        Empty if the rule allows no token, or if the logits hold NaN or positive infinity.
        """

    def distribution(self, logits: Array, rule: SamplingRule) -> Distribution | None:
        """The chance that `rank` picks each token, at a temperature above 0. None where `rank` would be empty."""

    def noise(self, rule: SamplingRule, tokens: Sequence[int]) -> list[float]:
        """The Gumbel noise that `rank` gives these tokens, for a drafter that has no whole row of logits."""

    def log_probabilities(self, logits: Array, token: int, count: int) -> tuple[float, Ranking]:
        """The log-softmax of one row, at `token` and at the `count` likeliest tokens."""

    def rank_among(self, logits: Array, tokens: HostArray, rules: Sequence[SamplingRule], count: int) -> list[Ranking]:
        """For rows that have a logit for only these tokens, which are int32."""
        return self.rank_rows(spread(logits, tokens), rules, count)

    def rank_rows(self, logits: Array, rules: Sequence[SamplingRule], count: int) -> list[Ranking]:
        return [self.rank(row, rule, count) for row, rule in zip(logits, rules, strict=True)]

    def likeliest(self, logits: Array, count: int) -> list[Ranking]:
        """Of each row, with their log-probabilities."""
        return [self.log_probabilities(row, 0, count)[1] for row in logits]

    def walk(self, logits: Array, trees: Sequence[Walk]) -> list[list[Pick]]:
        """For each tree, the picks from the root down, for as long as a child holds them."""
        raise TypeError("this backend picks one row at a time")
