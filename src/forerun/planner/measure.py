"""Measures the cost of passes, once for each machine, model and setting."""

import contextlib
import functools
import hashlib
import json
import math
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from forerun.cache import BlockTable, KVCache, pages_for
from forerun.models import Model, Pass
from forerun.ops import PAGE_SLOTS, Backend, KVShape, Span
from forerun.planner.base import Load
from forerun.planner.costs import PassCosts
from forerun.planner.experts import ExpertCosts
from forerun.utils.files import cache_folder, write_atomically
from forerun.utils.log import notice

Clock = Callable[[], float]

_SIZES = (1, 4, 6, 8, 10, 12, 14, 18, 24, 32, 48, 64)
_LARGE_SIZES = (1, 16, 32, 64, 128, 256, 512, 1024)  # for offloading, and the ends of a GPU's buckets
_PATIENCE = 20.0  # seconds; an offloaded pass is slow, and steady enough to be timed once
_HOPELESS = 2.5  # no tree wins back a pass this many times dearer than one row; sizes beyond are extrapolated
_ROUNDS = 3
_STRIDE = 97
# Attention is timed on more keys than a processor's cache holds, and for a tree of the usual size.
_CONTEXT, _LAYERS, _ATTENTION_ROWS = 1024, 8, 6
_BEYOND_CACHES, _LONGEST_CONTEXT = 100_000_000, 8192  # bytes; tokens
_GPU_SCALE = 4  # times the context, to outweigh the launches
_VERSION = 8  # rises whenever the kernels or the method change the figures
_MAX_AGE = 30 * 24 * 3600
_MAX_DRIFT = 2.5  # if one row has become this many times dearer or cheaper, it is another machine


def pass_costs(target: Model, forward: Pass, cache: KVCache, clock: Clock = time.perf_counter) -> PassCosts:
    """From the cache on disk, unless that is missing, stale or damaged."""
    key = _key(target, cache)
    path = cache_folder() / f"costs-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    slots, compiled = BlockTable(), set[int]()
    experts_read: dict[int, int | None] = {}
    wanted, patience = (
        (_LARGE_SIZES, _PATIENCE) if target.backend.is_launch_bound or target.offloaded_layers else (_SIZES, math.inf)
    )

    def time_pass(rows: int) -> float:
        # Different tokens, as in a draft: in a mixture of experts, equal ones would share their experts.
        tokens = [(1 + row) * _STRIDE % target.spec.vocabulary for row in range(rows)]
        spans = [slots.span(tokens, 0, outputs=rows)]
        if rows not in compiled and target.backend.verifies_on_device:
            compiled.add(rows)
            forward.run(spans)
        seconds = _timed(clock, target.backend, lambda: forward.run(spans))
        experts_read[rows] = forward.experts_read
        return seconds

    try:
        sizes = [rows for rows in wanted if rows < target.spec.max_positions and cache.reserve(slots, rows)]
        one_row = min(time_pass(1) for _ in range(2))  # the first pass pays for fresh memory
        costs = _read(path, key)
        if costs is None or not 1 / _MAX_DRIFT < one_row / costs.points[1] < _MAX_DRIFT:
            points = _time_sizes(sizes, time_pass, patience)
            if experts_read[1] and (experts := ExpertCosts.of(target.spec, points[1])):
                read = {rows: experts(Load(rows, 0, 0, experts=experts_read[rows])) for rows in points}
                points = {rows: max(seconds - read[rows], points[1]) for rows, seconds in points.items()}
            costs = PassCosts(points, *_time_attention(target, cache, clock), _time_state(target, slots, cache, clock))
            if len(sizes) == len(wanted):  # a curve that a tiny cache cut short is no use to the next run
                _write(path, key, costs)
        costs.experts = ExpertCosts.of(target.spec, costs.points[1]) if experts_read[1] else None
        return costs
    finally:
        cache.release(slots)


def _timed(clock: Clock, backend: Backend, run: Callable[[], object]) -> float:
    backend.wait()
    began = clock()
    run()
    backend.wait()
    return max(clock() - began, 1e-9)


def _time_sizes(sizes: list[int], time_pass: Callable[[int], float], patience: float) -> dict[int, float]:
    """Medians, since the knee of the curve moves with the memory bandwidth that the machine usually has."""
    seconds: dict[int, list[float]] = {}
    for rows in sizes:
        seconds[rows] = [time_pass(rows)]
        if rows >= 12 and seconds[rows][0] > _HOPELESS * seconds[1][0]:
            break
    for _ in range(_ROUNDS - 1 if sum(map(sum, seconds.values())) < patience else 0):
        for rows, times in seconds.items():
            times.append(time_pass(rows))
    return {rows: statistics.median(times) for rows, times in seconds.items()}


def _time_state(target: Model, slots: BlockTable, cache: KVCache, clock: Clock) -> float:
    """A pass reads and writes each sequence's recurrent state, as a copy does."""
    if not (slots.state and cache.layout.state):
        return 0.0
    copy = functools.partial(target.backend.recurrent_state(cache.layout.state).copy_from, slots.state)
    return min(_timed(clock, target.backend, copy) for _ in range(_ROUNDS))


def _time_attention(target: Model, cache: KVCache, clock: Clock) -> tuple[float, float]:
    """Attention matters only in long texts, where layers with a window count for little beside the others."""
    shapes = [shape for kind, shape in cache.stores.shapes.items() if not kind.window] or cache.stores.shapes.values()
    each = [_time_layers(target, shape, clock) for shape in shapes]
    return sum(per_cached for per_cached, _ in each), sum(per_pair for _, per_pair in each)


def _time_layers(target: Model, shape: KVShape, clock: Clock) -> tuple[float, float]:
    """By itself, since within a whole pass it would be lost in the noise, and less what it takes with no context."""
    backend, (layers, kv_heads, dim, _) = target.backend, shape
    context, repeats = _CONTEXT * _GPU_SCALE, _LAYERS
    if not backend.is_launch_bound:
        filling = PAGE_SLOTS * _BEYOND_CACHES // backend.kv_page_bytes(shape._replace(layers=repeats))
        context = max(min(filling, _LONGEST_CONTEXT, target.spec.max_positions), _CONTEXT)
    pages = range(pages_for(context + _ATTENTION_ROWS))
    program, store = backend.program(), backend.kv_store(shape._replace(layers=repeats), len(pages))
    qkv, out = (program.buffer(_ATTENTION_ROWS, heads * dim) for heads in (target.heads + 2 * kv_heads, target.heads))
    qkv[:] = 0
    for layer in range(repeats):
        program.attention(qkv, store, layer, 1.0, out)

    def seconds(rows: int, start: int, tries: int = 5) -> float:
        return min(_timed(clock, backend, lambda: program.run([Span([0] * rows, start, pages)])) for _ in range(tries))

    seconds(1, 0, tries=1)
    store.move([0] * context, range(context))
    one, many = (
        max(seconds(rows, context) - seconds(rows, 0), 0) * layers / repeats / context for rows in (1, _ATTENTION_ROWS)
    )
    per_pair = max(many - one, 0) / (_ATTENTION_ROWS - 1)
    return max(one - per_pair, 0), per_pair


def _key(target: Model, cache: KVCache) -> str:
    backend, shape = target.backend, (target.spec, *cache.stores.shapes.values())
    model = type(target).__name__, target.weight_format, target.offloaded_layers, target.plan[1:]
    return repr((version("forerun"), backend.hardware, backend.name, backend.threads, model, shape))


def _read(path: Path, key: str) -> PassCosts | None:
    """Figures that are merely off need no check, since the planner corrects them as it runs."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        saved: Any = json.loads(path.read_bytes())
        points = {int(rows): float(seconds) for rows, seconds in saved["seconds_by_rows"]}
        attention = float(saved["per_cached"]), float(saved["per_pair"]), float(saved["per_sequence"])
        is_usable = len(points) > 1 and min(points) == 1 and all(0 < x < math.inf for x in points.values())
        is_current = (saved["version"], saved["key"]) == (_VERSION, key) and 0 <= time.time() - saved["time"] < _MAX_AGE
        if is_current and is_usable and all(0 <= x < math.inf for x in attention):
            return PassCosts(points, *attention)
    return None


def _write(path: Path, key: str, costs: PassCosts) -> None:
    saved = {"version": _VERSION, "key": key, "time": time.time(), "seconds_by_rows": list(costs.points.items())}
    saved |= {"per_cached": costs.per_cached, "per_pair": costs.per_pair, "per_sequence": costs.per_sequence}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(saved).encode())
    except OSError as error:
        notice(
            f"pass costs will be measured at each start: "
            f"{path.parent} cannot be written ({error.strerror}); set FORERUN_CACHE_DIR"
        )
