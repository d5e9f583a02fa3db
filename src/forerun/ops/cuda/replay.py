"""Runs a list of launches as one CUDA graph for each bucket of rows."""

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from forerun.ops import warmup
from forerun.ops.base import Span
from forerun.ops.cuda.table import bucket, tabulate
from forerun.ops.gpu import Gpu, upload, without_collection
from forerun.ops.tensors import TensorStore
from forerun.system import usable_cores

_LEAST_TABLE = 16_384

Grid = Callable[[int], tuple[tuple[int, ...], dict[str, Any]]]  # from a bucket to the grid and any further arguments


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    # Left alone, the compiler may fuse a multiply and an add for one height of tile and not for another.
    kernel.run(**{"warmup": False} | arguments, grid=grid, enable_fp_fusion=False)


@dataclass
class Launch:
    """An argument that is a function is called at each capture, for a tensor that may have moved since the last."""

    kernel: Any
    shape: Grid
    arguments: dict[str, Any] = field(default_factory=dict)

    def __call__(self, rows: int, only_compiles: bool = False) -> None:
        grid, more = self.shape(rows)
        current = {name: value() if callable(value) else value for name, value in self.arguments.items()}
        launch(self.kernel, grid, **current, **more, warmup=only_compiles)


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
        self._tile_heights = 2**31, 2**31
        self._graphs: dict[tuple[int, int], Callable[[], None] | None] = {}
        self._captured: object = None

    def fit_tiles(self, body_height: int, tail_height: int) -> None:
        self._tile_heights = min(self._tile_heights[0], body_height), min(self._tile_heights[1], tail_height)

    def run(self, spans: Sequence[Span]) -> None:
        table = tabulate(spans, *self._tile_heights)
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
                if buckets not in self._graphs:  # in a copy, since an error leaves Triton's mode set
                    contextvars.copy_context().run(self._compile, buckets)
                self._launch(buckets)  # which loads the kernels, as a capture may not
                self._graphs[buckets] = None
                if self.may_capture and table.rows:
                    self._graphs[buckets] = self._gpu.capture(lambda: self._launch(buckets), self._uses_cublas)

    def _compile(self, buckets: tuple[int, int]) -> None:
        """On all cores, since each kernel that is not in Triton's cache takes about a second."""
        # A kernel's code depends on the capability of the compiling thread's current GPU.
        pool = ThreadPoolExecutor(usable_cores(), initializer=self._gpu.make_current)
        # Some versions of Python cannot parse in several threads if the collector runs meanwhile.
        with without_collection(), pool, triton.AsyncCompileMode(pool):
            for step, on_outputs in self.steps:
                if isinstance(step, Launch) and buckets[on_outputs]:
                    step(buckets[on_outputs], only_compiles=True)

    def _launch(self, buckets: tuple[int, int]) -> None:
        for step, on_outputs in self.steps:
            if rows := buckets[on_outputs]:
                step(rows)
