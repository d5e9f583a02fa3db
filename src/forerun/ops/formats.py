"""The formats that weights are kept in."""

import enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.errors import check_choice
from forerun.ops.arrays import HostArray, dtype_name

GROUP = _native.QUANT_GROUP


class WeightFormat(enum.StrEnum):
    """The kernels have each under the same name."""

    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    INT8 = "int8"
    INT4 = "int4"

    @staticmethod
    def of(weights: "Weight") -> "WeightFormat":
        return weights.format if isinstance(weights, QuantizedTensor) else WeightFormat(dtype_name(weights.dtype))

    @property
    def is_quantized(self) -> bool:
        return self in (WeightFormat.INT8, WeightFormat.INT4)

    @property
    def bytes_per_weight(self) -> float:
        return {"bfloat16": 2, "float16": 2, "float32": 4, "int8": 1 + 2 / GROUP, "int4": 0.5 + 3 / GROUP}[self]

    @property
    def for_embeddings(self) -> "WeightFormat":
        """An error in the embedding or the LM head goes straight to the logits, so they keep at least 8 bits."""
        return WeightFormat.INT8 if self.is_quantized else self


class QuantizedTensor(NamedTuple):
    """A weight is (code - zero) * scale. GROUP inputs share a scale and a zero, and the last group is padded."""

    format: WeightFormat
    inputs: int
    codes: NDArray[np.uint8]  # [outputs, groups * GROUP]
    scales: NDArray[np.float32]  # [outputs, groups]; each is a bfloat16 for int8, and a float16 for int4
    zeros: NDArray[np.uint8]  # [outputs, groups]; 128 for int8

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    def dequantize(self) -> NDArray[np.float32]:
        groups = self.codes.reshape(*self.scales.shape, GROUP).astype(np.float32)
        return ((groups - self.zeros[..., None]) * self.scales[..., None]).reshape(len(groups), -1)[:, : self.inputs]


Weight = HostArray | QuantizedTensor  # [outputs, inputs], before a backend lays it out


def parse_quantize(option: str, value: object) -> WeightFormat | None:
    """None leaves weights as they are stored."""
    if value is None or check_choice(option, value, ("int8", "int4", "none")) == "none":
        return None
    return WeightFormat(str(value))
