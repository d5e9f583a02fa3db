"""Every operator in plain PyTorch: the `torch` backends, and what the kernels are tested against.

PyTorch rounds differently as the batch changes, so these backends are not exact.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forerun.errors import OptionError
from forerun.ops import reference_recurrent, reference_sampling
from forerun.ops.arrays import Array, HostArray, to_numpy, to_torch
from forerun.ops.base import (
    PAGE_SLOTS,
    Activation,
    Backend,
    Experts,
    ImageAttention,
    KVShape,
    KVStore,
    Matrix,
    Program,
    Ranking,
    RecurrentState,
    Routing,
    Span,
    StateShape,
)
from forerun.ops.cpu import CpuBackend
from forerun.ops.formats import GROUP, BlockTensor, KVFormat, Weight, WeightFormat
from forerun.ops.gpu import Gpu, upload
from forerun.ops.reference_recurrent import TensorState
from forerun.ops.tensors import TensorMatrix, TensorStore
from forerun.ops.threads import torch_threads
from forerun.sampling import SamplingRule
from forerun.sampling.rng import Distribution
from forerun.tree import ROOT

_DECODED_AT_ONCE = 2**23  # weights; few enough to fit in the share of a GPU's memory that loading leaves free


def _round_to_int8(x: Tensor, kind: WeightFormat) -> Tensor:
    """x as it reads back from int8 groups, each scaled to its largest magnitude."""
    width = x.shape[1]
    groups = functional.pad(x, (0, -width % GROUP)).reshape(len(x), -1, GROUP)
    limit = 127 - 15 if kind == WeightFormat.INT4 else 127  # csrc/kernels/winograd.h has the reason
    scales = groups.abs().amax(-1, keepdim=True) / limit
    return ((groups * torch.where(scales > 1e-30, scales.reciprocal(), 0)).round() * scales).flatten(1)[:, :width]


def _times(x: Tensor, matrix: TensorMatrix) -> Tensor:
    """Each device rounds the activations as its own kernels do."""
    if x.device.type == "cpu":
        return functional.linear(_round_to_int8(x, matrix.kind) if matrix.kind else x, matrix.dense().float())
    x, step = x.to(matrix.input_type), max(_DECODED_AT_ONCE // matrix.inputs, 1) if matrix.kind else matrix.outputs
    strips = (matrix.dense(slice(row, row + step)).to(x.dtype).T for row in range(0, matrix.outputs, step))
    widening: dict[str, Any] = {} if x.dtype == torch.float32 else {"out_dtype": torch.float32}
    parts = [torch.mm(x, strip, **widening) for strip in strips]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _activated(x: Tensor, activation: Activation) -> Tensor:
    if activation == "swiglu_oai":
        return x.clamp(max=7) * (1.702 * x.clamp(max=7)).sigmoid()
    if activation == "sigmoid":
        return x.sigmoid()
    if activation == "silu":
        return functional.silu(x)
    return functional.gelu(x, approximate="none" if activation == "gelu" else "tanh")


def _gated(gate_and_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_and_up.chunk(2, 1)
    return _activated(gate, activation) * (up.clamp(-7, 7) + 1 if activation == "swiglu_oai" else up)


def _route(logits: Tensor, routing: Routing, choice_bias: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the ids of each row's experts."""
    scores = logits.sigmoid() if routing.is_sigmoid else logits.softmax(1)
    groups = (scores + choice_bias).view(len(scores), routing.groups, -1)
    group_scores = groups.topk(min(2, groups.shape[2])).values.sum(2)
    kept = torch.zeros_like(group_scores).scatter(1, group_scores.topk(routing.chosen_groups).indices, 1)
    choices = torch.where(kept[..., None] > 0, groups, -math.inf).flatten(1).topk(routing.chosen).indices
    weights = scores.gather(1, choices)
    if routing.normalise:
        weights = weights / (weights.sum(1, keepdim=True) + routing.eps)
    return weights * routing.scale, choices


def _with_whole_images(span: Span, visible: Tensor, has_window: bool) -> Tensor:
    """`visible` is [the last rows of the span, slots]."""
    least = ImageAttention.WHOLE_IN_WINDOWS if has_window else ImageAttention.WHOLE_IN_ALL_LAYERS
    for start, embeddings, attention in span.images:
        slots = torch.arange(visible.shape[1])
        is_within = (slots >= start) & (slots < start + len(embeddings)) & (attention >= least)
        visible = visible | (is_within[-len(visible) :, None] & is_within)
    return visible


class _Batch:
    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.tokens = upload(torch.tensor([token for span in spans for token in span.tokens]), device)
        self.spans = spans
        self.last_page = max(max(span.pages) for span in spans)
        positions = []
        # A span's rows, the page of each of its slots, the place in that page, and the slots that each row sees.
        self.masks: list[tuple[slice, Tensor, Tensor, Tensor]] = []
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
            pages, places = torch.tensor(span.pages)[slots // PAGE_SLOTS], slots % PAGE_SLOTS
            self.masks.append((rows, upload(pages, device), upload(places, device), upload(visible, device)))
            positions.append(visible.sum(1) - 1)
            outputs += range(rows.stop - span.outputs, rows.stop)
            first_row = rows.stop
        self.positions = upload(torch.cat(positions), device)
        self.outputs = upload(torch.tensor(outputs, dtype=torch.long), device)

    def rope_positions(self, axes: Sequence[int]) -> Tensor:
        """[rows, frequencies], or one column for all."""
        if not any(span.position_delta or span.positions for span in self.spans):
            return self.positions[:, None]
        positions = self.positions[:, None].repeat(1, 3)
        for span, (rows, *_) in zip(self.spans, self.masks, strict=True):
            positions[rows] += span.position_delta
            positions[rows][: len(span.positions) // 3] = torch.tensor(span.positions).view(-1, 3)
        return positions[:, list(axes) or [0]]

    def output_masks(self) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        end = 0
        for span, (_, pages, places, visible) in zip(self.spans, self.masks, strict=True):
            if span.outputs:
                yield slice(end, end := end + span.outputs), pages, places, visible[-span.outputs :]


class TorchProgram(Program):
    def __init__(self, backend: "TorchBackend") -> None:
        self.device, self._backend = backend.device, backend
        self._selected = False
        self._operators: list[Callable[[_Batch], None]] = []

    def buffer(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=torch.float32, device=self.device)

    def _constant(self, values: HostArray) -> Tensor:
        return to_torch(values).to(self.device)

    def _record(self, out: Tensor, compute: Callable[[_Batch, int], Tensor]) -> None:
        """It computes the first `rows` rows of `out`."""
        on_outputs = self._selected

        def operator(batch: _Batch) -> None:
            if rows := len(batch.outputs if on_outputs else batch.tokens):
                out[:rows] = compute(batch, rows)

        self._operators.append(operator)

    def embed(self, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        self._record(out, lambda batch, _: table.dense(batch.tokens).float() * scale)

    def embed_images(self, out: Tensor, part: int = 0) -> None:
        on_outputs, width = self._selected, out.shape[1]

        def compute(batch: _Batch, count: int) -> Tensor:
            kept = batch.outputs if on_outputs else slice(None)
            every = out.new_zeros(len(batch.tokens), width)
            every[kept] = out[:count]
            for span, (rows, *_) in zip(batch.spans, batch.masks, strict=True):
                for start, embeddings, _ in span.images:
                    if (given := self._constant(embeddings[:, part * width : (part + 1) * width])).numel():
                        own = every[rows][start - span.start :][: len(given)]
                        own[:] = own + given if part else given
            return every[kept]

        self._record(out, compute)

    def embed_positions(self, table: Matrix, out: Tensor) -> None:
        self._record(out, lambda batch, _: table.dense(batch.positions.clamp(max=table.outputs - 1)))

    def linear(
        self, x: Tensor, weights: Matrix, out: Tensor, bias: HostArray | None = None, accumulate: bool = False
    ) -> None:
        added = None if bias is None else self._constant(bias)

        def compute(_: _Batch, rows: int) -> Tensor:
            product = _times(x[:rows], weights) if added is None else _times(x[:rows], weights) + added
            return out[:rows] + product if accumulate else product

        self._record(out, compute)

    def linear_heads(self, x: Tensor, weights: Sequence[Matrix], out: Tensor) -> None:
        copied = out.shape[1] // len(weights) - weights[0].outputs

        def compute(_: _Batch, rows: int) -> Tensor:
            heads = zip(x[:rows].chunk(len(weights), 1), weights, strict=True)
            pairs = ((head[:, :copied], _times(head[:, -matrix.inputs :], matrix)) for head, matrix in heads)
            return torch.cat([part for pair in pairs for part in pair], 1)

        self._record(out, compute)

    def rms_norm(self, x: Tensor, weight: HostArray, eps: float, out: Tensor) -> None:
        scales = self._constant(weight)
        self._record(out, lambda _, rows: functional.rms_norm(x[:rows], list(weight.shape), scales, eps))

    def layer_norm(self, x: Tensor, weight: HostArray, bias: HostArray, eps: float, out: Tensor) -> None:
        scales, added = self._constant(weight), self._constant(bias)
        self._record(out, lambda _, rows: functional.layer_norm(x[:rows], list(weight.shape), scales, added, eps))

    def norm_heads(self, x: Tensor, weights: HostArray, eps: float) -> None:
        scales = self._constant(weights)
        heads = torch.unflatten(x[:, : scales.numel()], 1, scales.shape)
        self._record(heads, lambda _, rows: functional.rms_norm(heads[:rows], [weights.shape[1]], None, eps) * scales)

    def rotations(
        self, frequencies: HostArray, scale: float, out: Tensor, offset: int = 0, axes: Sequence[int] = ()
    ) -> None:
        turns = self._constant(frequencies)

        def compute(batch: _Batch, _: int) -> Tensor:
            angles = (batch.rope_positions(axes) + offset).float() * turns
            return torch.cat([angles.cos(), angles.sin()], 1) * scale

        self._record(out, compute)

    def scale_by_position(self, x: Tensor, beta: float, period: int) -> None:
        self._record(x, lambda batch, rows: x[:rows] * (1 + beta * (batch.positions[:, None] // period).log1p()))

    def rope(self, x: Tensor, rotations: Tensor, heads: int, dim: int) -> None:
        turned = torch.unflatten(x[:, : heads * dim], 1, (heads, dim))[..., : rotations.shape[1]]

        def compute(_: _Batch, rows: int) -> Tensor:
            a, b = turned[:rows].chunk(2, -1)
            cosine, sine = rotations[:rows, None].chunk(2, -1)
            return torch.cat([a * cosine - b * sine, b * cosine + a * sine], -1)

        self._record(turned, compute)

    def attention(
        self,
        qkv: Tensor,
        store: KVStore,
        layer: int,
        scale: float,
        out: Tensor,
        window: int = 0,
        soft_cap: float = 0.0,
        causal: bool = True,
        sinks: HostArray | None = None,
    ) -> None:
        assert isinstance(store, TensorStore)
        (_, heads, dim, _), width = store.shape, out.shape[1]
        sink_scores = None if sinks is None else self._constant(sinks).view(heads, -1, 1, 1)
        on_outputs = self._selected

        def attend(span: Span, rows: slice, pages: Tensor, places: Tensor, visible: Tensor) -> Tensor:
            keys, values = store.data[:, layer][pages, :, :, places].float().permute(1, 2, 0, 3)  # [head, slot, dim]
            queries = qkv[rows, :width].reshape(len(visible), heads, -1, dim)
            scores = torch.einsum("rhgd,hsd->hgrs", queries, keys) * scale
            if soft_cap:
                scores = (scores / soft_cap).tanh() * soft_cap
            seen = _with_whole_images(span, visible, bool(window)) if causal else torch.ones_like(visible)
            if window:
                seen = seen & (visible.flip(1).cumsum(1).flip(1) <= window)
            scores = scores.masked_fill(~seen, -math.inf)
            if sink_scores is not None:
                scores = torch.cat([scores, sink_scores.expand(-1, -1, len(visible), 1)], -1)
            weights = scores.softmax(-1)[..., : len(pages)]
            return torch.einsum("hgrs,hsd->rhgd", weights, values).flatten(1)

        def compute(batch: _Batch, _: int) -> Tensor:
            spans = [span for span in batch.spans if span.outputs or not on_outputs]
            masks = batch.output_masks() if on_outputs else batch.masks
            return torch.cat([attend(span, *mask) for span, mask in zip(spans, masks, strict=True)])

        if qkv.shape[1] > width:
            self.cache_kv(qkv, store, layer)
        self._record(out, compute)

    def cache_kv(self, x: Tensor, store: KVStore, layer: int) -> None:
        assert isinstance(store, TensorStore)
        _, heads, dim, _ = store.shape

        def write(batch: _Batch) -> None:
            store.reach(batch.last_page)
            for rows, pages, places, visible in batch.masks:
                cache, new = store.data[:, layer], slice(-len(visible), None)
                both = x[rows, -2 * heads * dim :].reshape(-1, 2, heads, dim)
                cache[pages[new], :, :, places[new]] = both.to(cache.dtype)

        self._operators.append(write)

    def convolve(self, x: Tensor, kernel: HostArray, shifts: Tensor, block: int, out: Tensor) -> None:
        fixed, (taps, width) = self._constant(kernel), kernel.shape

        def compute(_: _Batch, rows: int) -> Tensor:
            weights = fixed + shifts[:rows].view(rows, taps, -1).repeat_interleave(taps * width // shifts.shape[1], 2)
            row = torch.arange(rows, device=self.device)[:, None]
            tap = torch.arange(taps, device=self.device)
            return torch.where((tap <= row % block)[..., None], x[(row - tap).clamp(min=0)] * weights, 0).sum(1)

        self._record(out, compute)

    def short_conv(self, x: Tensor, weights: HostArray, shape: StateShape, layer: int, out: Tensor) -> None:
        self._scan(
            ("history", layer), functools.partial(reference_recurrent.short_conv, x, self._constant(weights)), out
        )

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, constants: HostArray, shape: StateShape, layer: int, out: Tensor
    ) -> None:
        recurrence = functools.partial(reference_recurrent.delta_rule, qkv, gates, self._constant(constants), shape)
        self._scan(("matrices", layer), recurrence, out)

    def _scan(self, key: reference_recurrent.Key, recurrence: reference_recurrent.Recurrence, out: Tensor) -> None:
        def compute(batch: _Batch, _: int) -> Tensor:
            first_rows, outputs = itertools.accumulate((len(span.tokens) for span in batch.spans), initial=0), []
            for span, first_row in zip(batch.spans, first_rows, strict=False):
                assert isinstance(span.state, TensorState)
                outputs += span.state.scan(span, key, first_row, recurrence)
            return torch.stack(outputs)

        self._record(out, compute)

    def gate(self, gate_and_up: Tensor, activation: Activation, out: Tensor) -> None:
        self._record(out, lambda _, rows: _gated(gate_and_up[:rows], activation))

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        self._record(out, lambda _, rows: _activated(x[:rows], activation))

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts, out: Tensor) -> None:
        def constant(values: HostArray | None, usual: float) -> Tensor:
            return self._constant(np.full(len(experts.down), usual, np.float32) if values is None else values)

        choice_bias, scales = constant(experts.choice_bias, 0), constant(experts.scales, 1)
        first_bias, second_bias = constant(experts.gate_and_up_bias, 0), constant(experts.down_bias, 0)

        def compute(_: _Batch, rows: int) -> Tensor:
            weights, choices = _route(router_logits[:rows], experts.routing, choice_bias)
            total = out[:rows].clone()
            for expert in sorted(set(choices.flatten().tolist())):
                visitors, places = torch.where(choices == expert)
                both = _times(x[visitors], experts.gate_and_up[expert]) + first_bias[expert]
                result = _times(_gated(both, experts.activation), experts.down[expert]) + second_bias[expert]
                total[visitors] += result * weights[visitors, places, None] * scales[expert]
            return total

        self._record(out, compute)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._record(x, lambda _, rows: (x[:rows] / cap).tanh() * cap)

    def clamp(self, x: Tensor, low: float, high: float, out: Tensor) -> None:
        self._record(out, lambda _, rows: x[:rows].clamp(low, high))

    def add(self, x: Tensor, out: Tensor, scale: float = 1.0) -> None:
        self._record(out, lambda _, rows: out[:rows] + x[:rows] * scale)

    def scale(self, x: Tensor, factor: float) -> None:
        self._record(x, lambda _, rows: x[:rows] * factor)

    def multiply(self, x: Tensor, out: Tensor) -> None:
        self._record(out, lambda _, rows: out[:rows] * x[:rows])

    def copy(self, x: Tensor, out: Tensor, first: int = 0) -> None:
        self._record(out, lambda _, rows: x[:rows, first : first + out.shape[1]])

    def select_outputs(self, x: Tensor, out: Tensor) -> None:
        self._selected = True
        self._record(out, lambda batch, _: x[batch.outputs])

    def call(self, function: Callable[[], None]) -> None:
        self._operators.append(lambda _: function())

    def run(self, spans: Sequence[Span]) -> None:
        gpu = self._backend.gpu
        with torch_threads(self._backend.threads), gpu.lock() if gpu else nullcontext():
            batch = _Batch(spans, self.device)
            for operator in self._operators:
                operator(batch)
        for span in spans:
            if isinstance(span.state, TensorState):
                span.state.advance()


class TorchBackend(Backend):
    name = "torch"
    exact = False
    device = torch.device("cpu")
    _input_multiple = 1

    def __init__(self, host: CpuBackend) -> None:
        self._host, self.threads = host, host.threads

    def matrix(self, parts: Sequence[Weight], kind: WeightFormat | None = None) -> Matrix:
        """Only the native kernels multiply GGUF's blocks, so here they are float32."""
        rounded = [self._host.quantize(part[:] if isinstance(part, BlockTensor) else part, kind) for part in parts]
        return TensorMatrix.stack(rounded, self.device, self._input_multiple)

    def asarray(self, array: Array) -> Tensor:
        tensor = to_torch(array)
        return tensor if tensor.device == self.device else upload(tensor, self.device)

    def kv_format(self, name: str) -> KVFormat:
        if name == KVFormat.INT8:
            raise OptionError(f"{self.name} has no kernels for kv_dtype=int8; use device=cpu")
        return KVFormat.FLOAT32 if name == KVFormat.FLOAT32 else KVFormat.FLOAT16

    def kv_page_bytes(self, shape: KVShape) -> int:
        return TensorStore.page_bytes(shape)

    def kv_store(self, shape: KVShape, pages: int) -> KVStore:
        return TensorStore(shape, pages, self.device)

    def recurrent_state(self, shape: StateShape) -> RecurrentState:
        return TensorState()

    def program(self) -> Program:
        return TorchProgram(self)

    def rank(self, logits: Tensor, rule: SamplingRule, count: int) -> Ranking:
        return reference_sampling.top(reference_sampling.scores(logits, rule), count)

    def distribution(self, logits: Tensor, rule: SamplingRule) -> Distribution | None:
        kept = reference_sampling.filtered(logits, rule).double()
        return ((kept - kept.max()) / rule.temperature).softmax(0).numpy() if kept.max().isfinite() else None

    def noise(self, rule: SamplingRule, tokens: Sequence[int]) -> list[float]:
        return reference_sampling.gumbel(rule.key, rule.position, torch.tensor(tokens, dtype=torch.long)).tolist()

    def log_probabilities(self, logits: Tensor, token: int, count: int) -> tuple[float, Ranking]:
        values = logits.log_softmax(0)
        return values[token].item(), reference_sampling.top(values, count)


class TorchGpuBackend(TorchBackend):
    """It samples on the host, where a row takes one call, and not dozens of small kernels."""

    can_offload = has_own_memory = is_launch_bound = True
    has_every_operator = gathers_repeatedly = False
    name = "torch:cuda"

    def __init__(self, host: CpuBackend, gpu: Gpu) -> None:
        super().__init__(host)
        self.gpu, self.device = gpu, gpu.device

    def rank(self, logits: Tensor, rule: SamplingRule, count: int) -> Ranking:
        return self._host.rank(to_numpy(logits.cpu()), rule, count)

    def distribution(self, logits: Tensor, rule: SamplingRule) -> Distribution | None:
        return self._host.distribution(to_numpy(logits.cpu()), rule)

    def noise(self, rule: SamplingRule, tokens: Sequence[int]) -> list[float]:
        return self._host.noise(rule, tokens)

    def log_probabilities(self, logits: Tensor, token: int, count: int) -> tuple[float, Ranking]:
        return self._host.log_probabilities(to_numpy(logits.cpu()), token, count)
