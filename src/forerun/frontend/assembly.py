"""Puts an engine together from a loaded target and the user's options."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from forerun import system
from forerun.cache import BlockTable, KVBudget, KVCache
from forerun.draft import Budget, DrafterContext
from forerun.drafters.merge.merged import MergedDrafter, taps_of
from forerun.engine import MAX_PASS_ROWS, Engine, Scheduler
from forerun.engine.encoder_cache import EncoderCache
from forerun.errors import ModelError, OptionError
from forerun.frontend.args import EngineArgs
from forerun.frontend.config import EngineConfig
from forerun.frontend.prompt_cache import persist
from forerun.loader import Checkpoint
from forerun.models import Model
from forerun.ops import warmup
from forerun.planner import AutoPlanner, ChainPlanner, DraftPolicy, FixedPlanner, PassCosts, Planner, pass_costs
from forerun.suffix.corpus import TokenArray
from forerun.utils.core_lock import CoreLock
from forerun.utils.log import notice
from forerun.utils.progress import doing

_TARGET_SHARE = 0.75  # of the caches' memory, when that decides the length limit
_GPU_CACHE_SHARE = 0.7  # of what the drafter and the buffers leave, at most, since a cache grows in steps
_IDLE_BYTES = 250_000_000  # the most that the caches grow by for reuse alone, unless the user sets their size


class Assembly(NamedTuple):
    engine: Engine
    drafter_name: str
    max_length: int
    costs: Callable[[], PassCosts]  # measured when first asked for


def assemble(
    target: Model, config: EngineConfig, corpus: Sequence[TokenArray], clock: Callable[[], float] = time.perf_counter
) -> Assembly:
    options, fixed = config.args, config.tree
    cap = _default_cache_bytes(target) if options.kv_cache_gb is None else int(options.kv_cache_gb * 1e9)
    kv = KVBudget(cap, options.kv_dtype, _IDLE_BYTES if options.kv_cache_gb is None else cap)
    cache = target.new_cache(kv)
    max_length = _max_length(target.checkpoint, options, kv, cache)
    cache.require(max_length)
    running: dict[Any, BlockTable] = {}
    policy, trusts_code = DraftPolicy(), target.checkpoint.trusts_code
    context = DrafterContext(
        target, kv, cache, running, corpus, lambda: clock() - warmup.seconds, trusts_code, policy.spare_seconds
    )
    # If it can check no drafts, loading it gave the reason.
    name, sources = ("none", {}) if target.speculation == "none" else config.drafter.build(context)
    system.release_freed_memory()
    if not kv.has_room_for_drafters:
        raise OptionError(
            f"a KV cache of {cap / 1e9:.3g} GB leaves none for {name}; raise kv_cache_gb or lower max_model_len"
        )
    if config.prompt_cache:
        persist(config.prompt_cache, target, kv, name, options)
    forward = target.bind(cache, MAX_PASS_ROWS, taps_of(sources.values()))
    if target.backend.has_own_memory and options.kv_cache_gb is None:
        kv.lower_cap(int(_GPU_CACHE_SHARE * target.backend.free_memory()))

    if not sources and fixed and fixed.rows > 1:
        notice(f"there is no drafter, so the tree {options.tree} has no effect")
    costs = functools.cache(lambda: pass_costs(target, forward, cache, clock))
    plain = Budget(rows=1, depth=0, width=0)
    with doing("measuring what a pass costs on this machine"), CoreLock():
        planner: Planner = AutoPlanner(costs()) if sources and not fixed else FixedPlanner(fixed or plain)
    if target.speculation == "chains":
        planner = ChainPlanner(planner)
    drafter = MergedDrafter(sources, target.spec.vocabulary, policy, context.clock) if sources else None
    encoder = EncoderCache(target.tower, options.kv_dtype, clock) if target.tower else None
    scheduler = Scheduler(cache, running, drafter, target.backend, encoder)
    return Assembly(Engine(target, forward, scheduler, drafter, planner, clock), name, max_length, costs)


def _default_cache_bytes(target: Model) -> int:
    """Half of the memory that the target left. On the host, each cache maps its most at once, and so do the buffers."""
    half = target.backend.free_memory() // 2
    return half if target.backend.has_own_memory else int(min(half, system.address_space() / 4))


def _max_length(model: Checkpoint, options: EngineArgs, kv: KVBudget, cache: KVCache) -> int:
    """The cache must hold any one sequence. The limit is the same with any drafter, or it would change the text."""
    share = 1 if options.max_model_len else _TARGET_SHARE
    wanted, room = (
        options.max_model_len or min(model.preset.max_length or model.spec.max_positions, model.spec.max_positions),
        cache.longest(int(kv.cap_bytes * share) // cache.stores.page_bytes),
    )
    if wanted <= room:
        return wanted
    shortage = f"a KV cache of {kv.cap_bytes / 1e9:.3g} GB holds {room} tokens"
    if options.max_model_len is None and room:
        notice(f"{shortage}, so that is the limit, and not the model's {wanted}; kv_cache_gb raises it")
        return room
    error = ModelError if options.kv_cache_gb is None else OptionError
    raise error(f"{shortage}, not {wanted}; raise kv_cache_gb or lower max_model_len")
