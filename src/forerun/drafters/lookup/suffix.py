"""`suffix`: SuffixDecoding. Drafts what followed the same tokens in this request, or in earlier replies."""

import itertools
import math
from collections import abc
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from forerun.draft import Budget, DrafterContext, Sequence
from forerun.drafters.lookup.base import DraftBuilder, LookupDrafter
from forerun.drafters.method import Options
from forerun.drafters.tenants import Tenants
from forerun.errors import check_integer, check_number
from forerun.suffix import SuffixDecodingCache, SuffixDecodingDraft
from forerun.suffix.corpus import TokenArray
from forerun.tree import ROOT
from forerun.utils.log import notice

_PIECE_TOKENS = 16384
_LEAST_BYTES_PER_TOKEN = 40  # in the index, for any but very repetitive text
# For add_counted's features, as they settle on SmolLM2's replies.
WEIGHTS = (-0.25, 0.6, 0.9, 2.0, 0.8)


@dataclass(frozen=True, kw_only=True)
class SuffixOptions(Options):
    max_tree_depth: int = 64
    max_spec_factor: float = 1.0
    max_spec_offset: float = 6.0
    min_token_prob: float = 0.05
    max_cached_requests: int = 100_000
    max_cached_bytes: int = 256_000_000

    def check(self, method: str) -> None:
        check_integer("suffix.max_tree_depth", self.max_tree_depth, 2, 4096)
        check_number("suffix.max_spec_factor", self.max_spec_factor, 0, 4096)
        check_number("suffix.max_spec_offset", self.max_spec_offset, -4096, 4096)
        check_number("suffix.min_token_prob", self.min_token_prob, 0, 1)
        self.new_cache()  # which checks its own limits

    def new_cache(self) -> SuffixDecodingCache:
        return SuffixDecodingCache(
            self.max_tree_depth, self.max_cached_requests, max_cached_bytes=self.max_cached_bytes
        )


def build(argument: str, context: DrafterContext, options: SuffixOptions) -> "SuffixDrafter":
    caches = Tenants(options.new_cache)
    limits = options.max_spec_factor, options.max_spec_offset, options.min_token_prob
    _load(caches.unsalted, context.corpus, options.max_cached_bytes)
    return SuffixDrafter(caches, options.max_cached_bytes, limits, context.target.spec.vocabulary)


def _load(cache: SuffixDecodingCache, corpus: abc.Sequence[TokenArray], max_bytes: int) -> None:
    """The newest that fit. Long texts go in pieces, since eviction takes a whole piece."""
    pieces = [text[at : at + _PIECE_TOKENS] for text in corpus for at in range(0, len(text), _PIECE_TOKENS)]
    sizes = itertools.accumulate(len(piece) * _LEAST_BYTES_PER_TOKEN for piece in reversed(pieces))
    count = len(pieces) if max_bytes < 0 else sum(size <= max_bytes for size in sizes)
    count = count if cache.max_cached_requests < 0 else min(count, cache.max_cached_requests)
    for number in range(len(pieces) - count, len(pieces)):
        cache.add_cached_response(("corpus", number), pieces[number])
    if left_out := len(pieces) - len(cache.cached_requests):
        tokens = f"{sum(map(len, pieces[:left_out]))} of the corpus's {sum(map(len, pieces))} tokens"
        notice(f"the oldest {tokens} are not used; suffix.max_cached_bytes and suffix.max_cached_requests limit them")


def add_counted(builder: DraftBuilder, found: SuffixDecodingDraft, vocabulary: int) -> None:
    """A draft token is described by how many tokens match before it, and how often it followed them."""
    nodes: dict[int, tuple[int, int]] = {ROOT: (ROOT, found.match_len)}  # -> its node, and the match that it ends
    for index, (token, parent, frequency) in enumerate(zip(found.token_ids, found.parents, found.probs, strict=True)):
        if parent in nodes and token < vocabulary and frequency > 0:
            above, matched = nodes[parent]
            share = frequency if parent == ROOT else frequency / found.probs[parent]
            node = builder.add(above, token, math.log(matched), math.log(share), parent == ROOT)
            if node is not None:
                nodes[index] = node, matched + 1


class SuffixDrafter(LookupDrafter):
    def __init__(
        self, caches: Tenants[SuffixDecodingCache], max_bytes: int, limits: tuple[float, float, float], vocabulary: int
    ) -> None:
        super().__init__(WEIGHTS)
        self._caches, self._max_bytes, self._limits, self._vocabulary = caches, max_bytes, limits, vocabulary
        self._active: dict[Sequence, SuffixDecodingCache] = {}
        # A resumed sequence keeps its id, so that its reply replaces the part that was cached before.
        self._ids: abc.MutableMapping[Sequence, int] = WeakKeyDictionary()
        self._new_ids = itertools.count()

    def attach(self, seq: Sequence, cached: int) -> None:
        super().attach(seq, cached)
        self._active[seq] = cache = self._caches.of(seq)
        cache.start_request(self._ids.setdefault(seq, next(self._new_ids)), seq.tokens[: seq.prompt_length])

    def release(self, seq: Sequence) -> None:
        super().release(seq)
        if (cache := self._active.pop(seq, None)) and self._ids.get(seq) in cache.active_requests:
            cache.stop_request(self._ids[seq])
        if seq.params.cache_salt is not None and self._max_bytes >= 0:
            self._caches.trim(lambda cache: cache.cached_bytes, self._max_bytes)

    def read(self, seq: Sequence, tokens: list[int]) -> None:
        self._active[seq].add_active_response(self._ids[seq], tokens)

    def add_nodes(self, seq: Sequence, budget: Budget, builder: DraftBuilder) -> None:
        cache = self._active[seq]
        found = cache.speculate(self._ids[seq], seq.tokens, budget.rows - 1, *self._limits, budget.width > 1)
        add_counted(builder, found, self._vocabulary)

    def has_match(self, seq: Sequence, tokens: int) -> bool:
        # With this offset, a shorter match may draft nothing.
        return bool(self._active[seq].speculate(self._ids[seq], seq.tokens, 1, 1.0, 1.0 - tokens, 0.5).token_ids)

    def forget(self) -> None:
        self._caches.salted.clear()
        cache = self._caches.unsalted
        for request in cache.cached_requests - cache.active_requests:
            if isinstance(request, int):  # not the corpus
                cache.evict_cached_response(request)
