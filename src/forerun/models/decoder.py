"""The one decoder. Its forward pass is recorded once as a program of operators, and then replayed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.cache import KVBudget, KVCache
from forerun.errors import DrafterError
from forerun.models.checkpoint import Checkpoint
from forerun.models.weights import load_weights
from forerun.ops import Backend, Span


class Tap(NamedTuple):
    """A hidden state of the target: what enters `layer`, or with the count of layers, what leaves the last."""

    layer: int
    normed: bool = False  # passed through the model's final norm


class Decoder:
    """A model's weights on a backend. Any number of caches and passes can share them."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend, int8: bool = False) -> None:
        self.checkpoint = checkpoint
        self.spec = checkpoint.spec
        self.backend = backend
        self.weights = load_weights(checkpoint, backend, int8)

    def new_cache(self, budget: KVBudget) -> KVCache:
        return KVCache(self.backend, self.spec.layers, self.spec.kv_heads, self.spec.head_dim, budget)


class ForwardPass:
    """A decoder bound to a cache and to buffers. What a run returns is valid until the next run.

    With `layers`, only that range runs. A range that stops early still ends in the final norm and the
    head, and one that starts late is given the states that enter it.
    """

    def __init__(
        self, decoder: Decoder, cache: KVCache, max_rows: int, taps: Iterable[Tap] = (), layers: range | None = None
    ) -> None:
        spec, weights = decoder.spec, decoder.weights
        layers = range(spec.layers) if layers is None else layers
        if not (0 <= layers.start <= layers.stop <= spec.layers and layers.step == 1):
            raise DrafterError(f"{layers} is not a run of the model's {spec.layers} layers")

        def buffer(width: int) -> Tensor:
            return torch.empty(max_rows, width, dtype=torch.float32, device="cpu")  # rows take memory once used

        self.max_rows = max_rows
        self.taps = {tap: buffer(spec.hidden) for tap in taps}  # a row for each row of the pass
        for tap in self.taps:
            if not layers.start <= tap.layer <= layers.stop:
                raise DrafterError(
                    f"there is no state to tap at layer {tap.layer}, only {layers.start} to {layers.stop}"
                )
        self._needs_states = layers.start > 0
        self._states = x = buffer(spec.hidden)
        self._logits = buffer(spec.vocabulary)
        self._program = program = decoder.backend.program()
        normed, rotations = buffer(spec.hidden), buffer(spec.head_dim)
        qkv, attended = buffer((spec.heads + 2 * spec.kv_heads) * spec.head_dim), buffer(spec.heads * spec.head_dim)
        gate_and_up, gated = buffer(2 * spec.intermediate), buffer(spec.intermediate)

        def record_taps(number: int) -> None:
            if Tap(number) in self.taps:
                program.copy(x, self.taps[Tap(number)])
            if Tap(number, normed=True) in self.taps:
                program.rms_norm(x, weights.final_norm, spec.norm_eps, self.taps[Tap(number, normed=True)])

        if not self._needs_states:
            program.embed(weights.embedding, x)
        program.rotations(
            torch.tensor(spec.rope_frequencies, dtype=x.dtype, device=x.device), spec.rope_scale, rotations
        )
        for number in layers:
            layer = weights.layers[number]
            record_taps(number)
            program.rms_norm(x, layer.attention_norm, spec.norm_eps, normed)
            program.linear(normed, layer.qkv.matrix, qkv, layer.qkv.bias)
            program.rope(qkv, rotations, spec.heads + spec.kv_heads)
            program.attention(qkv, cache.store, number, spec.head_dim**-0.5, attended)
            program.linear(attended, layer.attention_out.matrix, x, layer.attention_out.bias, accumulate=True)
            program.rms_norm(x, layer.mlp_norm, spec.norm_eps, normed)
            program.linear(normed, layer.gate_and_up.matrix, gate_and_up, layer.gate_and_up.bias)
            program.gate(gate_and_up, spec.activation, gated)
            program.linear(gated, layer.down.matrix, x, layer.down.bias, accumulate=True)
        record_taps(layers.stop)
        program.select_outputs(x, normed)
        program.rms_norm(normed, weights.final_norm, spec.norm_eps, normed)
        program.linear(normed, weights.head, self._logits)

    def run(self, spans: Sequence[Span], states: Tensor | None = None) -> Tensor:
        """Returns the logits [outputs, vocabulary] of the rows that asked for them."""
        if self._needs_states != (states is not None):
            raise DrafterError("a pass takes states if, and only if, it starts after the first layer")
        if states is not None:
            self._states[: sum(len(span.tokens) for span in spans)] = states
        self._program.run(spans)
        return self._logits[: sum(span.outputs for span in spans)]
