"""What Forerun knows about any model, and what the one decoder needs to know beyond that."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from forerun.ops import Activation, Routing, StateShape

MixerName = Literal["attention", "latent_attention", "gated_delta_net", "short_conv"]


class Unsupported(Exception):  # noqa: N818
    """Why a model cannot take one of the ways to run it. The next way is tried."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    vocabulary: int
    max_positions: int
    stretched_positions: int  # what `max_model_len` may ask for, given the model's RoPE scaling
    short_positions: int | None  # if RoPE varies with the length: how far transformers uses its first frequencies
    layers: int
    hidden: int
    state: StateShape | None = None  # of the recurrent layers that the decoder runs

    @property
    def usual_parameters(self) -> int:
        """Of a usual model of this size."""
        return self.hidden * (12 * self.hidden * self.layers + self.vocabulary)

    # Only the decoder's spec knows a model's parts. These are for any other.

    @property
    def parameters(self) -> int:
        """0 stands for unknown."""
        return 0

    @property
    def active_parameters(self) -> int:
        return self.usual_parameters

    @property
    def mixtures(self) -> list["MixtureSpec"]:
        return []

    def expert_parameters(self, only_chosen: bool = False) -> int:
        return 0


class StackedExperts(NamedTuple):
    """Two tensors that hold all of a layer's experts, each as [experts, outputs, inputs]."""

    gate_and_up: str = "mlp.experts.gate_up_proj"
    down: str = "mlp.experts.down_proj"
    transposed: bool = False  # they are [experts, inputs, outputs]
    interleaved: bool = False  # the gate's outputs alternate with the up projection's


class TensorNames(NamedTuple):
    """Modules of the checkpoint, without `.weight` or `.bias`. An empty name is a part that the family lacks."""

    roots: tuple[str, ...] = ("model.", "")  # all but the head are under the first of these that is there
    embedding: str = "embed_tokens"
    positions: str = ""
    final_norm: str = "norm"
    heads: tuple[str, ...] = ("lm_head",)
    layer: str = "layers.{}."
    # Within a layer. Of several names, the matrices are stacked.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, ...] = ()  # of queries and of keys
    head_gates: tuple[str, ...] = ()  # one for each head's output, under any one of these names
    sinks: str = ""  # a whole tensor's name
    attention_out: str = "self_attn.o_proj"
    after_attention_norm: str = ""
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    after_mlp_norm: str = ""
    layer_scalar: str = ""  # a whole tensor's name
    transposed: bool = False  # a layer's matrices are [inputs, outputs]
    # A mixture of experts. Its router and its experts are saved in any one of these ways.
    routers: tuple[str, ...] = ("mlp.gate",)
    expert: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj")
    stacked_experts: tuple[StackedExperts, ...] = (StackedExperts(),)
    choice_bias: str = ""  # a whole tensor's name
    shared_expert: str = ""
    shared_expert_gate: str = ""


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # for the first 2 * len() dimensions of a head
    scale: float
    axes: tuple[int, ...] = ()  # with M-RoPE, the position that each frequency takes: time, height or width


class MixtureSpec(NamedTuple):
    routing: Routing
    intermediate: int
    shared_intermediate: int = 0  # of an expert that every row takes
    has_biases: bool = False
    is_beside_mlp: bool = False  # as in Gemma 4, where it does not replace the MLP


class Latent(NamedTuple):
    """Multi-head latent attention. A query or a key has `rope_dim` dimensions that turn, and `nope_dim` that do not."""

    query_rank: int  # 0 if queries are projected directly
    kv_rank: int
    rope_dim: int
    nope_dim: int
    value_dim: int
    interleaves_rope: bool  # it turns neighbouring dimensions, and not the two halves


class LayerSpec(NamedTuple):
    rope: Rope | None
    attention_scale: float
    window: int = 0  # positions; 0 is all
    mixture: MixtureSpec | None = None
    causal: bool = True
    mixer: MixerName = "attention"
    kv_source: int | None = None  # the layer whose keys and values it reads, if it has none of its own
    keys_are_values: bool = False  # one projection gives both
    sizes: tuple[tuple[str, int], ...] = ()  # the fields of the `DecoderSpec` in which it differs

    @property
    def is_recurrent(self) -> bool:
        return self.mixer in ("gated_delta_net", "short_conv")


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(ModelSpec):
    names: TensorNames
    each_layer: tuple[LayerSpec, ...]
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    activation: Activation
    tied_embeddings: bool
    gated: bool = True
    layer_norms: bool = False  # they subtract the mean and have a bias; otherwise they are RMS norms
    norm_offset: float = 0.0  # added to the stored weights of norms
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what a mixer or an MLP adds
    logit_scale: float = 1.0
    attention_cap: float = 0.0  # 0 is none
    logit_cap: float = 0.0
    attention_gate: bool = False  # each head of the queries' projection is followed by a gate for that head's output
    value_norm: bool = False  # an RMS norm with no weight
    query_scaling: tuple[float, int] | None = None  # the `beta` and the `period` of `scale_by_position`
    per_layer_width: int = 0  # of the embedding that a token has for each layer
    latent: Latent | None = None

    def of_layer(self, number: int) -> "DecoderSpec":
        """With that layer's own sizes."""
        sizes: dict[str, Any] = dict(self.each_layer[number].sizes)
        return replace(self, **sizes) if sizes else self

    @property
    def gate_width(self) -> int:
        """Of the gates on attention's output."""
        return self.heads * (self.head_dim if self.attention_gate else bool(self.names.head_gates))

    def share_of_a_pass(self, layers: int, with_head: bool) -> float:
        """Of the weights that a pass reads, which is what sets its time."""
        head = self.vocabulary * self.hidden
        body = self.parameters - head * (1 if self.tied_embeddings else 2)
        return (body * layers / self.layers + head * with_head) / (body + head)

    @property
    def parameters(self) -> int:
        """In the matrices, which is all but a few. Per-layer embeddings are left in their file, and do not count."""
        tables = self.vocabulary * self.hidden * (1 if self.tied_embeddings else 2)
        layers = (self.of_layer(number).dense_parameters(layer) for number, layer in enumerate(self.each_layer))
        return tables + sum(layers) + self.expert_parameters()

    @property
    def active_parameters(self) -> int:
        """Those that one token reads."""
        idle = self.expert_parameters() - self.expert_parameters(only_chosen=True)
        return self.parameters - idle - self.vocabulary * self.hidden * (not self.tied_embeddings)

    @property
    def mixtures(self) -> list[MixtureSpec]:
        return [layer.mixture for layer in self.each_layer if layer.mixture]

    def expert_parameters(self, only_chosen: bool = False) -> int:
        counts = ((one.routing.chosen if only_chosen else one.routing.experts, one) for one in self.mixtures)
        return 3 * self.hidden * sum(count * one.intermediate for count, one in counts)

    def dense_parameters(self, layer: LayerSpec) -> int:
        """Of a layer that has this spec's sizes, without its routed experts."""
        mixture = layer.mixture
        inner = mixture.shared_intermediate if mixture and not mixture.is_beside_mlp else self.intermediate
        return self._mixer_parameters(layer) + self.hidden * ((2 + self.gated) * inner + 3 * self.per_layer_width)

    def _mixer_parameters(self, layer: LayerSpec) -> int:
        if layer.is_recurrent and (state := self.state):
            return self.hidden * (state.channels + (2 * state.heads * state.value_dim or 3 * state.channels))
        if latent := self.latent:
            queries, rank = self.heads * (latent.rope_dim + latent.nope_dim), latent.query_rank
            up = rank * queries + latent.kv_rank * self.heads * (latent.nope_dim + latent.value_dim)
            return up + self.hidden * ((rank or queries) + self.head_dim + self.heads * latent.value_dim)
        own = 0 if layer.kv_source is not None else 2 - layer.keys_are_values
        return self.hidden * (self.head_dim * (2 * self.heads + own * self.kv_heads) + self.gate_width)


def module_spec(spec: DecoderSpec) -> DecoderSpec:
    """Of a module for multi-token prediction. Its one layer is like the model's last that is not recurrent."""
    attending = [number for number, layer in enumerate(spec.each_layer) if not layer.is_recurrent]
    if not attending:
        raise ValueError("a module for multi-token prediction needs a layer of attention to take after")
    return replace(spec, layers=1, each_layer=(spec.each_layer[attending[-1]],), state=None)
