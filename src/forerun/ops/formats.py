"""Quantised weights, before a backend lays them out."""

from typing import NamedTuple

import torch
from torch import Tensor

from forerun import _native
from forerun.errors import Quantize

GROUP = _native.QUANT_GROUP


class QuantizedTensor(NamedTuple):
    """A weight is (code - zero) * scale. GROUP inputs share a scale and a zero, and the last group is padded."""

    kind: Quantize
    inputs: int
    codes: Tensor  # uint8 [outputs, groups * GROUP]
    scales: Tensor  # float32 [outputs, groups]; each is a bfloat16 for int8, and a float16 for int4
    zeros: Tensor  # uint8 [outputs, groups]; 128 for int8

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    def floats(self) -> Tensor:
        return decode(self.codes, self.scales, self.zeros)[:, : self.inputs]


def decode(codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    groups = codes.reshape(*scales.shape, GROUP).float()
    return ((groups - zeros[..., None]) * scales[..., None]).flatten(1)


def bytes_per_weight(quantize: Quantize | None, stored: torch.dtype) -> float:
    return {"int8": 1 + 2 / GROUP, "int4": 0.5 + 3 / GROUP, None: stored.itemsize}[quantize]
