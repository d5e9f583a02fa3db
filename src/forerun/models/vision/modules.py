"""The products and norms that a tower is made of. Each records its operators, and returns the buffer that it fills."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from forerun.cache import pages_for
from forerun.loader.vision.spec import VisionCheckpoint
from forerun.models.recorder import record_norm
from forerun.models.weight_loader import Norm
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Backend, Matrix, Program, Span
from forerun.ops.arrays import HostArray, aligned_empty
from forerun.ops.formats import take_outputs


class Linear(NamedTuple):
    matrix: Matrix
    outputs: int
    bias: HostArray | None = None
    bounds: tuple[float, ...] = ()  # the least and the most of its inputs, and then of its outputs


class Loader(NamedTuple):
    files: VisionCheckpoint
    plan: WeightPlan

    def linear(
        self,
        module: str,
        outputs: int,
        inputs: int,
        has_bias: bool = False,
        rows: slice | HostArray = slice(None),
        is_clamped: bool = False,
    ) -> Linear:
        """With only these `rows` of its outputs, in this order."""
        weights = take_outputs(self.files.weight(module, outputs, inputs), rows)
        bias = self.files.floats(f"{module}.bias", outputs)[rows] if has_bias else None
        names = (f"{module}.{side}_{end}" for side in ("input", "output") for end in ("min", "max"))
        bounds = tuple(float(self.files.floats(name, 1)[0]) for name in names if is_clamped)
        return Linear(self.plan.matrix([weights]), weights.shape[0], bias, bounds)

    def norm(self, module: str, width: int, has_bias: bool = True) -> Norm:
        weight = self.files.floats(f"{module}.weight", width)
        return Norm(weight, self.files.floats(f"{module}.bias", width) if has_bias else None)


class Workspace:
    """Runs operators on a few rows at a time. Its buffers are used again, so they stay in the processor's cache."""

    def __init__(self, backend: Backend, max_rows: int, eps: float) -> None:
        self._backend, self._max_rows, self._eps = backend, max_rows, eps
        self._buffers: dict[tuple[str, int], HostArray] = {}
        self.program: Program

    @contextmanager
    def running(self, rows: int, end: int | None = None) -> Iterator[None]:
        """What is recorded within is then run, as the rows that end at this slot."""
        self.program, end = self._backend.program(), end or rows
        yield
        self.program.run([Span([0] * rows, end - rows, range(pages_for(end)))])

    def buffer(self, use: str, width: int) -> HostArray:
        if (use, width) not in self._buffers:
            self._buffers[use, width] = aligned_empty(self._max_rows, width)
        return self._buffers[use, width]

    def norm(self, x: HostArray, norm: Norm, eps: float | None = None) -> HostArray:
        record_norm(self.program, x, norm, eps or self._eps, out := self.buffer("normed", x.shape[1]))
        return out

    def linear(self, x: HostArray, linear: Linear, out: HostArray | str, accumulate: bool = False) -> HostArray:
        """`out` is a buffer, or the use of one."""
        out = self.buffer(out, linear.outputs) if isinstance(out, str) else out
        if linear.bounds:
            self.program.clamp(x, linear.bounds[0], linear.bounds[1], x := self.buffer("clamped", x.shape[1]))
        self.program.linear(x, linear.matrix, out, linear.bias, accumulate)
        if linear.bounds:
            self.program.clamp(out, linear.bounds[2], linear.bounds[3], out)
        return out


def ones(width: int) -> Norm:
    """An RMS norm with no weight."""
    return Norm(np.ones(width, np.float32))
