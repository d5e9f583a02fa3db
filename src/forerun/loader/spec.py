"""What Forerun knows about any model, and what the one decoder needs to know beyond that."""

from dataclasses import dataclass
from typing import NamedTuple

from forerun.ops import Activation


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
    attention_out: str = "self_attn.o_proj"
    after_attention_norm: str = ""
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    after_mlp_norm: str = ""
    # A mixture of experts as it is published. transformers can also save the stacked form that it works on.
    router: str = "mlp.gate"
    expert: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj")
    transposed: bool = False  # a layer's matrices are [inputs, outputs]


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # for the first 2 * len() dimensions of a head
    scale: float


class Routing(NamedTuple):
    experts: int
    chosen: int
    intermediate: int
    normalise: bool


class LayerSpec(NamedTuple):
    rope: Rope | None
    attention_scale: float
    window: int = 0  # positions; 0 is all
    routing: Routing | None = None
    causal: bool = True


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
    attention_cap: float = 0.0  # 0 is none
    logit_cap: float = 0.0

    def share_of_a_pass(self, layers: int, with_head: bool) -> float:
        """Of the weights that a pass reads, which is what sets its time."""
        head = self.vocabulary * self.hidden
        body = self.parameters - head * (1 if self.tied_embeddings else 2)
        return (body * layers / self.layers + head * with_head) / (body + head)

    @property
    def parameters(self) -> int:
        """In the matrices, which is all but a few."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        routings = (layer.routing for layer in self.each_layer)
        inner = sum(routing.experts * routing.intermediate if routing else self.intermediate for routing in routings)
        tables = self.vocabulary * (1 if self.tied_embeddings else 2)
        return self.hidden * (self.layers * attention + (2 + self.gated) * inner + tables)
