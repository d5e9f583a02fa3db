import numpy as np
from numpy.typing import NDArray

from forerun.loader.spec import LayerSpec
from forerun.models.mixers.base import convolution_weights, state_layer
from forerun.models.recorder import Recorder
from forerun.models.weight_loader import Linear, WeightLoader
from forerun.ops.arrays import Array

_L2_EPS = 1e-6


class GatedDeltaNet:
    """Qwen3.5's linear attention: a short convolution, the gated delta rule, and a gated norm."""

    def __init__(self, loader: WeightLoader, layer: LayerSpec, inputs: int) -> None:
        own, shape = loader.under("linear_attn."), loader.spec.state
        assert shape
        self._shape, self._values = shape, shape.heads * shape.value_dim
        self._first = own.linear(["in_proj_qkv", "in_proj_z"], [shape.channels, self._values], inputs)
        # Never quantised: it is small, and an error in a decay grows with every token.
        self._gates = Linear(own.backend.matrix([own.weight(f"in_proj_{one}", shape.heads, inputs) for one in "ba"]))
        self._taps = convolution_weights(own, "conv1d", shape.channels, shape.taps)
        rates = own.vector("A", shape.heads) if own.has("A") else -_exp(own.vector("A_log", shape.heads))  # GGUF has A
        self._constants = np.stack([rates, own.vector("dt_bias", shape.heads)])
        # As RMS norms, these give each key a length of 1, and each query a length of key_dim ** -0.5.
        lengths = np.repeat(np.array([1 / shape.key_dim, shape.key_dim**-0.5], np.float32), shape.key_heads)
        self._l2_norms = np.outer(lengths, np.ones(shape.key_dim, np.float32))
        self._norms = np.tile(own.vector("norm.weight", shape.value_dim), (shape.heads, 1))
        self.out = own.linear(["out_proj"], [own.spec.hidden], self._values)
        self.matrices = [self._first.matrix, self._gates.matrix]

    def record(self, recorder: Recorder, number: int, x: Array) -> Array:
        program, shape, layer = recorder.program, self._shape, state_layer(recorder.spec, number)
        first = recorder.linear(x, self._first, "qkvz", shape.channels + self._values)
        gates = recorder.linear(x, self._gates, "gates", 2 * shape.heads)
        qkv, out = recorder.buffer("qkv", shape.channels), recorder.buffer("attended", self._values)
        program.short_conv(first[:, : shape.channels], self._taps, shape, layer, qkv)
        program.activate(qkv, recorder.spec.activation, qkv)
        program.norm_heads(qkv, self._l2_norms, _L2_EPS / shape.key_dim)
        program.delta_rule(qkv, gates, self._constants, shape, layer, out)
        program.norm_heads(out, self._norms, recorder.spec.norm_eps)
        program.activate(z := first[:, shape.channels :], "silu", z)
        program.multiply(z, out)
        return out


def _exp(x: NDArray[np.float32]) -> NDArray[np.float32]:
    """NumPy's last bit in float32 depends on the system."""
    return np.exp(x, dtype=np.float64).astype(np.float32)
