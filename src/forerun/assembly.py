"""Puts an engine together from a loaded target and the user's options."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from forerun import machine
from forerun.cache import KVBudget
from forerun.draft import Budget, Drafter, Setting
from forerun.drafters import Options, build_drafter, check_drafter, methods_of
from forerun.engine import MAX_PASS_ROWS, Engine, Scheduler
from forerun.errors import ModelError, OptionError, check_choice, check_integer, check_number
from forerun.models import Checkpoint, Decoder, ForwardPass
from forerun.notices import notice
from forerun.ops import PAGE_SLOTS
from forerun.planner import AutoPlanner, FixedPlanner, Planner, measure_costs, parse_tree
from forerun.suffix.corpus import Corpus, Text

_KV_DTYPES = {"float16": torch.float16, "float32": torch.float32}
_IDLE_BYTES = 250_000_000  # the most that the caches grow by for reuse alone, unless the user sets their size


@dataclass(frozen=True)
class EngineOptions:
    """Checked on creation, so that a slip costs no download."""

    drafter: str | Drafter
    drafter_options: Options
    tree: str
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
        check_choice("verify", self.verify, ("match",))
        check_choice("kv_dtype", self.kv_dtype, _KV_DTYPES)
        if self.max_model_len is not None:
            check_integer("max_model_len", self.max_model_len, 2)
        if self.kv_cache_gb is not None:
            check_number("kv_cache_gb", self.kv_cache_gb, 0, 10_000, above=True)

    def open_corpus(self, model: Checkpoint) -> Corpus | None:
        return None if self.corpus is None else Corpus(self.corpus, model.tokenizer.get_vocab())

    def check_fits(self, model: Checkpoint) -> None:
        if (self.max_model_len or 0) > model.spec.max_positions:
            raise OptionError(
                f"max_model_len is {self.max_model_len}, but {model.name} has {model.spec.max_positions} positions"
            )


class Assembly(NamedTuple):
    engine: Engine
    drafter_name: str
    max_length: int


def assemble(target: Decoder, options: EngineOptions, corpus: Sequence[Text]) -> Assembly:
    # By default the caches may grow into half of the memory that the target left.
    cap = machine.available_memory() // 2 if options.kv_cache_gb is None else int(options.kv_cache_gb * 1e9)
    kv = KVBudget(cap, _KV_DTYPES[options.kv_dtype], _IDLE_BYTES if options.kv_cache_gb is None else cap)
    cache = target.new_cache(kv)
    name, drafter = build_drafter(options.drafter, options.drafter_options, Setting(target, kv, corpus))
    max_length = _max_length(target.checkpoint, options, kv)
    forward = ForwardPass(target, cache, MAX_PASS_ROWS, drafter.taps if drafter else ())

    fixed = parse_tree(options.tree)
    if drafter is None and fixed and fixed.rows > 1:
        notice(f"there is no drafter, so the tree {options.tree} has no effect")
    planner: Planner
    if drafter and not fixed:
        planner = AutoPlanner(measure_costs(forward, cache))
    else:
        planner = FixedPlanner(fixed or Budget(rows=1, depth=0, width=0))
    return Assembly(Engine(target, forward, Scheduler(cache, drafter), drafter, planner), name, max_length)


def _max_length(model: Checkpoint, options: EngineOptions, kv: KVBudget) -> int:
    """The cache must hold any one sequence, or a reply would stop at a length that depends on its neighbours."""
    wanted, room = options.max_model_len or model.spec.max_positions, kv.pages * PAGE_SLOTS
    if wanted <= room:
        return wanted
    shortage = f"a KV cache of {kv.cap_bytes / 1e9:.3g} GB holds {room} tokens"
    if options.max_model_len is None and room:
        notice(f"{shortage}, so that is the limit, and not the model's {wanted}; kv_cache_gb raises it")
        return room
    error = ModelError if options.kv_cache_gb is None else OptionError
    raise error(f"{shortage}, not {wanted}; raise kv_cache_gb or lower max_model_len")
