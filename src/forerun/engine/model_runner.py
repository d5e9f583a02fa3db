"""Runs the target on a step's rows, from the first layer or from where a drafter left them."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from forerun.cache import KVCache
from forerun.engine.scheduler import Work
from forerun.models import Decoder, Model, Pass, Tap
from forerun.models.split_pass import HalvedPass
from forerun.ops import Span
from forerun.utils.log import notice


class Passed(NamedTuple):
    logits: Tensor
    taps: Mapping[Tap, Tensor]
    share: float = 1.0  # of a whole pass's time


class Passes:
    def __init__(self, target: Model, forward: Pass, cache: KVCache, max_rows: int, taps: tuple[Tap, ...]) -> None:
        self._forward = forward

        @functools.cache
        def halved(layer: int) -> HalvedPass | None:
            if isinstance(target, Decoder) and all(tap.layer >= layer for tap in taps):
                return HalvedPass(target, cache, max_rows, taps, layer)
            notice(f"the first {layer} layers run again for drafted tokens, since another drafter needs their states")
            return None

        self._halved = halved

    def run(self, work: list[Work], spans: list[Span]) -> Passed:
        resumed = next((item.draft.resume for item in work if item.draft.resume), None)
        if resumed is None or (halved := self._halved(resumed.layer)) is None:
            return Passed(self._forward.run(spans), self._forward.taps)
        known = [
            resume.states if (resume := item.draft.resume) and resume.layer == resumed.layer else resumed.states[:0]
            for item in work
        ]
        return Passed(halved.run(spans, known), halved.taps, halved.share)
