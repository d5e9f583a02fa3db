"""What layers need to record their operators: a program, its buffers, and the cache."""

import numpy as np

from forerun.cache import KVCache
from forerun.loader.spec import DecoderSpec, Rope
from forerun.models.weight_loader import Linear, Norm
from forerun.ops import Program
from forerun.ops.arrays import Array


class Recorder:
    """Each layer adds to `states`."""

    def __init__(
        self, spec: DecoderSpec, program: Program, cache: KVCache, max_rows: int, position_offset: int = 0
    ) -> None:
        self.spec, self.program, self.cache = spec, program, cache
        self._max_rows, self._position_offset = max_rows, position_offset
        self._buffers: dict[tuple[str, int], Array] = {}
        self._rotations: dict[Rope, Array] = {}
        # If it is set, the first of these layers may leave out the rows that want no logits, once it has cached them.
        self.final_layers: range | None = None
        self.has_selected = False
        self.states, self.normed = self.buffer("states"), self.buffer("normed")

    def buffer(self, use: str, width: int | None = None) -> Array:
        """All layers share one buffer for each use."""
        key = use, width or self.spec.hidden
        if key not in self._buffers:
            self._buffers[key] = self.program.buffer(self._max_rows, key[1])
        return self._buffers[key]

    @property
    def per_layer_inputs(self) -> Array:
        """[rows, layers * width]."""
        return self.buffer("per-layer inputs", self.spec.layers * self.spec.per_layer_width)

    def linear(self, x: Array, linear: Linear, use: str, outputs: int) -> Array:
        self.program.linear(x, linear.matrix, out := self.buffer(use, outputs), linear.bias)
        return out

    def norm(self, x: Array, norm: Norm, out: Array) -> Array:
        record_norm(self.program, x, norm, self.spec.norm_eps, out)
        return out

    def enter(self, norm: Norm | None) -> Array:
        """What a mixer or an MLP reads."""
        return self.norm(self.states, norm, self.normed) if norm else self.states

    def residual(self, x: Array, linear: Linear, norm: Norm | None) -> None:
        """states += norm(linear(x))."""
        is_plain = not norm and self.spec.residual_scale == 1
        self.program.linear(x, linear.matrix, self.states if is_plain else self.normed, linear.bias, is_plain)
        if norm:
            self.norm(self.normed, norm, self.normed)
        if not is_plain:
            self.program.add(self.normed, self.states, self.spec.residual_scale)

    def rotations(self, rope: Rope) -> Array:
        """Computed once in a pass, before the first layer that needs them."""
        if rope not in self._rotations:
            self._rotations[rope] = out = self.program.buffer(self._max_rows, 2 * len(rope.frequencies))
            frequencies = np.array(rope.frequencies, np.float32)
            self.program.rotations(frequencies, rope.scale, out, self._position_offset, rope.axes)
        return self._rotations[rope]

    def select_outputs(self, later_layers: range = range(0)) -> None:
        """From here on, only the rows that want logits go on."""
        self.has_selected = True
        ropes = dict.fromkeys(self.spec.each_layer[number].rope for number in later_layers)
        carried = [self.states, *map(self.rotations, filter(None, ropes))]
        for buffer in [*carried, self.per_layer_inputs] if self.spec.per_layer_width else carried:
            self.program.select_outputs(buffer, buffer)


def record_norm(program: Program, x: Array, norm: Norm, eps: float, out: Array) -> None:
    if norm.bias is None:
        program.rms_norm(x, norm.weight, eps, out)
    else:
        program.layer_norm(x, norm.weight, norm.bias, eps, out)
