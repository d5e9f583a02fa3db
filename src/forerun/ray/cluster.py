"""Runs the lines of `forerun batch` on a cluster. Only this process reads and writes the job's files."""

import itertools
import logging
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow
import ray
import ray.data
from ray.exceptions import RayError

from forerun.batch.lines import Line, Result
from forerun.batch.prompts import RowSettings
from forerun.batch.worker import Worker, check_rows
from forerun.errors import ForerunError, OptionError, one_line
from forerun.ray.fleet import Fleet, own_errors
from forerun.utils.log import notice

_BLOCK_LINES = 4096  # in each object that goes to Ray's store, which spills to the disk
_LEAST_BATCH, _MOST_BATCH = 8, 64
_BATCHES_FOR_A_NODE = 16  # so that the nodes finish at about the same time


class Cluster:
    def __init__(self, arguments: Mapping[str, Any], rows: RowSettings | None) -> None:
        self._fleet = Fleet(arguments, partial(check_rows, settings=rows) if rows else None)
        self._name, self._rows = str(arguments["model"]), rows
        count, device = len(self._fleet.nodes), self._fleet.expected.device
        notice(f"the nodes ({count}) have the same model, and give the same bits on {device}")

    def identity(self) -> dict[str, str]:
        return self._fleet.expected.model

    def answer(self, lines: Iterable[Line]) -> Iterator[tuple[int, Result]]:
        blocks, count, pickled = [], 0, map(pickle.dumps, lines)
        while block := list(itertools.islice(pickled, _BLOCK_LINES)):
            blocks.append(ray.put(_table_of(block)))
            count += len(block)
        if not blocks:
            return
        size = min(max(count // (_BATCHES_FOR_A_NODE * len(self._fleet.nodes)), _LEAST_BATCH), _MOST_BATCH)
        results = self._fleet.map_batches(ray.data.from_arrow_refs(blocks), _Stage, size, self._name, self._rows)
        for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from map(pickle.loads, batch["pickled"].to_pylist())


class _Stage:
    def __init__(self, fleet: Fleet, name: str, rows: RowSettings | None) -> None:
        self._worker = Worker(fleet.load(), name, rows)

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        lines = map(pickle.loads, batch["pickled"].to_pylist())
        return _table_of(list(map(pickle.dumps, self._worker.answer(lines))))


def _table_of(pickled: list[bytes]) -> pyarrow.Table:
    return pyarrow.table({"pickled": pyarrow.array(pickled, pyarrow.large_binary())})


@contextmanager
def connected(address: str, arguments: Mapping[str, Any], rows: RowSettings | None) -> Iterator[Cluster]:
    if address.startswith("ray://"):
        raise OptionError("Ray Data does not work through ray://; run this on a node of the cluster, with --ray auto")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")  # in case the address starts a cluster
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise OptionError(f"there is no Ray cluster at {address}: {one_line(error)}") from None
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    try:
        with own_errors():
            yield Cluster(arguments, rows)
    except RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise ForerunError(f"the cluster failed: {cause}; the same command resumes the job") from None
    finally:
        ray.shutdown()
