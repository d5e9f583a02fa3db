"""DFlash's layers. The target's states enter each layer as keys and values, and a block of mask tokens reads them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forerun.cache import KVCache
from forerun.draft import DrafterContext
from forerun.drafters.block.layouts import Layout
from forerun.drafters.heads.base import Recording
from forerun.drafters.heads.files import HeadFiles
from forerun.errors import DrafterError
from forerun.loader.checkpoint import Tensors
from forerun.models.layers import Layer, cache_layout
from forerun.models.mixers import Attention
from forerun.models.recorder import Recorder
from forerun.models.weight_loader import Linear, Norm, WeightLoader
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Matrix, Program, Span
from forerun.ops.arrays import Array, HostArray, take_rows, to_float32


class _Convolution(NamedTuple):
    """DFlash 2 has one before and one after each attention and MLP. Each field has an item for each of the two."""

    kernels: HostArray  # [2, taps, hidden]
    projections: list[Matrix]  # from the normed input to a shift for each tap and group of channels
    shifts: int


class _BlockRecorder(Recorder):
    convolution: _Convolution | None = None  # of the sublayer that is recorded next
    block = 0

    def enter(self, norm: Norm | None) -> Array:
        x = super().enter(norm)
        if self.convolution is None:
            return x
        shifts = [self.buffer(f"shifts {side}", self.convolution.shifts) for side in range(2)]
        for matrix, out in zip(self.convolution.projections, shifts, strict=True):
            self.program.linear(x, matrix, out)
        self.program.convolve(x, self.convolution.kernels[0], shifts[0], self.block, out := self.buffer("convolved"))
        return out

    def residual(self, x: Array, linear: Linear, norm: Norm | None) -> None:
        if self.convolution is None:
            super().residual(x, linear, norm)
            return
        shifts, out = self.buffer("shifts 1", self.convolution.shifts), self.buffer("convolved")
        self.program.linear(x, linear.matrix, self.normed, linear.bias)
        self.program.convolve(self.normed, self.convolution.kernels[1], shifts, self.block, out)
        self.program.add(out, self.states)


class _Deinterleaved(Tensors):
    """Reorders queries and keys that RoPE turns in neighbouring pairs, so that it can turn the two halves."""

    def __init__(self, files: HeadFiles, dim: int) -> None:
        self._files, self._order = files, np.r_[0:dim:2, 1:dim:2]

    def has(self, name: str) -> bool:
        return self._files.has(name)

    def tensor(self, name: str, *shape: int) -> HostArray:
        tensor = self._files.tensor(name, *shape)
        if not any(f"self_attn.{part}_" in name for part in "qk"):
            return tensor
        return tensor.reshape(-1, len(self._order), *shape[1:])[:, self._order].reshape(shape)


class Backbone:
    """As a `Stage`, it reads the target's states into its cache."""

    def __init__(self, files: HeadFiles, layout: Layout, context: DrafterContext, plan: WeightPlan) -> None:
        target, spec = context.target, layout.spec
        self._layout, self._backend = layout, target.backend
        is_neox = files.setting("rope_is_neox_style", True, layout.options)
        tensors = files if is_neox else _Deinterleaved(files, spec.head_dim)
        modules, keys = WeightLoader(tensors, spec, plan), spec.kv_heads * spec.head_dim
        layers = [modules.under(f"layers.{number}.") for number in range(spec.layers)]
        self._layers = [Layer(layer, number) for number, layer in enumerate(layers)]
        self._injections = [
            layer.linear(spec.names.qkv[1:], [keys] * 2, spec.hidden, spec.qkv_bias) for layer in layers
        ]
        self._convolutions = [
            [_convolution(files, one.under(name)) for name in ("attention_conv.", "mlp_conv.")] for one in layers
        ]
        self._fc = modules.linear(["fc"], [spec.hidden], len(layout.taps) * target.spec.hidden, has_bias=False)
        self._hidden_norm, self._norm = (modules.norm(name, spec.hidden) for name in ("hidden_norm", "norm"))
        self._embedding = files.embedding_for(target, spec.hidden)
        self._embedding_scale = np.float32(layout.options.get("input_embedding_scale") or 1)
        self.cache = KVCache(target.backend, cache_layout(spec), context.kv, "drafter")
        self._read, self._block = (Recording(target.backend, one) for one in (self._record_reading, self._record_block))

    def run(self, spans: Sequence[Span], states: Array) -> Array:
        return self._read(states, spans)

    def run_blocks(self, spans: Sequence[Span]) -> Array:
        """The final state of each row. Their keys stand after the text, until that overwrites them."""
        embedded = to_float32(take_rows(self._embedding, [token for span in spans for token in span.tokens]))
        return self._block(self._backend.asarray(embedded * self._embedding_scale), spans)

    def _record_reading(self, program: Program, x: Array) -> Array:
        spec = self._layout.spec
        recorder = Recorder(spec, program, self.cache, len(x))
        program.linear(x, self._fc.matrix, recorder.states)
        features = recorder.norm(recorder.states, self._hidden_norm, recorder.normed)
        both = recorder.buffer("keys and values", 2 * spec.kv_heads * spec.head_dim)
        for number, (layer, injection) in enumerate(zip(self._layers, self._injections, strict=True)):
            rope = spec.each_layer[number].rope
            assert rope
            assert isinstance(layer.mixer, Attention)
            assert layer.mixer.head_norms is not None
            program.linear(features, injection.matrix, both, injection.bias)
            program.norm_heads(both, layer.mixer.head_norms[spec.heads :], spec.norm_eps)
            program.rope(both, recorder.rotations(rope), spec.kv_heads, spec.head_dim)
            program.cache_kv(both, *self.cache.stores.of(number))
        return features

    def _record_block(self, program: Program, x: Array) -> Array:
        recorder = _BlockRecorder(self._layout.spec, program, self.cache, len(x))
        recorder.block = self._layout.block
        program.copy(x, recorder.states)
        for layer, convolutions in zip(self._layers, self._convolutions, strict=True):
            recorder.convolution = convolutions[0]
            layer.record_mixer(recorder)
            recorder.convolution = convolutions[1]
            layer.record_mlp(recorder)
        return recorder.norm(recorder.states, self._norm, recorder.normed)


def _convolution(files: HeadFiles, modules: WeightLoader) -> _Convolution | None:
    if not files.has(f"{modules.prefix}base_kernel"):
        return None
    hidden, taps = modules.spec.hidden, files.shape(f"{modules.prefix}base_kernel")[1]
    shifts = files.shape(f"{modules.prefix}kernel_projection.weight")[0] // 2
    if not shifts or shifts % taps or taps * hidden % shifts:
        raise DrafterError(f"in {files.name}, {modules.prefix}kernel_projection does not fit {taps} taps of {hidden}")
    sides = np.split(modules.tensor("kernel_projection.weight", 2 * shifts, hidden), 2)
    kernels = to_float32(modules.tensor("base_kernel", 2, taps, hidden))
    return _Convolution(kernels, [modules.plan.matrix([side]) for side in sides], shifts)
