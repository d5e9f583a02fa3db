from typing import Protocol

import numpy as np

from forerun.loader.spec import DecoderSpec
from forerun.models.recorder import Recorder
from forerun.models.weight_loader import Linear, WeightLoader
from forerun.ops import Matrix
from forerun.ops.arrays import Array, HostArray, to_float32


class Mixer(Protocol):
    out: Linear  # the layer applies it to what `record` gives
    matrices: list[Matrix]  # all the others

    def record(self, recorder: Recorder, number: int, x: Array) -> Array:
        """`number` is the layer's place in the recorder's spec and cache."""


def state_layer(spec: DecoderSpec, number: int) -> int:
    """A recurrent layer's place in the recurrent state."""
    return sum(layer.is_recurrent for layer in spec.each_layer[:number])


def convolution_weights(loader: WeightLoader, module: str, channels: int, taps: int) -> HostArray:
    """[taps, channels]."""
    return np.ascontiguousarray(to_float32(loader.tensor(f"{module}.weight", channels, 1, taps))[:, 0].T)
