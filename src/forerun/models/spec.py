"""Everything that the one decoder needs to know about a model."""

from dataclasses import dataclass

from forerun.ops import Activation


@dataclass(frozen=True)
class TensorNames:
    """Modules of the checkpoint, without `.weight` or `.bias`. `{}` is the layer's number."""

    embedding: str
    attention_norm: str
    query: str
    key: str
    value: str
    attention_out: str
    mlp_norm: str
    gate: str
    up: str
    down: str
    final_norm: str
    head: str


@dataclass(frozen=True)
class DecoderSpec:
    family: str
    names: TensorNames
    vocabulary: int
    max_positions: int
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    activation: Activation
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool

    @property
    def parameters(self) -> int:
        """In the matrices, which is all but a few."""
        per_layer = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate
        return self.hidden * (self.layers * per_layer + self.vocabulary * (1 if self.tied_embeddings else 2))
