"""Puts an engine together from a loaded target and the user's options."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from forerun.cache import BlockTable, KVBudget, pages_for
from forerun.draft import Budget, Drafter, DrafterContext
from forerun.drafters import Options, build_drafter, check_drafter, methods_of
from forerun.engine import MAX_PASS_ROWS, Engine, Scheduler
from forerun.errors import ModelError, OptionError, check_choice, check_integer, check_number
from forerun.loader import Checkpoint
from forerun.models import Model
from forerun.ops import PAGE_SLOTS, WeightFormat, warmup
from forerun.planner import AutoPlanner, ChainPlanner, FixedPlanner, PassCosts, Planner, parse_tree, pass_costs
from forerun.sampling import VERIFY_RULES
from forerun.suffix.corpus import Corpus, TokenArray
from forerun.utils import hardware
from forerun.utils.log import notice
from forerun.utils.progress import doing

_KV_DTYPES = ("float16", "float32")
_TARGET_SHARE = 0.75  # of the caches' memory, when that decides the length limit
_GPU_CACHE_SHARE = 0.7  # of what the drafter and the buffers leave, at most, since a cache grows in steps
_IDLE_BYTES = 250_000_000  # the most that the caches grow by for reuse alone, unless the user sets their size


@dataclass(frozen=True)
class EngineOptions:
    """Checked on creation, so that a slip costs no download."""

    drafter: str | Drafter
    drafter_options: Options
    tree: str | os.PathLike[str]
    verify: str
    max_model_len: int | None
    kv_cache_gb: float | None
    kv_dtype: str
    corpus: str | os.PathLike[str] | None

    def __post_init__(self) -> None:
        check_drafter(self.drafter, self.drafter_options)
        if self.corpus is not None and "suffix" not in methods_of(self.drafter):
            raise OptionError(
                f"a corpus is for the drafter suffix, and the drafter is {self.drafter!r}; add suffix, or use auto"
            )
        parse_tree(self.tree)
        check_choice("verify", self.verify, VERIFY_RULES)
        check_choice("kv_dtype", self.kv_dtype, _KV_DTYPES)
        if self.max_model_len is not None:
            check_integer("max_model_len", self.max_model_len, 2)
        if self.kv_cache_gb is not None:
            check_number("kv_cache_gb", self.kv_cache_gb, 0, 10_000, above=True)

    def open_corpus(self, model: Checkpoint) -> Corpus | None:
        return None if self.corpus is None else Corpus(self.corpus, model.tokenizer.get_vocab())

    def check_fits(self, model: Checkpoint) -> None:
        if (self.max_model_len or 0) > (positions := model.spec.stretched_positions):
            raise OptionError(f"max_model_len is {self.max_model_len}, but {model.name} has {positions} positions")


class Assembly(NamedTuple):
    engine: Engine
    drafter_name: str
    max_length: int
    costs: Callable[[], PassCosts]  # measured when first asked for


def assemble(
    target: Model, options: EngineOptions, corpus: Sequence[TokenArray], clock: Callable[[], float] = time.perf_counter
) -> Assembly:
    cap = _default_cache_bytes(target) if options.kv_cache_gb is None else int(options.kv_cache_gb * 1e9)
    kv = KVBudget(cap, WeightFormat(options.kv_dtype), _IDLE_BYTES if options.kv_cache_gb is None else cap)
    cache = target.new_cache(kv)
    max_length = _max_length(target.checkpoint, options, kv)
    kv.least_target_pages = pages_for(max_length)
    wanted = "none" if target.speculation == "none" else options.drafter  # loading it gave the reason
    running: dict[Any, BlockTable] = {}
    name, drafter = build_drafter(
        wanted,
        options.drafter_options,
        DrafterContext(target, kv, cache, running, corpus, lambda: clock() - warmup.seconds),
    )
    if len(kv.page_bytes) > 1 and kv.pages(1) == 0:
        raise OptionError(
            f"a KV cache of {cap / 1e9:.3g} GB leaves none for {name}; raise kv_cache_gb or lower max_model_len"
        )
    forward = target.bind(cache, MAX_PASS_ROWS, drafter.taps if drafter else ())
    if target.backend.gpu and options.kv_cache_gb is None:
        kv.cap_bytes = min(cap, int(_GPU_CACHE_SHARE * target.backend.free_memory()))

    fixed = parse_tree(options.tree)
    if drafter is None and fixed and fixed.rows > 1:
        notice(f"there is no drafter, so the tree {options.tree} has no effect")
    costs = functools.cache(lambda: pass_costs(target, forward, cache, clock))
    plain = Budget(rows=1, depth=0, width=0)
    with doing("measuring what a pass costs on this machine"):
        planner: Planner = AutoPlanner(costs()) if drafter and not fixed else FixedPlanner(fixed or plain)
    if target.speculation == "chains":
        planner = ChainPlanner(planner)
    return Assembly(
        Engine(target, forward, Scheduler(cache, running, drafter, target.backend), drafter, planner, clock),
        name,
        max_length,
        costs,
    )


def _default_cache_bytes(target: Model) -> int:
    """Half of the memory that the target left. On the host, each cache maps its most at once, and so do the buffers."""
    half = target.backend.free_memory() // 2
    return half if target.backend.gpu else int(min(half, hardware.address_space() / 4))


def _max_length(model: Checkpoint, options: EngineOptions, kv: KVBudget) -> int:
    """The cache must hold any one sequence. The limit is the same with any drafter, or it would change the text."""
    share = 1 if options.max_model_len else _TARGET_SHARE
    wanted, room = (
        options.max_model_len or model.spec.max_positions,
        int(kv.cap_bytes * share) // kv.page_bytes[0] * PAGE_SLOTS,
    )
    if wanted <= room:
        return wanted
    shortage = f"a KV cache of {kv.cap_bytes / 1e9:.3g} GB holds {room} tokens"
    if options.max_model_len is None and room:
        notice(f"{shortage}, so that is the limit, and not the model's {wanted}; kv_cache_gb raises it")
        return room
    error = ModelError if options.kv_cache_gb is None else OptionError
    raise error(f"{shortage}, not {wanted}; raise kv_cache_gb or lower max_model_len")
