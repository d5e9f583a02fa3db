from forerun.loader.spec import LayerSpec
from forerun.models.mixers.base import convolution_weights, state_layer
from forerun.models.recorder import Recorder
from forerun.models.weight_loader import WeightLoader
from forerun.ops.arrays import Array


class ShortConv:
    """LFM2's mixer: a causal convolution with a gate before it and one after."""

    def __init__(self, loader: WeightLoader, layer: LayerSpec, inputs: int) -> None:
        own, shape = loader.under("conv."), loader.spec.state
        assert shape
        self._shape = shape
        self._first = own.linear(["in_proj"], [3 * shape.channels], inputs)
        self._taps = convolution_weights(own, "conv", shape.channels, shape.taps)
        self.out = own.linear(["out_proj"], [own.spec.hidden], shape.channels)
        self.matrices = [self._first.matrix]

    def record(self, recorder: Recorder, number: int, x: Array) -> Array:
        program, width = recorder.program, self._shape.channels
        first, out = recorder.linear(x, self._first, "gated input", 3 * width), recorder.buffer("attended", width)
        before, after, inputs = (first[:, part * width : (part + 1) * width] for part in range(3))
        program.multiply(before, inputs)
        program.short_conv(inputs, self._taps, self._shape, state_layer(recorder.spec, number), out)
        program.multiply(after, out)
        return out
