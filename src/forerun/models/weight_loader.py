"""Reads the modules that layers are made of, and hands their matrices to a backend."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from forerun.loader.checkpoint import Tensors
from forerun.loader.spec import DecoderSpec
from forerun.loader.tensors.weight_cache import WeightCache
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Backend, Matrix
from forerun.ops.arrays import HostArray, to_float32
from forerun.ops.formats import Weight, WeightFormat


class Linear(NamedTuple):
    matrix: Matrix
    bias: HostArray | None = None


class Norm(NamedTuple):
    weight: HostArray
    bias: HostArray | None = None  # a layer norm has one, and an RMS norm does not


class WeightLoader(NamedTuple):
    """The modules whose names start with `prefix`."""

    checkpoint: Tensors
    spec: DecoderSpec
    plan: WeightPlan
    prefix: str = ""
    cache: WeightCache | None = None

    @property
    def backend(self) -> Backend:
        return self.plan.backend

    def under(self, prefix: str) -> "WeightLoader":
        return self._replace(prefix=self.prefix + prefix)

    def has(self, name: str) -> bool:
        return self.checkpoint.has(self.prefix + name)

    def tensor(self, name: str, *shape: int) -> HostArray:
        return self.checkpoint.tensor(self.prefix + name, *shape)

    def vector(self, name: str, size: int) -> HostArray:
        return to_float32(self.tensor(name, size))

    def norm(self, module: str, size: int) -> Norm:
        weight = self.vector(f"{module}.weight", size) + np.float32(self.spec.norm_offset)
        return Norm(weight, self.vector(f"{module}.bias", size) if self.spec.layer_norms else None)

    def weight(self, module: str, outputs: int, inputs: int) -> Weight:
        return self.checkpoint.weight(self.prefix + module, outputs, inputs, self.spec.names.transposed)

    def linear(self, modules: Sequence[str], outputs: Sequence[int], inputs: int, has_bias: bool = False) -> Linear:
        """One module holds all of the outputs, or there is one for each part."""
        sizes = list(zip(modules, outputs if len(modules) > 1 else [sum(outputs)], strict=True))
        bias = np.concatenate([self.vector(f"{module}.bias", count) for module, count in sizes]) if has_bias else None
        matrix = self.matrix(modules[0], lambda: [self.weight(module, count, inputs) for module, count in sizes])
        return Linear(matrix, bias)

    def table(self, module: str) -> Matrix:
        shape = self.spec.vocabulary, self.spec.hidden
        return self.matrix(module, lambda: [self.checkpoint.table(self.prefix + module, *shape)], keeps_8_bits=True)

    def matrix(self, name: str, read: Callable[[], Sequence[Weight]], keeps_8_bits: bool = False) -> Matrix:
        """`name` is its key in the cache of packed weights."""

        def make() -> Matrix:
            parts = read()
            # What a quantised file left in floating point keeps 8 bits too, unless it is stacked with the rest.
            was_left = self.checkpoint.quantization and not any(WeightFormat.of(one).is_quantized for one in parts)
            return (self.plan.with_8_bits if keeps_8_bits or was_left else self.plan).matrix(parts)

        return self.cache.matrix(self.prefix + name, make) if self.cache else make()
