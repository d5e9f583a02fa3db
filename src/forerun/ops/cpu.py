"""The native backend. Its buffers are NumPy's arrays, and it needs no PyTorch."""

import itertools
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.ops.arrays import Array, HostArray, aligned_empty, to_float32, to_numpy
from forerun.ops.base import (
    PAGE_SLOTS,
    Activation,
    Backend,
    Experts,
    KVShape,
    KVStore,
    Matrix,
    Program,
    Ranking,
    RecurrentState,
    Span,
    StateShape,
)
from forerun.ops.formats import GROUP, BlockTensor, KVFormat, QuantizedTensor, Weight, WeightFormat, codebook, to_blocks
from forerun.sampling import SamplingRule
from forerun.sampling.rng import Distribution
from forerun.utils import forks

assert PAGE_SLOTS == _native.PAGE_SLOTS

_STRIP_ROWS = 2048  # GGUF's blocks are expanded to floats this many rows at a time


def _raw(weights: HostArray) -> NDArray[np.uint8]:
    return np.ascontiguousarray(weights).view(np.uint8)


def stack_of(parts: Sequence[_native.Matrix]) -> Matrix:
    return parts[0] if len(parts) == 1 else _native.MatrixStack(parts)


def parts_of(matrix: Matrix) -> list[_native.Matrix]:
    """Each has one format."""
    return matrix.parts if isinstance(matrix, _native.MatrixStack) else [matrix]


def is_compressed(matrix: Matrix) -> bool:
    return isinstance(matrix, _native.Matrix) and matrix.format == _native.Format.int16_compressed


class CpuProgram(Program):
    def __init__(self, device: _native.Device, pass_guard: forks.Guard) -> None:
        self._program, self._pass_guard = _native.Program(device), pass_guard
        self._calls: list[Callable[[], None]] = []

    @property
    def experts_read(self) -> int:
        return self._program.experts_read

    def buffer(self, rows: int, width: int) -> HostArray:
        return aligned_empty(rows, width)

    def embed(self, table: Matrix, out: Array, scale: float = 1.0) -> None:
        self._program.embed(table, out, scale)

    def embed_images(self, out: Array, part: int = 0) -> None:
        self._program.embed_images(out, part)

    def embed_positions(self, table: Matrix, out: Array) -> None:
        self._program.embed_positions(table, out)

    def linear(
        self, x: Array, weights: Matrix, out: Array, bias: HostArray | None = None, accumulate: bool = False
    ) -> None:
        self._program.linear(x, weights, out, bias, accumulate)

    def linear_heads(self, x: Array, weights: Sequence[Matrix], out: Array) -> None:
        self._program.linear_heads(x, weights, out)

    def rms_norm(self, x: Array, weight: HostArray, eps: float, out: Array) -> None:
        self._program.rms_norm(x, weight, eps, out)

    def layer_norm(self, x: Array, weight: HostArray, bias: HostArray, eps: float, out: Array) -> None:
        self._program.layer_norm(x, weight, bias, eps, out)

    def norm_heads(self, x: Array, weights: HostArray, eps: float) -> None:
        self._program.norm_heads(x, weights, eps)

    def rotations(
        self, frequencies: HostArray, scale: float, out: Array, offset: int = 0, axes: Sequence[int] = ()
    ) -> None:
        self._program.rotations(frequencies, scale, out, offset, axes)

    def scale_by_position(self, x: Array, beta: float, period: int) -> None:
        self._program.scale_by_position(x, beta, period)

    def rope(self, x: Array, rotations: Array, heads: int, dim: int) -> None:
        self._program.rope(x, rotations, heads, dim)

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
        self._program.attention(qkv, cast(_native.KVStore, store), layer, scale, out, window, soft_cap, causal, sinks)

    def cache_kv(self, x: Array, store: KVStore, layer: int) -> None:
        self._program.cache_kv(x, cast(_native.KVStore, store), layer)

    def convolve(self, x: Array, kernel: HostArray, shifts: Array, block: int, out: Array) -> None:
        self._program.convolve(x, kernel, shifts, block, out)

    def short_conv(self, x: Array, weights: HostArray, shape: StateShape, layer: int, out: Array) -> None:
        self._program.short_conv(x, weights, shape, layer, out)

    def delta_rule(
        self, qkv: Array, gates: Array, constants: HostArray, shape: StateShape, layer: int, out: Array
    ) -> None:
        self._program.delta_rule(qkv, gates, constants, shape, layer, out)

    def gate(self, gate_and_up: Array, activation: Activation, out: Array) -> None:
        self._program.gate(gate_and_up, _native.Activation[activation], out)

    def activate(self, x: Array, activation: Activation, out: Array) -> None:
        self._program.activate(x, _native.Activation[activation], out)

    def mix_experts(self, x: Array, router_logits: Array, experts: Experts, out: Array) -> None:
        first, second, routing, activation, *vectors = experts
        self._program.mix_experts(
            x, router_logits, out, first, second, routing, _native.Activation[activation], *vectors
        )

    def soft_cap(self, x: Array, cap: float) -> None:
        self._program.soft_cap(x, cap)

    def clamp(self, x: Array, low: float, high: float, out: Array) -> None:
        self._program.clamp(x, low, high, out)

    def add(self, x: Array, out: Array, scale: float = 1.0) -> None:
        self._program.add(x, out, scale)

    def scale(self, x: Array, factor: float) -> None:
        self._program.scale(x, factor)

    def multiply(self, x: Array, out: Array) -> None:
        self._program.multiply(x, out)

    def copy(self, x: Array, out: Array, first: int = 0) -> None:
        self._program.copy(x, out, first)

    def select_outputs(self, x: Array, out: Array) -> None:
        self._program.select_outputs(x, out)

    def call(self, function: Callable[[], None]) -> None:
        self._program.pause()
        self._calls.append(function)

    def run(self, spans: Sequence[Span]) -> None:
        if not self._calls:
            self._program.run(spans)
            return
        with self._pass_guard.lock:  # such passes share the buffers of offloaded layers
            self._program.run(spans, lambda pause: self._calls[pause]())


class CpuBackend(Backend):
    exact = discards = has_integer_kv = multiplies_gguf = exposes_bytes = can_offload = reads_images = True

    def __init__(self, instruction_set: str, threads: int) -> None:
        self.name = f"cpu:{instruction_set}"
        self.threads = threads
        self.has_int16, self.prefers_int16 = instruction_set != "portable", instruction_set.startswith("avx")
        self._device, self._pass_guard = _native.Device(instruction_set, threads), forks.Guard()

    def matrix(self, parts: Sequence[Weight], kind: WeightFormat | None = None) -> Matrix:
        if kind and kind.is_gguf and parts[0].shape[1] % kind.block.weights:
            kind = WeightFormat.INT8  # which pads its last group
        if not any(isinstance(part, BlockTensor) for part in parts):
            return self._one_format(parts, kind)
        runs = itertools.groupby((self.quantize(part, kind) for part in parts), WeightFormat.of)
        return stack_of([self._one_format(list(run), None) for _, run in runs])

    def int16_matrix(self, parts: Sequence[HostArray], compress: bool) -> Matrix:
        sources = [(_raw(part), _native.Format[WeightFormat.of(part)]) for part in parts]
        compress = compress and all(self._device.can_compress(*source) for source in sources)
        kind = _native.Format.int16_compressed if compress else _native.Format.int16
        matrix, first = _native.Matrix(self._device, kind, sum(map(len, parts)), parts[0].shape[1]), 0
        for rows, stored in sources:
            matrix.fill(first, rows, stored)
            first += len(rows)
        return matrix

    def _one_format(self, parts: Sequence[Weight], kind: WeightFormat | None) -> _native.Matrix:
        formats = {WeightFormat.of(part) for part in parts}
        stored = next((one for one in formats if one.is_quantized), None)
        kind = stored or kind or (next(iter(formats)) if len(formats) == 1 else WeightFormat.FLOAT32)
        outputs, inputs, native = sum(part.shape[0] for part in parts), parts[0].shape[1], _native.Format[kind]
        matrix, first = _native.Matrix(self._device, native, outputs, inputs), 0
        for part in parts:
            if isinstance(rows := self.quantize(part, kind), QuantizedTensor):
                matrix.fill_codes(first, rows.codes, rows.scales, rows.zeros)
            elif isinstance(rows, BlockTensor):
                matrix.fill_blocks(first, _raw(rows.blocks), native, codebook(kind))
            else:  # float32 holds either half type exactly
                matrix.fill(first, _raw(rows if WeightFormat.of(rows) == kind else to_float32(rows)), native)
            first += part.shape[0]
        return matrix

    def packed_matrix(self, kind: WeightFormat, outputs: int, inputs: int, packed: NDArray[np.uint8]) -> Matrix:
        """On the very bytes that such a matrix gave as its `packed`."""
        return _native.Matrix(self._device, _native.Format[kind], outputs, inputs, packed)

    def quantize(self, weights: Weight, kind: WeightFormat | None) -> Weight:
        """The one quantiser, which the other backends use too. GGUF's blocks stay, unless `kind` is smaller."""
        if kind is None or not kind.is_quantized or isinstance(weights, QuantizedTensor):
            return weights
        if isinstance(weights, BlockTensor) and weights.format.bytes_per_weight <= kind.bytes_per_weight:
            return weights
        outputs, inputs = weights.shape
        if kind.is_gguf:
            strips = (weights[first : first + _STRIP_ROWS] for first in range(0, outputs, _STRIP_ROWS))
            return BlockTensor(kind, np.concatenate([to_blocks(to_float32(rows), kind) for rows in strips]))
        groups = -(-inputs // GROUP)
        codes, zeros = np.empty((outputs, groups * GROUP), np.uint8), np.empty((outputs, groups), np.uint8)
        scales = np.empty((outputs, groups), np.float32)
        for first in range(0, outputs, _STRIP_ROWS):
            rows = weights[strip := slice(first, first + _STRIP_ROWS)]
            formats = _native.Format[WeightFormat.of(rows)], _native.Format[kind]
            self._device.quantise(_raw(rows), *formats, codes[strip], scales[strip], zeros[strip])
        return QuantizedTensor(kind, inputs, codes, scales, zeros)

    def asarray(self, array: Array) -> HostArray:
        return to_numpy(array)

    def kv_format(self, name: str) -> KVFormat:
        return KVFormat.INT16 if name in ("auto", KVFormat.FLOAT16) else KVFormat(name)

    def kv_page_bytes(self, shape: KVShape) -> int:
        return _native.KVStore.page_bytes(_native.KVFormat[shape.dtype], shape.layers, shape.heads, shape.dim)

    def kv_store(self, shape: KVShape, pages: int) -> KVStore:
        return _native.KVStore(self._device, _native.KVFormat[shape.dtype], pages, shape.layers, shape.heads, shape.dim)

    def recurrent_state(self, shape: StateShape) -> RecurrentState:
        return _native.RecurrentState(self._device, shape)

    def program(self) -> CpuProgram:
        return CpuProgram(self._device, self._pass_guard)

    def rank(self, logits: Array, rule: SamplingRule, count: int) -> Ranking:
        return Ranking(*self._device.rank(logits, rule, count))

    def rank_among(self, logits: Array, tokens: HostArray, rules: Sequence[SamplingRule], count: int) -> list[Ranking]:
        return [Ranking(*self._device.rank(row, rule, count, tokens)) for row, rule in zip(logits, rules, strict=True)]

    def distribution(self, logits: Array, rule: SamplingRule) -> Distribution | None:
        weights = np.empty(len(logits), np.float32)
        if not self._device.weigh(logits, rule, weights):
            return None
        chances = weights.astype(np.float64)
        chances /= chances.sum()
        return chances

    def noise(self, rule: SamplingRule, tokens: Sequence[int]) -> list[float]:
        return self._device.noise(rule.key, rule.position, tokens)

    def log_probabilities(self, logits: Array, token: int, count: int) -> tuple[float, Ranking]:
        value, best = self._device.log_probabilities(logits, token, count)
        return value, Ranking(*best)
