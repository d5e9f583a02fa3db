"""Runs the target on a step's rows, from the first layer or from where a drafter left them."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from forerun.cache import KVCache
from forerun.engine.scheduler import ScheduledSequence
from forerun.models import Model, Pass, Tap
from forerun.models.split_pass import SplitPass
from forerun.ops import Span
from forerun.ops.arrays import Array
from forerun.utils.log import notice


class ModelOutput(NamedTuple):
    logits: Array
    taps: Mapping[Tap, Array]
    share: float = 1.0  # of a whole pass's time
    experts_read: int | None = None


class ModelRunner:
    def __init__(self, target: Model, forward: Pass, cache: KVCache, max_rows: int, taps: tuple[Tap, ...]) -> None:
        self._forward = forward

        @functools.cache
        def split(layer: int) -> SplitPass | None:
            if target.decoder and all(tap.layer >= layer for tap in taps):
                return SplitPass(target.decoder, cache, max_rows, taps, layer)
            notice(f"the first {layer} layers run again for drafted tokens, since another drafter needs their states")
            return None

        self._split = split

    def run(self, work: list[ScheduledSequence], spans: list[Span]) -> ModelOutput:
        resumed = next((item.draft.resume for item in work if item.draft.resume), None)
        if resumed is None or (split := self._split(resumed.layer)) is None:
            return ModelOutput(self._forward.run(spans), self._forward.taps, experts_read=self._forward.experts_read)
        known = [
            resume.states if (resume := item.draft.resume) and resume.layer == resumed.layer else resumed.states[:0]
            for item in work
        ]
        return ModelOutput(split.run(spans, known), split.taps, split.share)
