import numpy as np

from forerun.loader.spec import LayerSpec
from forerun.models.mixers.channel_scales import PROBES, channel_scales, probes
from forerun.models.recorder import Recorder
from forerun.models.weight_loader import Linear, Norm, WeightLoader
from forerun.ops import Span
from forerun.ops.arrays import Array, HostArray
from forerun.ops.formats import Weight, take_outputs


class Attention:
    """Grouped-query attention. A row of its buffer has the queries, any keys and values of its own, and any gates."""

    def __init__(self, loader: WeightLoader, layer: LayerSpec, inputs: int) -> None:
        spec, names = loader.spec, loader.spec.names
        self._kv_heads = spec.kv_heads * (layer.kv_source is None)
        queries, keys = spec.heads * spec.head_dim, self._kv_heads * spec.head_dim
        sizes = [queries, keys, keys][: 1 if not keys else 2 if layer.keys_are_values else 3]
        modules = names.qkv[: len(sizes)]
        if names.head_gates:
            gates = next((name for name in names.head_gates if loader.has(f"{name}.weight")), names.head_gates[0])
            modules, sizes = (*modules, gates), [*sizes, spec.heads]
        self._qkv = (
            Linear(loader.matrix(names.qkv[0], lambda: _with_gates_last(loader, inputs)))
            if spec.attention_gate
            else loader.linear(modules, sizes, inputs, spec.qkv_bias)
        )
        self.head_norms = self._head_norms(loader) if names.head_norms else None  # [heads of any kind, dim]
        self._sinks = loader.vector(names.sinks, spec.heads) if names.sinks else None
        self.out = loader.linear([names.attention_out], [spec.hidden], queries, spec.attention_out_bias)
        self.matrices = [self._qkv.matrix]

    def channel_scales(self, loader: WeightLoader, layer: LayerSpec, norm: Norm | None) -> HostArray | None:
        """For its part of the KV cache, if it has one, and that may hold integers. `norm` comes before it."""
        spec, heads = loader.spec, self._kv_heads
        if not (heads and loader.backend.has_integer_kv):
            return None
        program, count = loader.backend.program(), spec.heads + heads * (1 if layer.keys_are_values else 2)
        out = program.buffer(PROBES, count * spec.head_dim + spec.gate_width)
        program.linear(probes(spec.hidden, norm), self._qkv.matrix, out, self._qkv.bias)
        if self.head_norms is not None:
            program.norm_heads(out, self.head_norms[:count], spec.norm_eps)
        program.run([Span([0] * PROBES, 0, [0])])
        vectors = out[:, : count * spec.head_dim].reshape(PROBES, count, spec.head_dim)
        queries, keys, values = np.split(vectors, [spec.heads, spec.heads + heads], 1)
        queries = queries.reshape(PROBES, heads, -1, spec.head_dim).swapaxes(1, 2).reshape(-1, heads, spec.head_dim)
        turned = 2 * len(layer.rope.frequencies) if layer.rope else 0
        return channel_scales(queries, keys, np.ones_like(keys) if layer.keys_are_values else values, turned)

    def record(self, recorder: Recorder, number: int, x: Array) -> Array:
        program, spec, layer = recorder.program, recorder.spec.of_layer(number), recorder.spec.each_layer[number]
        queries, keys = spec.heads * spec.head_dim, self._kv_heads * spec.head_dim
        qkv = whole = recorder.buffer("qkv", queries + 2 * keys + spec.gate_width)
        projected = whole[:, : queries + keys] if layer.keys_are_values else whole
        program.linear(x, self._qkv.matrix, projected, self._qkv.bias)
        if layer.keys_are_values and keys:
            program.copy(whole, whole[:, -keys:], queries)
        if spec.gate_width:
            qkv = whole[:, : -spec.gate_width]
        if self.head_norms is not None:
            program.norm_heads(qkv, self.head_norms, spec.norm_eps)
        if layer.rope:
            program.rope(qkv, recorder.rotations(layer.rope), spec.heads + self._kv_heads, spec.head_dim)
        if spec.query_scaling:
            program.scale_by_position(qkv[:, :queries], *spec.query_scaling)
        store, index = recorder.cache.stores.of(number if layer.kv_source is None else layer.kv_source)
        if (final := recorder.final_layers) and number == final.start:
            if keys:
                program.cache_kv(qkv, store, index)
            recorder.select_outputs(final[1:])
            program.select_outputs(whole, whole)
            qkv = whole[:, :queries]
        out, options = recorder.buffer("attended", queries), (layer.window, spec.attention_cap, layer.causal)
        program.attention(qkv, store, index, layer.attention_scale, out, *options, self._sinks)
        if spec.gate_width:
            program.activate(gates := whole[:, -spec.gate_width :], "sigmoid", gates)
            if spec.attention_gate:
                program.multiply(gates, out)
            else:
                for head, first in enumerate(range(0, queries, spec.head_dim)):
                    program.multiply(gates[:, head : head + 1], out[:, first : first + spec.head_dim])
        return out

    def _head_norms(self, loader: WeightLoader) -> HostArray:
        spec, (of_queries, of_keys) = loader.spec, loader.spec.names.head_norms
        rows = [loader.norm(of_queries, spec.head_dim).weight] * spec.heads
        if self._kv_heads:
            rows += [loader.norm(of_keys, spec.head_dim).weight] * self._kv_heads
        return np.stack(rows + [np.ones_like(rows[0])] * self._kv_heads * spec.value_norm)


def _with_gates_last(loader: WeightLoader, inputs: int) -> list[Weight]:
    spec, (of_queries, *others) = loader.spec, loader.spec.names.qkv
    both = loader.weight(of_queries, 2 * spec.heads * spec.head_dim, inputs)
    rows = np.arange(both.shape[0]).reshape(spec.heads, 2, spec.head_dim)
    queries, gates = (take_outputs(both, rows[:, part].ravel()) for part in range(2))
    return [queries, *(loader.weight(name, spec.kv_heads * spec.head_dim, inputs) for name in others), gates]
