"""Records decoder layers into a program, for the one decoder and for the heads that draft for it."""

import numpy as np

from forerun.loader.spec import DecoderSpec, Rope
from forerun.models.weights import LayerWeights, Linear, Mixture, Norm
from forerun.ops import KVStore, Program
from forerun.ops.arrays import Array


class LayerRecorder:
    """Each layer adds to `states`. `number` is a layer's place in the spec and in the store."""

    def __init__(self, spec: DecoderSpec, program: Program, store: KVStore, max_rows: int) -> None:
        self._spec, self.program, self._store, self._max_rows = spec, program, store, max_rows
        self._buffers: dict[tuple[str, int], Array] = {}
        self._rotations: dict[Rope, Array] = {}
        self.states, self.normed = self.buffer("states"), self.buffer("normed")

    def attention(self, number: int, layer: LayerWeights, x: Array | None = None) -> None:
        """It reads `x`, or else the states after the layer's norm."""
        spec, program, (rope, scale, window, _, causal) = self._spec, self.program, self._spec.each_layer[number]
        qkv = self.buffer("qkv", (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
        attended = self.buffer("attended", spec.heads * spec.head_dim)
        x = self._enter(layer.attention_norm) if x is None else x
        program.linear(x, layer.qkv.matrix, qkv, layer.qkv.bias)
        if layer.head_norms is not None:
            program.norm_heads(qkv, layer.head_norms, spec.norm_eps)
        if rope:
            program.rope(qkv, self.rotations(rope), spec.heads + spec.kv_heads, spec.head_dim)
        program.attention(qkv, self._store, number, scale, attended, window, spec.attention_cap, causal)
        self._residual(attended, layer.attention_out, layer.after_attention_norm)

    def mlp(self, layer: LayerWeights) -> None:
        spec, program, mlp = self._spec, self.program, layer.mlp
        x = self._enter(layer.mlp_norm)
        if isinstance(mlp, Mixture):
            router_logits = self.buffer("router logits", len(mlp.experts.down))
            program.linear(x, mlp.router, router_logits)
            program.mix_experts(x, router_logits, mlp.experts, self.states)
            return
        wide = self.buffer("wide", (1 + spec.gated) * spec.intermediate)
        inner = self.buffer("inner", spec.intermediate)
        program.linear(x, mlp.first.matrix, wide, mlp.first.bias)
        (program.gate if spec.gated else program.activate)(wide, spec.activation, inner)
        self._residual(inner, mlp.second, layer.after_mlp_norm)

    def norm(self, x: Array, norm: Norm, out: Array) -> Array:
        record_norm(self.program, x, norm, self._spec.norm_eps, out)
        return out

    def buffer(self, use: str, width: int | None = None) -> Array:
        """All layers share one buffer for each use."""
        key = use, width or self._spec.hidden
        if key not in self._buffers:
            self._buffers[key] = self.program.buffer(self._max_rows, key[1])
        return self._buffers[key]

    def _enter(self, norm: Norm | None) -> Array:
        """What an attention or an MLP reads."""
        return self.norm(self.states, norm, self.normed) if norm else self.states

    def _residual(self, x: Array, linear: Linear, norm: Norm | None) -> None:
        """states += norm(linear(x))."""
        self.program.linear(x, linear.matrix, self.normed if norm else self.states, linear.bias, not norm)
        if norm:
            self.program.add(self.norm(self.normed, norm, self.normed), self.states)

    def rotations(self, rope: Rope) -> Array:
        """Computed once in a pass, before the first layer that needs them."""
        if rope not in self._rotations:
            self._rotations[rope] = out = self.program.buffer(self._max_rows, 2 * len(rope.frequencies))
            self.program.rotations(np.array(rope.frequencies, np.float32), rope.scale, out)
        return self._rotations[rope]


def record_norm(program: Program, x: Array, norm: Norm, eps: float, out: Array) -> None:
    if norm.bias is None:
        program.rms_norm(x, norm.weight, eps, out)
    else:
        program.layer_norm(x, norm.weight, norm.bias, eps, out)
