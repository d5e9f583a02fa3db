"""Runs a list of launches as one CUDA graph for each bucket of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forerun.ops import warmup
from forerun.ops.base import Span
from forerun.ops.cuda.table import tabulate
from forerun.ops.gpu import Gpu, upload
from forerun.ops.tensors import TensorStore

_LEAST_TABLE = 16_384

Grid = Callable[[int], tuple[tuple[int, ...], dict[str, Any]]]  # from a bucket to the grid and any further arguments


def bucket(rows: int) -> int:
    """The rows that a pass is launched for. Those beyond its own are padding: our kernels leave them alone."""
    return rows and 1 << (rows - 1).bit_length()


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    # Left alone, the compiler may fuse a multiply and an add for one height of tile and not for another.
    kernel[grid](**arguments, enable_fp_fusion=False)


@dataclass
class Launch:
    """An argument that is a function is called at each capture, for a tensor that may have moved since the last."""

    kernel: Any
    shape: Grid
    arguments: dict[str, Any] = field(default_factory=dict)

    def __call__(self, rows: int) -> None:
        grid, more = self.shape(rows)
        current = {name: value() if callable(value) else value for name, value in self.arguments.items()}
        launch(self.kernel, grid, **current, **more)


@dataclass
class DeviceTable:
    """Launches refer to this, and not to their owner, so that a dropped program frees its memory at once."""

    numbers: Tensor

    def whole(self) -> Tensor:
        return self.numbers

    def count_of_outputs(self) -> Tensor:
        return self.numbers[1:]


class Replayer:
    def __init__(self, gpu: Gpu, uses_cublas: bool) -> None:
        self._gpu, self._uses_cublas = gpu, uses_cublas
        self.table = DeviceTable(torch.zeros(_LEAST_TABLE, dtype=torch.int32, device=gpu.device))
        self.steps: list[tuple[Callable[[int], None], bool]] = []  # each with whether it runs on the outputs alone
        self.stores: set[TensorStore] = set()
        self.may_capture = True
        self.most_rows = self.most_outputs = self.vocabulary = 2**31
        self._graphs: dict[tuple[int, int], Callable[[], None] | None] = {}
        self._captured: object = None

    def run(self, spans: Sequence[Span]) -> None:
        table = tabulate(spans)
        if table.rows > self.most_rows or table.outputs > self.most_outputs:
            raise ValueError("the batch has more rows than the buffers")
        if table.last_token >= self.vocabulary:
            raise ValueError("a token id is outside the vocabulary")
        buckets = bucket(table.rows), bucket(table.outputs)
        with self._gpu.lock():
            for store in self.stores:
                store.reach(table.last_page)
            if len(table.numbers) > len(self.table.numbers):
                self.table.numbers = self.table.numbers.new_zeros(2 * len(table.numbers))
            numbers = torch.from_numpy(np.array(table.numbers, np.int32))
            upload(numbers, self._gpu.device, self.table.numbers[: len(numbers)])
            # A graph holds addresses, and one of these changes whenever one of them does.
            sizes = len(self.table.numbers), [store.moves for store in self.stores], len(self.steps)
            if sizes != self._captured:
                self._graphs, self._captured = {}, sizes
            if replay := self._graphs.get(buckets):
                replay()
                return
            with warmup.counted(buckets not in self._graphs):
                self._launch(buckets)  # which compiles the kernels, as a capture may not
                self._graphs[buckets] = None
                if self.may_capture and table.rows:
                    self._graphs[buckets] = self._gpu.capture(lambda: self._launch(buckets), self._uses_cublas)

    def _launch(self, buckets: tuple[int, int]) -> None:
        for step, on_outputs in self.steps:
            if rows := buckets[on_outputs]:
                step(rows)
