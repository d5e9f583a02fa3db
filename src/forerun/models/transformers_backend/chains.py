"""Passes in which each sequence runs by itself, on a cache of transformers' own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from forerun.cache import BlockTable, KVCache
from forerun.models.base import Tap
from forerun.models.transformers_backend.calls import Caller
from forerun.ops import Backend, Span
from forerun.ops.arrays import Array
from forerun.tree import common_length


@dataclass
class _SequenceCache:
    cache: Any = None
    length: int = 0  # of what the cache has seen
    unread: list[int] = field(default_factory=list)


class TransformersCache(KVCache):
    """Its pages only keep count of the memory. They hold nothing, so none is shared.

    If it `rolls_back`, the last finished text is kept, for the next one that starts like it.
    """

    def __init__(self, *args: Any, rolls_back: bool) -> None:
        super().__init__(*args)
        self.rolls_back = rolls_back
        self.texts: dict[int, _SequenceCache] = {}  # by the sequence's first page
        self._finished: tuple[list[int], _SequenceCache, str | None] | None = None  # with its salt

    def known(self, tokens: Sequence[int], salt: str | None = None) -> int:
        return common_length(self._finished[0], tokens) if self._finished and self._finished[2] == salt else 0

    def open(
        self, tokens: Sequence[int], count: int, salt: str | None = None, most: int | None = None, shared: int = 0
    ) -> BlockTable | None:
        slots = super().open(tokens, count, salt, most, shared)
        if slots and self._finished and (known := self.known(tokens[:most], salt)):
            slots.length, self.texts[slots.pages[0]], self._finished = known, self._finished[1], None
        return slots

    def share(self, slots: BlockTable, tokens: Sequence[int]) -> None:
        pass

    def release(self, slots: BlockTable, tokens: Sequence[int] = ()) -> None:
        if slots.pages and (text := self.texts.pop(slots.pages[0], None)) and tokens and self.rolls_back:
            self._finished = list(tokens[: slots.length]), text, slots.salt
        super().release(slots)

    def clear(self) -> None:
        self.texts.clear()
        self._finished = None
        super().clear()

    def forget_idle(self) -> None:
        self._finished = None


class ChainPass:
    """If the cache rolls back, every layer caches every position, so that rejected tokens can be cut off again.

    Otherwise the model makes its own cache, which reads a whole prompt at once and then a token at a time.
    Unless it `caches`, it reads the whole text for each token.
    """

    experts_read = None

    def __init__(
        self, caller: Caller, backend: Backend, cache: TransformersCache, taps: Iterable[Tap], caches: bool
    ) -> None:
        self._caller, self._texts, self._rolls_back = caller, cache.texts, cache.rolls_back
        self._backend, self._wanted, self._caches = backend, tuple(taps), caches
        self.taps: dict[Tap, Array] = {}

    def run(self, spans: Sequence[Span]) -> Array:
        logits, states = zip(*map(self._run_one, spans), strict=True)
        self.taps = {tap: self._backend.asarray(torch.cat([one[tap] for one in states])) for tap in self._wanted}
        return self._backend.asarray(torch.cat(logits))

    def _run_one(self, span: Span) -> tuple[Tensor, dict[Tap, Tensor]]:
        assert list(span.parents) == list(range(-1, len(span.parents) - 1)), "not a chain"
        if span.start == 0:
            self._texts[span.pages[0]] = _SequenceCache(DynamicCache() if self._rolls_back else None)
        text = self._texts[span.pages[0]]
        if text.length > span.start:
            text.cache.crop(span.start - text.length)
            text.length = span.start
        text.unread += span.tokens
        if not (span.outputs or self._rolls_back):
            return torch.empty(0, self._caller.spec.vocabulary, dtype=torch.float32, device="cpu"), {}
        if not self._caches:
            return self._caller(text.unread, list(range(len(text.unread)))[-span.outputs :], use_cache=False)[:2]
        tokens, text.unread, end = text.unread, [], text.length + len(text.unread)
        assert self._caller.cache_name
        arguments = {self._caller.cache_name: text.cache, "use_cache": True}
        if "position_ids" in self._caller.arguments:
            arguments["position_ids"] = torch.arange(text.length, end, device="cpu")[None]
        outputs = list(range(len(tokens) - span.outputs, len(tokens)))
        logits, states, text.cache = self._caller(tokens, outputs, self._wanted, **arguments)
        text.length = end
        return logits, states
