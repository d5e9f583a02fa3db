"""Reads AWQ's checkpoints, in their usual GEMM layout, and names every other quantised format."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from forerun.errors import ModelError
from forerun.ops.arrays import BFLOAT16, HostArray, dtype_name, round_to, to_float32
from forerun.ops.formats import GROUP, QuantizedTensor, WeightFormat

REMEDY = "use the model's 16-bit checkpoint with quantize='int8' or 'int4', or one in GGUF or AutoAWQ's format"
# The outputs of a word, from its lowest nibble up, are 0, 2, 4, 6, 1, 3, 5, 7.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


class Awq(NamedTuple):
    model: str
    group_size: int  # -1 is all inputs

    @staticmethod
    def of(model: str, settings: Any) -> "Awq":
        """From a config's `quantization_config`."""
        fields = settings if isinstance(settings, dict) else {}
        method = str(
            fields.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in fields else "an unnamed method")
        )
        if method.lower() != "awq":
            name = method.upper() if method.lower() in ("gptq", "fp8", "mxfp4") else method
            raise ModelError(f"{model} is already quantised, with {name}, which Forerun does not read; {REMEDY}")
        layout = "llm-awq" if fields.get("backend") == "llm-awq" else fields.get("version") or fields.get("format")
        size, bits = fields.get("group_size", 128), fields.get("bits", 4)
        for what, is_read in (
            (f"the {layout} layout", str(layout or "gemm").lower() == "gemm"),
            (f"{bits!r} bits", bits == 4),
            ("no zero points", fields.get("zero_point", True)),
            (f"groups of {size!r}", type(size) is int and (size == -1 or (size > 0 and size % GROUP == 0))),
        ):
            if not is_read:
                raise ModelError(
                    f"{model} is AWQ with {what}; Forerun reads 4-bit GEMM with zero points, whose group_size "
                    f"is an integer and a multiple of {GROUP}. Otherwise quantize the model's 16-bit checkpoint"
                )
        return Awq(model, size)

    def weight(
        self, read: Callable[[str], HostArray | None], module: str, outputs: int, inputs: int
    ) -> QuantizedTensor:
        """The same weights, with nothing rounded again: a larger group just repeats its scale."""
        size = inputs + -inputs % GROUP if self.group_size == -1 else self.group_size
        groups = -(-inputs // size)

        def part(name: str, rows: int, is_packed: bool) -> HostArray:
            tensor, shape = read(f"{module}.{name}"), (rows, -(-outputs // 8) if is_packed else outputs)
            if tensor is None:
                raise ModelError(f"{self.model} lacks the tensor {module}.{name}, which AWQ needs")
            is_float = tensor.dtype.kind == "f" or tensor.dtype == BFLOAT16
            if tensor.shape != shape or not (tensor.dtype == np.int32 if is_packed else is_float):
                raise ModelError(
                    f"in {self.model}, {module}.{name} is {dtype_name(tensor.dtype)} {list(tensor.shape)}; "
                    f"config.json needs {'int32' if is_packed else 'floats'} {list(shape)}"
                )
            if is_packed:
                tensor = np.stack([(tensor >> shift & 15).astype(np.uint8) for shift in _SHIFTS], 2).reshape(rows, -1)
            return tensor[:, :outputs].T

        within = np.arange(0, inputs, GROUP) // size
        codes = np.zeros((outputs, len(within) * GROUP), np.uint8)
        codes[:, :inputs] = part("qweight", inputs, True)
        scales = to_float32(round_to(to_float32(part("scales", groups, False)), np.dtype(np.float16)))
        zeros = part("qzeros", groups, True)
        return QuantizedTensor(WeightFormat.INT4, inputs, codes, scales.take(within, 1), zeros.take(within, 1))
