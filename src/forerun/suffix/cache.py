"""SuffixDecoding (Oliaro et al., arXiv 2411.04975), with the interface of Arctic Inference's class."""

from collections import OrderedDict
from collections.abc import Hashable, KeysView, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from forerun._native import SuffixTree
from forerun.errors import OptionError, check_integer

Tokens = Sequence[int] | NDArray[np.int32]

_INT32_MAX = 2**31 - 1


@dataclass
class SuffixDecodingDraft:
    token_ids: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # an earlier index, or -1 for the context
    probs: list[float] = field(default_factory=list)  # the product of frequencies along each token's path
    score: float = 0.0  # their sum
    match_len: int = 0


class SuffixDecodingCache:
    """An index of each active request's prompt and response, and a global one of responses alone.

    Responses leave the global index in the order in which they started, even if they are still active.
    Tokens are a sequence of ints, or a contiguous one-dimensional int32 array.
    """

    def __init__(self, max_tree_depth: int = 64, max_cached_requests: int = -1, *, max_cached_bytes: int = -1) -> None:
        """A negative limit is no limit. `max_cached_requests=0` turns the global index off."""
        self._max_tree_depth = check_integer("max_tree_depth", max_tree_depth, 1, _INT32_MAX)
        self._max_cached_requests = check_integer("max_cached_requests", max_cached_requests, -(2**63), _INT32_MAX)
        self._max_cached_bytes = check_integer("max_cached_bytes", max_cached_bytes)
        self._global = SuffixTree(self._max_tree_depth)
        self._local: dict[Hashable, SuffixTree] = {}  # each has one text, number 0
        self._cached: OrderedDict[Hashable, int] = OrderedDict()  # the text's number in the global index

    @property
    def max_tree_depth(self) -> int:
        return self._max_tree_depth

    @property
    def max_cached_requests(self) -> int:
        return self._max_cached_requests

    @property
    def active_requests(self) -> KeysView[Hashable]:
        return self._local.keys()

    @property
    def cached_requests(self) -> KeysView[Hashable]:
        return self._cached.keys()

    @property
    def cached_bytes(self) -> int:
        """What the global index holds, which `max_cached_bytes` limits."""
        return self._global.nbytes

    def start_request(self, req_id: Hashable, prompt_token_ids: Tokens) -> None:
        """Replaces any response that is cached under this id."""
        if req_id in self._local:
            raise OptionError(f"Request '{req_id}' is already active")
        local = SuffixTree(self._max_tree_depth)
        local.append(local.open(), prompt_token_ids)
        self._local[req_id] = local
        if self._max_cached_requests:
            self._open_response(req_id)
            self._evict_to_limits()

    def add_active_response(self, req_id: Hashable, token_ids: Tokens) -> None:
        local = self._local.get(req_id) or self._not_active(req_id)
        text = self._cached.get(req_id)
        if text is None:
            local.append(0, token_ids)
        else:
            local.append(0, token_ids, self._global, text)
            if self._max_cached_bytes >= 0:
                self._evict_to_limits()

    def stop_request(self, req_id: Hashable) -> None:
        """Its response stays cached."""
        if self._local.pop(req_id, None) is None:
            self._not_active(req_id)
        if req_id in self._cached:
            self._global.close(self._cached[req_id])
            self._evict_to_limits()

    def add_cached_response(self, req_id: Hashable, token_ids: Tokens) -> None:
        """Cache a response that was finished elsewhere. Arctic Inference's class has no such method."""
        self.start_request(req_id, ())
        try:
            if req_id in self._cached:
                self._global.append(self._cached[req_id], token_ids)
        finally:
            self.stop_request(req_id)

    def evict_cached_response(self, req_id: Hashable) -> None:
        if req_id not in self._cached:
            raise OptionError(f"Request '{req_id}' is not cached")
        self._global.remove(self._cached.pop(req_id))

    def speculate(
        self,
        req_id: Hashable,
        context: Tokens,
        max_spec_tokens: int | None = None,
        max_spec_factor: float = 1.0,
        max_spec_offset: float = 0.0,
        min_token_prob: float = 0.1,
        use_tree_spec: bool = False,
    ) -> SuffixDecodingDraft:
        """The best-scoring draft over both indexes and every suffix of `context`. It changes nothing.

        A match of m tokens may draft `m * max_spec_factor + max_spec_offset` tokens, and at most
        `max_spec_tokens`, which is by default the tree's depth. The draft is a path unless `use_tree_spec`.
        """
        local = self._local.get(req_id) or self._not_active(req_id)
        most = self._max_tree_depth if max_spec_tokens is None else max_spec_tokens
        return SuffixDecodingDraft(
            *local.speculate(
                self._global, context, most, max_spec_factor, max_spec_offset, min_token_prob, bool(use_tree_spec)
            )
        )

    def _open_response(self, req_id: Hashable) -> None:
        if req_id in self._cached:
            self.evict_cached_response(req_id)
        self._cached[req_id] = self._global.open()

    def _evict_to_limits(self) -> None:
        while self._cached and (
            0 <= self._max_cached_requests < len(self._cached) or 0 <= self._max_cached_bytes < self._global.nbytes
        ):
            self._global.remove(self._cached.popitem(last=False)[1])

    @staticmethod
    def _not_active(req_id: Hashable) -> SuffixTree:
        raise OptionError(f"Request '{req_id}' is not active")
