"""The formats that weights and the KV cache are kept in."""

import enum
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.errors import check_choice
from forerun.ops.arrays import HostArray, dtype_name

GROUP = _native.QUANT_GROUP


class BlockSizes(NamedTuple):
    weights: int
    file_bytes: int
    packed_bytes: int


class WeightFormat(enum.StrEnum):
    """The kernels have each under the same name."""

    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    INT8 = "int8"
    INT4 = "int4"
    # GGUF's types.
    Q8_0 = "Q8_0"
    Q4_0 = "Q4_0"
    Q4_1 = "Q4_1"
    Q5_0 = "Q5_0"
    Q5_1 = "Q5_1"
    Q2_K = "Q2_K"
    Q3_K = "Q3_K"
    Q4_K = "Q4_K"
    Q5_K = "Q5_K"
    Q6_K = "Q6_K"
    IQ4_NL = "IQ4_NL"
    IQ4_XS = "IQ4_XS"
    MXFP4 = "MXFP4"
    IQ3_S = "IQ3_S"
    IQ3_XXS = "IQ3_XXS"
    IQ2_S = "IQ2_S"
    IQ2_XS = "IQ2_XS"
    IQ2_XXS = "IQ2_XXS"
    IQ1_M = "IQ1_M"
    IQ1_S = "IQ1_S"
    Q2_0 = "Q2_0"
    Q1_0 = "Q1_0"

    @staticmethod
    def of(weights: "Weight") -> "WeightFormat":
        return (
            weights.format
            if isinstance(weights, QuantizedTensor | BlockTensor)
            else WeightFormat(dtype_name(weights.dtype))
        )

    @property
    def is_quantized(self) -> bool:
        return self not in _FLOAT_BYTES

    @property
    def is_gguf(self) -> bool:
        return self not in _BYTES

    @property
    def has_codebook(self) -> bool:
        """Its points are looked up as it is loaded, so it takes more memory than its file."""
        return self in _WITH_CODEBOOK

    @functools.cached_property
    def block(self) -> BlockSizes:
        return BlockSizes(*_native.block_sizes(_native.Format[self]))

    @property
    def bytes_per_weight(self) -> float:
        return self.block.packed_bytes / self.block.weights if self.is_gguf else _BYTES[self]


# For each weight. The kernels know the sizes of GGUF's types, which are all the others.
_FLOAT_BYTES = {"bfloat16": 2.0, "float16": 2.0, "float32": 4.0}
_BYTES = _FLOAT_BYTES | {"int8": 1 + 2 / GROUP, "int4": 0.5 + 3 / GROUP}
_WITH_CODEBOOK = {"IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"}


class KVFormat(enum.StrEnum):
    """The CPU's kernels have all but float16, and the other backends have the floats."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    INT16 = "int16"
    INT8 = "int8"

    @property
    def bytes(self) -> int:
        return 4 if self == KVFormat.FLOAT32 else 1 if self == KVFormat.INT8 else 2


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


@dataclass(frozen=True, eq=False)
class BlockTensor:
    """A matrix in one of GGUF's quantised types, as the file has it. Indexing it gives those rows in float32."""

    format: WeightFormat
    blocks: NDArray[np.uint8]  # [outputs, the bytes of a row]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.blocks.shape[1] // self.format.block.file_bytes * self.format.block.weights

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, rows: Any) -> NDArray[np.float32]:
        blocks = np.ascontiguousarray(self.blocks[rows])
        out = np.empty((len(blocks), self.shape[1]), np.float32)
        if len(out):
            _native.dequantise(blocks, _native.Format[self.format], codebook(self.format), out)
        return out


@functools.cache
def codebook(kind: WeightFormat) -> NDArray[np.uint8]:
    """The points of an i-quant, with each coordinate as its rank among the values that occur."""
    if not kind.has_codebook:
        return np.empty(0, np.uint8)
    import gguf.quants

    (quant := getattr(gguf.quants, kind)).init_grid()
    return np.asarray(np.searchsorted(quant.grid_map, quant.grid.ravel()), np.uint8)


def to_blocks(rows: NDArray[np.float32], kind: WeightFormat) -> NDArray[np.uint8]:
    """As llama.cpp quantises them, for a type that has no search."""
    import gguf

    with np.errstate(all="ignore"):  # a fault in the weights shows in their scale
        return np.asarray(gguf.quantize(rows, gguf.GGMLQuantizationType[kind]), np.uint8)


Weight = HostArray | QuantizedTensor | BlockTensor  # [outputs, inputs], before a backend lays it out


def take_outputs(weights: Weight, rows: slice | HostArray) -> Weight:
    """These rows, in the same format."""
    if isinstance(weights, QuantizedTensor):
        return weights._replace(codes=weights.codes[rows], scales=weights.scales[rows], zeros=weights.zeros[rows])
    return BlockTensor(weights.format, weights.blocks[rows]) if isinstance(weights, BlockTensor) else weights[rows]


def as_floats(weights: Weight) -> HostArray:
    return weights.dequantize() if isinstance(weights, QuantizedTensor) else weights[:]


def parse_quantize(option: str, value: object) -> WeightFormat | None:
    """None leaves weights as they are stored."""
    if value is None or check_choice(option, value, ("int8", "int4", "none")) == "none":
        return None
    return WeightFormat(str(value))
