"""Every operator in plain PyTorch: the `torch` backend, and what the native kernels are tested against.

PyTorch rounds differently as the batch changes, so this backend is not exact.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from forerun import _native
from forerun.dice import Distribution
from forerun.ops import reference_sampling
from forerun.ops.base import PAGE_SLOTS, Activation, Experts, KVShape, KVStore, Matrix, Ranking, Span
from forerun.ops.threads import torch_threads
from forerun.sampling import Rule
from forerun.tree import ROOT


def _round_to_int8(x: Tensor, bfloat16_scales: bool) -> Tensor:
    """x as it reads back from int8 groups, each scaled to its largest magnitude."""
    width = x.shape[1]
    groups = functional.pad(x.float(), (0, -width % _native.QUANT_GROUP)).reshape(len(x), -1, _native.QUANT_GROUP)
    scales = groups.abs().amax(-1, keepdim=True) / 127
    if bfloat16_scales:  # rounded up
        scales = ((scales.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
    return ((groups * torch.where(scales > 1e-30, scales.reciprocal(), 0)).round() * scales).flatten(1)[:, :width]


@dataclass
class _Matrix:
    weights: Tensor
    int8: bool

    def times(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        inputs = _round_to_int8(x, bfloat16_scales=False) if self.int8 else x
        return functional.linear(inputs, self.weights.float(), bias)


def _activated(x: Tensor, activation: Activation) -> Tensor:
    return functional.silu(x) if activation == "silu" else functional.gelu(x, approximate="tanh")


def _gated(gate_and_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_and_up.chunk(2, 1)
    return _activated(gate, activation) * up


class _Store:
    def __init__(self, shape: KVShape, pages: int) -> None:
        self.shape = shape
        self.slots = torch.empty(pages * PAGE_SLOTS, shape.layers, 2, shape.heads, shape.dim, dtype=shape.dtype)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self.slots[target] = self.slots[source]


class _Batch:
    def __init__(self, spans: Sequence[Span]) -> None:
        self.tokens = torch.tensor([token for span in spans for token in span.tokens])
        self.sights: list[tuple[slice, Tensor, Tensor]] = []  # a span's rows, its pool slots, what each row sees
        outputs: list[int] = []
        first_row = 0
        for span in spans:
            rows = slice(first_row, first_row + len(span.tokens))
            slots = torch.arange(span.start + len(span.tokens))
            trunk = len(slots) - len(span.parents)
            visible = (slots <= slots[span.start :, None]) & (slots < trunk)
            for slot in range(max(trunk, span.start), len(slots)):
                node = slot - trunk
                while node != ROOT:
                    visible[slot - span.start, trunk + node] = True
                    node = span.parents[node]
            pool_slots = torch.tensor(span.pages)[slots // PAGE_SLOTS] * PAGE_SLOTS + slots % PAGE_SLOTS
            self.sights.append((rows, pool_slots, visible))
            outputs += range(rows.stop - span.outputs, rows.stop)
            first_row = rows.stop
        self.positions = torch.cat([visible.sum(1) - 1 for _, _, visible in self.sights])
        self.outputs = torch.tensor(outputs, dtype=torch.long)


class TorchProgram:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._selected = False
        # Each computes the first `rows` rows of its output.
        self._operators: list[tuple[Tensor, Callable[[_Batch, int], Tensor], bool]] = []

    def _record(self, out: Tensor, compute: Callable[[_Batch, int], Tensor]) -> None:
        self._operators.append((out, compute, self._selected))

    def embed(self, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        self._record(out, lambda batch, _: table.weights[batch.tokens].float() * scale)

    def embed_positions(self, table: Matrix, out: Tensor) -> None:
        self._record(out, lambda batch, _: table.weights[batch.positions.clamp(max=len(table.weights) - 1)])

    def linear(
        self, x: Tensor, weights: Matrix, out: Tensor, bias: Tensor | None = None, accumulate: bool = False
    ) -> None:
        def compute(_: _Batch, rows: int) -> Tensor:
            product: Tensor = weights.times(x[:rows], bias)
            return out[:rows] + product if accumulate else product

        self._record(out, compute)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        self._record(out, lambda _, rows: functional.rms_norm(x[:rows], list(weight.shape), weight, eps))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
        self._record(out, lambda _, rows: functional.layer_norm(x[:rows], list(weight.shape), weight, bias, eps))

    def norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> None:
        heads = torch.unflatten(x[:, : weights.numel()], 1, weights.shape)
        self._record(heads, lambda _, rows: functional.rms_norm(heads[:rows], [weights.shape[1]], None, eps) * weights)

    def rotations(self, frequencies: Tensor, scale: float, out: Tensor) -> None:
        def compute(batch: _Batch, _: int) -> Tensor:
            angles = batch.positions[:, None].float() * frequencies
            return torch.cat([angles.cos(), angles.sin()], 1) * scale

        self._record(out, compute)

    def rope(self, x: Tensor, rotations: Tensor, heads: int, dim: int) -> None:
        turned = torch.unflatten(x[:, : heads * dim], 1, (heads, dim))[..., : rotations.shape[1]]

        def compute(_: _Batch, rows: int) -> Tensor:
            a, b = turned[:rows].chunk(2, -1)
            cosine, sine = rotations[:rows, None].chunk(2, -1)
            return torch.cat([a * cosine - b * sine, b * cosine + a * sine], -1)

        self._record(turned, compute)

    def attention(
        self, qkv: Tensor, store: KVStore, layer: int, scale: float, out: Tensor, window: int = 0, soft_cap: float = 0.0
    ) -> None:
        assert isinstance(store, _Store)
        _, heads, dim, dtype = store.shape
        cache, width = store.slots[:, layer], out.shape[1]

        def attend(rows: slice, slots: Tensor, visible: Tensor) -> Tensor:
            cache[slots[-len(visible) :]] = qkv[rows, width:].reshape(-1, 2, heads, dim).to(dtype)
            keys, values = cache[slots].float().permute(1, 2, 0, 3)  # [head, slot, dim]
            queries = qkv[rows, :width].reshape(len(visible), heads, -1, dim)
            scores = torch.einsum("rhgd,hsd->hgrs", queries, keys) * scale
            if soft_cap:
                scores = (scores / soft_cap).tanh() * soft_cap
            if window:
                visible = visible & (visible.flip(1).cumsum(1).flip(1) <= window)
            weights = scores.masked_fill(~visible, -math.inf).softmax(-1)
            return torch.einsum("hgrs,hsd->rhgd", weights, values).flatten(1)

        self._record(out, lambda batch, _: torch.cat([attend(*sight) for sight in batch.sights]))

    def gate(self, gate_and_up: Tensor, activation: Activation, out: Tensor) -> None:
        self._record(out, lambda _, rows: _gated(gate_and_up[:rows], activation))

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        self._record(out, lambda _, rows: _activated(x[:rows], activation))

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts, out: Tensor) -> None:
        def compute(_: _Batch, rows: int) -> Tensor:
            weights, choices = router_logits[:rows].softmax(1).topk(experts.chosen)
            if experts.normalise:
                weights = weights / weights.sum(1, keepdim=True)
            total = out[:rows].clone()
            for expert in sorted(set(choices.flatten().tolist())):
                visitors, places = torch.where(choices == expert)
                inner = _gated(experts.gate_and_up[expert].times(x[visitors]), experts.activation)
                total[visitors] += experts.down[expert].times(inner) * weights[visitors, places, None]
            return total

        self._record(out, compute)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._record(x, lambda _, rows: (x[:rows] / cap).tanh() * cap)

    def add(self, x: Tensor, out: Tensor) -> None:
        self._record(out, lambda _, rows: out[:rows] + x[:rows])

    def copy(self, x: Tensor, out: Tensor, first: int = 0) -> None:
        self._record(out, lambda _, rows: x[:rows, first : first + out.shape[1]])

    def select_outputs(self, x: Tensor, out: Tensor) -> None:
        self._selected = True
        self._record(out, lambda batch, _: x[batch.outputs])

    def run(self, spans: Sequence[Span]) -> None:
        with torch_threads(self._threads):
            batch = _Batch(spans)
            for out, compute, on_outputs in self._operators:
                if rows := len(batch.outputs if on_outputs else batch.tokens):
                    out[:rows] = compute(batch, rows)


class TorchBackend:
    name = "torch"
    exact = False

    def __init__(self, threads: int) -> None:
        self.threads = threads

    def matrix(self, parts: Sequence[Tensor], int8: bool = False) -> Matrix:
        weights = torch.cat(list(parts))
        return _Matrix(_round_to_int8(weights, bfloat16_scales=True) if int8 else weights, int8)

    def kv_page_bytes(self, shape: KVShape) -> int:
        return PAGE_SLOTS * shape.layers * 2 * shape.heads * shape.dim * shape.dtype.itemsize

    def kv_store(self, shape: KVShape, pages: int) -> KVStore:
        return _Store(shape, pages)

    def program(self) -> TorchProgram:
        return TorchProgram(self.threads)

    def rank(self, logits: Tensor, rule: Rule, count: int) -> Ranking:
        return reference_sampling.top(reference_sampling.scores(logits, rule), count)

    def distribution(self, logits: Tensor, rule: Rule) -> Distribution | None:
        kept = reference_sampling.filtered(logits, rule).double()
        return ((kept - kept.max()) / rule.temperature).softmax(0).numpy() if kept.max().isfinite() else None

    def noise(self, rule: Rule, tokens: Sequence[int]) -> list[float]:
        return reference_sampling.gumbel(rule.key, rule.position, torch.tensor(tokens, dtype=torch.long)).tolist()

    def log_probabilities(self, logits: Tensor, token: int, count: int) -> tuple[float, Ranking]:
        values = logits.log_softmax(0)
        return values[token].item(), reference_sampling.top(values, count)
