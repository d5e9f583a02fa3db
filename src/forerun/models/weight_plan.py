"""What becomes of a model's matrices as they are loaded. It is decided once, and every loader of a part follows it."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from forerun.errors import OptionError
from forerun.loader import Checkpoint
from forerun.loader.spec import DecoderSpec
from forerun.ops import Backend, Matrix
from forerun.ops.arrays import HostArray
from forerun.ops.formats import Weight, WeightFormat

_HALVES = {WeightFormat.BFLOAT16, WeightFormat.FLOAT16}


class WeightPlan(NamedTuple):
    backend: Backend
    convert_to: WeightFormat | None = None  # None keeps each matrix as it is stored
    in_int16: bool = False  # what would stay in 16-bit floats is multiplied in 16-bit integers, compressed if it can be

    @staticmethod
    def of(checkpoint: Checkpoint, backend: Backend, quantize: WeightFormat | None) -> "WeightPlan":
        """From what the user asked for. A quantised checkpoint is not quantised again."""
        stored = checkpoint.quantization
        if stored and quantize not in (None, stored):
            raise OptionError(f"{checkpoint.name} is already in {stored}; leave quantize unset")
        # GGUF has a type for each tensor. AWQ leaves its tables in 16 bits, and those are converted.
        convert_to = None if stored and stored.is_gguf else stored or quantize
        return WeightPlan(backend, convert_to)

    def with_int16(self, spec: DecoderSpec, compress: bool) -> "WeightPlan":
        """Where that is faster, or `compress` needs it. In a mixture, the least rounding tips a router's near ties."""
        backend = self.backend
        return self._replace(in_int16=backend.has_int16 if compress else backend.prefers_int16 and not spec.mixtures)

    def format_in_memory(self, stored: WeightFormat) -> WeightFormat:
        kind = self.convert_to or stored
        return WeightFormat.FLOAT32 if kind.is_gguf and not self.backend.multiplies_gguf else kind

    @property
    def with_8_bits(self) -> "WeightPlan":
        """For the embedding, the LM head and others whose errors go straight to the logits."""
        is_narrow = self.convert_to in (WeightFormat.INT4, WeightFormat.Q5_0)
        return self._replace(convert_to=WeightFormat.INT8) if is_narrow else self

    @property
    def as_stored(self) -> "WeightPlan":
        """For a router: it is small, and a near tie decides much."""
        return WeightPlan(self.backend)

    def matrix(self, parts: Sequence[Weight]) -> Matrix:
        """The parts [outputs, inputs], stacked."""
        if self.in_int16 and not self.convert_to and set(map(WeightFormat.of, parts)) <= _HALVES:
            return self.backend.int16_matrix(cast(Sequence[HostArray], parts), compress=True)
        return self.backend.matrix(parts, self.convert_to)
