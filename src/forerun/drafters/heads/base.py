"""The parts that every head is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from forerun.cache import KVCache, pages_for
from forerun.draft import DrafterContext
from forerun.loader.spec import DecoderSpec
from forerun.models import Tap
from forerun.models.layers import Layer, cache_layout
from forerun.models.recorder import Recorder, record_norm
from forerun.models.weight_loader import Norm
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Backend, Matrix, Program, Span
from forerun.ops.arrays import Array, HostArray, concatenate, take_rows, to_float32, to_numpy
from forerun.ops.formats import BlockTensor

_LEAST_ROWS = 64

RowMap = Callable[[Array], Array]  # its result is valid until its next call


class Stage(Protocol):
    """Decoder layers with a cache of their own."""

    cache: KVCache

    def run(self, spans: Sequence[Span], states: Array) -> Array:
        """Takes a state for each row, and gives one for each of the spans' outputs."""


@dataclass(frozen=True)
class Head:
    """A sequential head reads each drafted token, and a parallel one ranks every depth from the text alone.

    Stage k, from 0, and readout k serve depth k + 1. Parallel stages all read the features, and a parallel head may
    have none. Sequential stage k reads stage k - 1's state and the token k + 1 places on. If there is only one, it
    goes deeper by reading its own state.
    """

    is_sequential: bool
    taps: tuple[Tap, ...]
    readouts: Sequence[RowMap]  # from a state to logits
    stages: Sequence[Stage] = ()
    fuse: RowMap | None = None  # from the taps, side by side, to a feature
    tokens: HostArray | None = None  # the target's id for each logit, if the head has fewer

    @property
    def depth(self) -> int | None:
        return None if self.is_sequential and len(self.stages) == 1 else len(self.readouts)


@dataclass
class Recording:
    """A program on one input buffer. It is recorded again on larger buffers when a call has more rows."""

    backend: Backend
    record: Callable[[Program, Array], Array]  # given the input buffer, it returns the output buffer
    _bound: tuple[Program, Array, Array] | None = field(default=None, init=False)

    def __call__(self, x: Array, spans: Sequence[Span] | None = None) -> Array:
        if self._bound is None or len(x) > len(self._bound[1]):
            program = self.backend.program()
            inputs = program.buffer(max(2 * len(x), _LEAST_ROWS), x.shape[1])
            self._bound = program, inputs, self.record(program, inputs)
        program, inputs, outputs = self._bound
        inputs[: len(x)] = x
        spans = spans or [Span([0] * len(x), 0, [0] * pages_for(len(x)), outputs=len(x))]
        program.run(spans)
        return outputs[: sum(span.outputs for span in spans)]


@dataclass(frozen=True)
class Projection:
    """A matrix that ends in logits."""

    matrix: Matrix
    size: int
    cap: float = 0.0

    def record(self, program: Program, x: Array) -> Array:
        program.linear(x, self.matrix, logits := program.buffer(len(x), self.size))
        if self.cap:
            program.soft_cap(logits, self.cap)
        return logits

    def readout(self, backend: Backend, norm: Norm | None = None, eps: float = 0.0) -> RowMap:
        def record(program: Program, x: Array) -> Array:
            if norm:
                record_norm(program, x, norm, eps, x)
            return self.record(program, x)

        return Recording(backend, record)


def project_by(plan: WeightPlan, weights: HostArray | BlockTensor, cap: float = 0.0) -> Projection:
    return Projection(plan.matrix([weights]), len(weights), cap)


def head_rows(table: Array, tokens: HostArray | None) -> HostArray | BlockTensor:
    if isinstance(table, BlockTensor):
        return table if tokens is None else BlockTensor(table.format, table.blocks[tokens])
    return to_numpy(table[:]) if tokens is None else take_rows(table, tokens)


def target_projection(context: DrafterContext, plan: WeightPlan, tokens: HostArray | None = None) -> Projection:
    """The target's own head, or its rows for these tokens."""
    embeddings = context.target.embeddings()
    weights = head_rows(embeddings.head, tokens)
    scaled = weights if embeddings.logit_scale == 1 else to_float32(weights[:]) * np.float32(embeddings.logit_scale)
    return project_by(plan, scaled, embeddings.logit_cap)


# Given the input buffer, it records what fills the recorder's states. It may return what the first attention reads.
InputProjection = Callable[[Recorder, Array], Array | None]


class NativeStage:
    """Its input is a row's embedding and its state side by side, or the state alone if there is no `embedding`."""

    def __init__(
        self,
        context: DrafterContext,
        spec: DecoderSpec,
        layers: Sequence[Layer],
        project_input: InputProjection,
        embedding: Array | None = None,
        final_norm: Norm | None = None,
    ) -> None:
        backend = context.target.backend
        self.cache = cache = KVCache(backend, cache_layout(spec), context.kv, "drafter")
        self._embedding, self._embedding_scale = embedding, spec.embedding_scale
        # RoPE is relative, so a window lets a head go on past the length that it knows.
        windows = (one._replace(window=one.window or spec.max_positions) for one in spec.each_layer)
        spec = replace(spec, each_layer=tuple(windows))

        def record(program: Program, x: Array) -> Array:
            recorder = Recorder(spec, program, cache, len(x))
            first = project_input(recorder, x)
            for number, layer in enumerate(layers):
                layer.record_mixer(recorder, None if number else first)
                if number == len(layers) - 1:  # the other rows were wanted only for their keys and values
                    recorder.select_outputs()
                layer.record_mlp(recorder)
            return recorder.norm(recorder.states, final_norm, recorder.states) if final_norm else recorder.states

        self._recording = Recording(backend, record)

    def run(self, spans: Sequence[Span], states: Array) -> Array:
        if self._embedding is not None:
            embedded = to_float32(take_rows(self._embedding, [token for span in spans for token in span.tokens]))
            if self._embedding_scale != 1:
                embedded *= np.float32(self._embedding_scale)
            states = concatenate([self._recording.backend.asarray(embedded), states], 1)
        return self._recording(states, spans)
