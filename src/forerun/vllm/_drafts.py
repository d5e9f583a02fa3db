"""Chains of draft tokens for vLLM's requests, under its options."""

import math
from collections import deque
from collections.abc import Hashable, KeysView, Sequence
from dataclasses import asdict, dataclass
from itertools import takewhile
from typing import Any

from forerun._native import SuffixAutomaton
from forerun.errors import OptionError, check_integer, check_number
from forerun.suffix import SuffixDecodingCache

_COPY_CHANCE = 0.95  # that a match too long for the tree goes on for one more token


@dataclass(frozen=True)
class Options:
    """vLLM's `suffix_decoding_*` options, with its defaults. Only some releases have the last."""

    max_tree_depth: int = 24
    max_cached_requests: int = 10_000
    max_spec_factor: float = 1.0
    min_token_prob: float = 0.1
    corpus_tokens: int = 2**31 - 1

    @classmethod
    def of(cls, config: Any) -> "Options":
        if config is None:
            raise OptionError("vLLM has no speculative_config, which Forerun's proposer needs")
        options = cls(**{name: getattr(config, f"suffix_decoding_{name}", x) for name, x in asdict(cls()).items()})
        check_integer("suffix_decoding_max_tree_depth", options.max_tree_depth, 1, 2**31 - 1)
        check_integer("suffix_decoding_max_cached_requests", options.max_cached_requests, 0, 2**31 - 1)
        check_number("suffix_decoding_max_spec_factor", options.max_spec_factor, 0, math.inf)
        check_number("suffix_decoding_min_token_prob", options.min_token_prob, 0, 1)
        check_integer("suffix_decoding_corpus_tokens", options.corpus_tokens, 0)
        return options


@dataclass
class _Request:
    automaton: SuffixAutomaton
    tail: deque[int]  # as much as the tree can match


class Drafts:
    """The same calls give the same drafts, so each rank of a tensor-parallel group can keep its own."""

    def __init__(self, vllm_config: Any) -> None:
        self.options = options = Options.of(vllm_config.speculative_config)
        self.max_model_len: int = vllm_config.model_config.max_model_len
        wanted = vllm_config.speculative_config.num_speculative_tokens
        self.most_tokens = check_integer(
            "num_speculative_tokens", options.max_tree_depth if wanted is None else wanted, 1
        )
        self.cache = SuffixDecodingCache(
            options.max_tree_depth, options.max_cached_requests * bool(options.corpus_tokens)
        )
        self._requests: dict[Hashable, _Request] = {}
        self._cached_tokens: dict[Hashable, int] = {}  # of each reply in the global tree, oldest first
        self._corpus_tokens = 0

    @property
    def active(self) -> KeysView[Hashable]:
        return self._requests.keys()

    def length(self, request: Hashable) -> int:
        return len(self._requests[request].automaton)

    def tail(self, request: Hashable) -> list[int]:
        return list(self._requests[request].tail)

    def start(self, request: Hashable, prompt: Sequence[int]) -> None:
        """Starts again, if the request is active."""
        self.stop(request)
        self.cache.start_request(request, prompt := _valid(prompt))
        self._requests[request] = state = _Request(SuffixAutomaton(), deque(prompt, self.options.max_tree_depth))
        state.automaton.append(prompt)
        self._corpus_tokens -= self._cached_tokens.pop(request, 0)
        self._cached_tokens[request] = 0
        self._evict()

    def extend(self, request: Hashable, tokens: Sequence[int]) -> None:
        state = self._requests[request]
        self.cache.add_active_response(request, tokens := _valid(tokens))
        state.automaton.append(tokens)
        state.tail.extend(tokens)
        if request in self._cached_tokens:
            self._cached_tokens[request] += len(tokens)
            self._corpus_tokens += len(tokens)
            self._evict()

    def stop(self, request: Hashable) -> None:
        if self._requests.pop(request, None):
            self.cache.stop_request(request)

    def draft(self, request: Hashable) -> list[int]:
        """The tree's best path, unless the text's end has a match that is too long for the tree to see."""
        state, options = self._requests[request], self.options
        most = min(self.most_tokens, self.max_model_len - len(state.automaton) - 1)
        if most <= 0:
            return []
        factor, least = options.max_spec_factor, options.min_token_prob
        draft = self.cache.speculate(request, list(state.tail), most, factor, min_token_prob=least).token_ids
        # No longer than the options let the tree's drafts be.
        depth = options.max_tree_depth
        matched, copy = state.automaton.draft(min(most, depth - math.ceil(depth / (1 + factor))))
        copy = [token for ahead, token in enumerate(copy, 1) if _COPY_CHANCE**ahead >= least]
        if matched >= depth and copy and draft[: len(copy)] != copy:
            draft = copy
        return list(takewhile(lambda token: token != _PLACEHOLDER, draft))

    def _evict(self) -> None:
        """Oldest first, which is also the order in which the cache evicts by itself."""
        while self._cached_tokens:
            oldest = next(iter(self._cached_tokens))
            if oldest in self.cache.cached_requests:
                if self._corpus_tokens <= self.options.corpus_tokens:
                    return
                self.cache.evict_cached_response(oldest)
            self._corpus_tokens -= self._cached_tokens.pop(oldest)


_PLACEHOLDER = 2**31 - 1


def _valid(tokens: Sequence[int]) -> list[int]:
    """vLLM marks a position that has no token id with a negative one."""
    listed = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    return [token if token >= 0 else _PLACEHOLDER for token in listed]
