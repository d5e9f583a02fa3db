"""Gemma 4's small models give each token one more embedding for each layer."""

from collections.abc import Sequence

import numpy as np

from forerun.models.recorder import Recorder
from forerun.models.weight_loader import WeightLoader
from forerun.ops.arrays import Array, HostArray, take_rows, to_float32


class PerLayerEmbeddings:
    """The table has billions of weights, of which a token reads one row. So it stays mapped from its file."""

    def __init__(self, loader: WeightLoader) -> None:
        spec = loader.spec
        self._width = spec.layers * spec.per_layer_width
        self._table = loader.checkpoint.table(f"{loader.prefix}embed_tokens_per_layer", spec.vocabulary, self._width)
        self._projection = loader.linear(["per_layer_model_projection"], [self._width], spec.hidden)
        norm = loader.norm("per_layer_projection_norm", spec.per_layer_width)
        self._norms = np.tile(norm.weight * np.float32(0.5**0.5), (spec.layers, 1))

    def rows(self, tokens: Sequence[int]) -> HostArray:
        return to_float32(take_rows(self._table, tokens))

    def record(self, recorder: Recorder, embedded: Array) -> Array:
        """Returns the buffer that must hold the tokens' `rows` before each run."""
        program, spec, out = recorder.program, recorder.spec, recorder.per_layer_inputs
        program.linear(embedded, self._projection.matrix, out)
        program.norm_heads(out, self._norms, spec.norm_eps * spec.hidden)  # as if it were divided by sqrt(hidden) first
        program.add(rows := recorder.buffer("per-layer rows", self._width), out, (spec.per_layer_width / 2) ** 0.5)
        return rows


class PerLayerInput:
    """The end of one layer, which adds its part of those embeddings."""

    def __init__(self, loader: WeightLoader) -> None:
        hidden, width = loader.spec.hidden, loader.spec.per_layer_width
        self._gate = loader.linear(["per_layer_input_gate"], [width], hidden)
        self._projection = loader.linear(["per_layer_projection"], [hidden], width)
        self._norm = loader.norm("post_per_layer_input_norm", hidden)
        self.matrices = [self._gate.matrix, self._projection.matrix]

    def record(self, recorder: Recorder, number: int) -> None:
        program, width = recorder.program, recorder.spec.per_layer_width
        gate = recorder.linear(recorder.states, self._gate, "per-layer gate", width)
        program.activate(gate, recorder.spec.activation, gate)
        program.multiply(recorder.per_layer_inputs[:, number * width : (number + 1) * width], gate)
        recorder.residual(gate, self._projection, self._norm)
