"""The native backend. It runs no PyTorch operator in a pass, so PyTorch's threads stay asleep."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun import _native
from forerun.errors import Quantize
from forerun.ops.base import (
    HOST,
    PAGE_SLOTS,
    Activation,
    Backend,
    Experts,
    KVShape,
    KVStore,
    Matrix,
    Program,
    Ranking,
    Span,
)
from forerun.ops.formats import GROUP, QuantizedTensor
from forerun.sampling import SamplingRule
from forerun.sampling.rng import Distribution

assert PAGE_SLOTS == _native.PAGE_SLOTS

_FORMATS = {
    torch.bfloat16: _native.Format.bfloat16,
    torch.float16: _native.Format.float16,
    torch.float32: _native.Format.float32,
}


def _raw(weights: Tensor) -> NDArray[np.uint8]:
    return weights.contiguous().view(torch.uint8).numpy()


class CpuProgram(Program):
    device = HOST

    def __init__(self, device: _native.Device) -> None:
        self._program = _native.Program(device)

    def embed(self, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        self._program.embed(table, out.numpy(), scale)

    def embed_positions(self, table: Matrix, out: Tensor) -> None:
        self._program.embed_positions(table, out.numpy())

    def linear(
        self, x: Tensor, weights: Matrix, out: Tensor, bias: Tensor | None = None, accumulate: bool = False
    ) -> None:
        self._program.linear(x.numpy(), weights, out.numpy(), None if bias is None else bias.numpy(), accumulate)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        self._program.rms_norm(x.numpy(), weight.numpy(), eps, out.numpy())

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
        self._program.layer_norm(x.numpy(), weight.numpy(), bias.numpy(), eps, out.numpy())

    def norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> None:
        self._program.norm_heads(x.numpy(), weights.numpy(), eps)

    def rotations(self, frequencies: Tensor, scale: float, out: Tensor) -> None:
        self._program.rotations(frequencies.numpy(), scale, out.numpy())

    def rope(self, x: Tensor, rotations: Tensor, heads: int, dim: int) -> None:
        self._program.rope(x.numpy(), rotations.numpy(), heads, dim)

    def attention(
        self, qkv: Tensor, store: KVStore, layer: int, scale: float, out: Tensor, window: int = 0, soft_cap: float = 0.0
    ) -> None:
        self._program.attention(qkv.numpy(), cast(_native.KVStore, store), layer, scale, out.numpy(), window, soft_cap)

    def gate(self, gate_and_up: Tensor, activation: Activation, out: Tensor) -> None:
        self._program.gate(gate_and_up.numpy(), _native.Activation[activation], out.numpy())

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        self._program.activate(x.numpy(), _native.Activation[activation], out.numpy())

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts, out: Tensor) -> None:
        fields = (*experts[:-1], _native.Activation[experts.activation])
        self._program.mix_experts(x.numpy(), router_logits.numpy(), fields, out.numpy())

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._program.soft_cap(x.numpy(), cap)

    def add(self, x: Tensor, out: Tensor) -> None:
        self._program.add(x.numpy(), out.numpy())

    def copy(self, x: Tensor, out: Tensor, first: int = 0) -> None:
        self._program.copy(x.numpy(), out.numpy(), first)

    def select_outputs(self, x: Tensor, out: Tensor) -> None:
        self._program.select_outputs(x.numpy(), out.numpy())

    def run(self, spans: Sequence[Span]) -> None:
        self._program.run(spans)


class CpuBackend(Backend):
    exact = True

    def __init__(self, instruction_set: str, threads: int) -> None:
        self.name = f"cpu:{instruction_set}"
        self.threads = threads
        self.rounds_to_bfloat16 = instruction_set == "avx512_bf16"
        self._device = _native.Device(instruction_set, threads)

    def matrix(self, parts: Sequence[Tensor | QuantizedTensor], quantize: Quantize | None = None) -> Matrix:
        types = {part.dtype for part in parts if isinstance(part, Tensor)}
        dtype = types.pop() if len(types) == 1 else torch.float32  # which holds either half type exactly
        kind = parts[0].kind if isinstance(parts[0], QuantizedTensor) else quantize
        outputs, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
        matrix = _native.Matrix(self._device, _native.Format[kind] if kind else _FORMATS[dtype], outputs, inputs)
        first = 0
        for part in parts:
            if isinstance(rows := self.quantised(part, kind), QuantizedTensor):
                matrix.fill_codes(first, rows.codes.numpy(), rows.scales.numpy(), rows.zeros.numpy())
            else:
                matrix.fill(first, _raw(rows.to(dtype)), _FORMATS[dtype])
            first += part.shape[0]
        return matrix

    def packed_matrix(self, kind: str, outputs: int, inputs: int, packed: NDArray[np.uint8]) -> Matrix:
        """On the very bytes that such a matrix gave as its `packed`."""
        return _native.Matrix(self._device, _native.Format[kind], outputs, inputs, packed)

    def quantised(self, weights: Tensor | QuantizedTensor, kind: Quantize | None) -> Tensor | QuantizedTensor:
        """The one quantiser, which the other backends use too."""
        if kind is None or isinstance(weights, QuantizedTensor):
            return weights
        outputs, inputs = weights.shape
        groups = -(-inputs // GROUP)
        codes, zeros = np.empty((outputs, groups * GROUP), np.uint8), np.empty((outputs, groups), np.uint8)
        scales = np.empty((outputs, groups), np.float32)
        self._device.quantise(_raw(weights), _FORMATS[weights.dtype], _native.Format[kind], codes, scales, zeros)
        return QuantizedTensor(kind, inputs, *map(torch.from_numpy, (codes, scales, zeros)))

    def kv_page_bytes(self, shape: KVShape) -> int:
        return _native.KVStore.page_bytes(_FORMATS[shape.dtype], shape.layers, shape.heads, shape.dim)

    def kv_store(self, shape: KVShape, pages: int) -> KVStore:
        return _native.KVStore(self._device, _FORMATS[shape.dtype], pages, shape.layers, shape.heads, shape.dim)

    def program(self) -> CpuProgram:
        return CpuProgram(self._device)

    def rank(self, logits: Tensor, rule: SamplingRule, count: int) -> Ranking:
        return Ranking(*self._device.rank(logits.numpy(), rule, count))

    def distribution(self, logits: Tensor, rule: SamplingRule) -> Distribution | None:
        weights = np.empty(len(logits), np.float32)
        if not self._device.weigh(logits.numpy(), rule, weights):
            return None
        chances = weights.astype(np.float64)
        chances /= chances.sum()
        return chances

    def noise(self, rule: SamplingRule, tokens: Sequence[int]) -> list[float]:
        return self._device.noise(rule.key, rule.position, tokens)

    def log_probabilities(self, logits: Tensor, token: int, count: int) -> tuple[float, Ranking]:
        value, best = self._device.log_probabilities(logits.numpy(), token, count)
        return value, Ranking(*best)
