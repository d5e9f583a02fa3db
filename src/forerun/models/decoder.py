"""The one decoder. Its forward pass is recorded once as a program of operators, and then replayed."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from forerun.cache import KVBudget, KVCache
from forerun.errors import DrafterError
from forerun.models.base import Speculation, Tap, check_taps, row_buffer
from forerun.models.checkpoint import Checkpoint
from forerun.models.spec import DecoderSpec, Rope
from forerun.models.weights import Layer, Linear, Mixture, Norm, load_weights
from forerun.ops import Backend, Span


class Decoder:
    speculation: Speculation = "trees"

    def __init__(self, checkpoint: Checkpoint, spec: DecoderSpec, backend: Backend, int8: bool = False) -> None:
        self.checkpoint = checkpoint
        self.spec = spec
        self.backend = backend
        self.weights = load_weights(checkpoint, spec, backend, int8)
        self.precision, self.exact, self.heads = self.weights.precision, backend.exact, spec.heads

    def new_cache(self, budget: KVBudget) -> KVCache:
        return KVCache(self.backend, self.spec.layers, self.spec.kv_heads, self.spec.head_dim, budget)

    def bind(
        self, cache: KVCache, max_rows: int, taps: Iterable[Tap] = (), layers: range | None = None
    ) -> "DecoderPass":
        """With `layers`, only that range runs.

        A range that stops early still ends in the final norm and the head, and one that starts late is given
        the states that enter it.
        """
        layers = range(self.spec.layers) if layers is None else layers
        if not (0 <= layers.start <= layers.stop <= self.spec.layers and layers.step == 1):
            raise DrafterError(f"{layers} is not a run of the model's {self.spec.layers} layers")
        return DecoderPass(self, cache, max_rows, taps, layers)


class DecoderPass:
    def __init__(self, decoder: Decoder, cache: KVCache, max_rows: int, taps: Iterable[Tap], layers: range) -> None:
        self._spec, self._weights, self._store = spec, weights, _ = decoder.spec, decoder.weights, cache.store
        self._max_rows = max_rows
        self._program = program = decoder.backend.program()
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._rotations: dict[Rope, Tensor] = {}
        self.taps = {tap: row_buffer(max_rows, spec.hidden) for tap in taps}
        check_taps(self.taps, layers)
        self._needs_states = layers.start > 0
        self._states, self._normed = x, normed = self._buffer("states"), self._buffer("normed")
        self._logits = self._buffer("logits", spec.vocabulary)

        if not self._needs_states:
            program.embed(weights.embedding, x, spec.embedding_scale)
            if weights.positions is not None:
                program.embed_positions(weights.positions, normed)
                program.add(normed, x)
        for number in layers:
            self._record_taps(number)
            self._record_attention(number, weights.layers[number])
            self._record_mlp(weights.layers[number])
        self._record_taps(layers.stop)
        program.select_outputs(x, normed)
        self._record_norm(normed, weights.final_norm, normed)
        program.linear(normed, weights.head, self._logits)
        if spec.logit_cap:
            program.soft_cap(self._logits, spec.logit_cap)

    def run(self, spans: Sequence[Span], states: Tensor | None = None) -> Tensor:
        if self._needs_states != (states is not None):
            raise DrafterError("a pass takes states if, and only if, it starts after the first layer")
        if states is not None:
            self._states[: sum(len(span.tokens) for span in spans)] = states
        self._program.run(spans)
        return self._logits[: sum(span.outputs for span in spans)]

    def _record_attention(self, number: int, layer: Layer) -> None:
        spec, program, (rope, scale, window, _) = self._spec, self._program, self._spec.each_layer[number]
        qkv = self._buffer("qkv", (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
        attended = self._buffer("attended", spec.heads * spec.head_dim)
        self._record_norm(self._states, layer.attention_norm, self._normed)
        program.linear(self._normed, layer.qkv.matrix, qkv, layer.qkv.bias)
        if layer.head_norms is not None:
            program.norm_heads(qkv, layer.head_norms, spec.norm_eps)
        if rope:
            program.rope(qkv, self._rotations_for(rope), spec.heads + spec.kv_heads, spec.head_dim)
        program.attention(qkv, self._store, number, scale, attended, window, spec.attention_cap)
        self._record_residual(attended, layer.attention_out, layer.after_attention_norm)

    def _record_mlp(self, layer: Layer) -> None:
        spec, program, mlp = self._spec, self._program, layer.mlp
        self._record_norm(self._states, layer.mlp_norm, self._normed)
        if isinstance(mlp, Mixture):
            router_logits = self._buffer("router logits", len(mlp.experts.down))
            program.linear(self._normed, mlp.router, router_logits)
            program.mix_experts(self._normed, router_logits, mlp.experts, self._states)
            return
        wide = self._buffer("wide", (1 + spec.gated) * spec.intermediate)
        inner = self._buffer("inner", spec.intermediate)
        program.linear(self._normed, mlp.first.matrix, wide, mlp.first.bias)
        (program.gate if spec.gated else program.activate)(wide, spec.activation, inner)
        self._record_residual(inner, mlp.second, layer.after_mlp_norm)

    def _record_residual(self, x: Tensor, linear: Linear, norm: Norm | None) -> None:
        """states += norm(linear(x))."""
        self._program.linear(x, linear.matrix, self._normed if norm else self._states, linear.bias, not norm)
        if norm:
            self._record_norm(self._normed, norm, self._normed)
            self._program.add(self._normed, self._states)

    def _record_norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        if norm.bias is None:
            self._program.rms_norm(x, norm.weight, self._spec.norm_eps, out)
        else:
            self._program.layer_norm(x, norm.weight, norm.bias, self._spec.norm_eps, out)

    def _record_taps(self, number: int) -> None:
        if Tap(number) in self.taps:
            self._program.copy(self._states, self.taps[Tap(number)])
        if Tap(number, normed=True) in self.taps:
            self._record_norm(self._states, self._weights.final_norm, self.taps[Tap(number, normed=True)])

    def _rotations_for(self, rope: Rope) -> Tensor:
        """Computed once in a pass, before the first layer that needs them."""
        if rope not in self._rotations:
            self._rotations[rope] = out = row_buffer(self._max_rows, 2 * len(rope.frequencies))
            self._program.rotations(torch.tensor(rope.frequencies, dtype=out.dtype, device=out.device), rope.scale, out)
        return self._rotations[rope]

    def _buffer(self, use: str, width: int | None = None) -> Tensor:
        """All layers share one buffer for each use."""
        key = use, width or self._spec.hidden
        if key not in self._buffers:
            self._buffers[key] = row_buffer(self._max_rows, key[1])
        return self._buffers[key]
