"""For vLLM's first model runner, which keeps each request's tokens in a NumPy array."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from forerun.vllm._drafts import Drafts

_SIGNATURE_TOKENS = 64


class _Proposer:
    def __init__(self, vllm_config: Any) -> None:
        self._drafts = Drafts(vllm_config)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """There is no model to load."""

    def _draft(self, request: Hashable, prompt_length: int, text: Any) -> list[int]:
        """`text` is all of the request's tokens. Whatever is new in it is indexed first."""
        drafts = self._drafts
        if request in drafts.active:
            known, tail = drafts.length(request), drafts.tail(request)
            if text[known - len(tail) : known].tolist() != tail:  # the id has gone to another request
                drafts.stop(request)
        if request not in drafts.active:
            drafts.start(request, text[:prompt_length])
        drafts.extend(request, text[drafts.length(request) :])
        return drafts.draft(request)

    def _keep_only(self, requests: Any) -> None:
        for request in [request for request in self._drafts.active if request not in requests]:
            self._drafts.stop(request)


class SuffixDecodingProposer(_Proposer):
    """Stands in for vLLM's class of this name, which needs Arctic Inference."""

    def propose(self, *args: Any, **kwargs: Any) -> list[list[int]]:
        """Takes `input_batch, sampled_token_ids`. Release 0.32 puts `num_speculative_tokens` before them."""
        most = kwargs.pop("num_speculative_tokens", None)
        if args and isinstance(args[0], int):
            most, args = args[0], args[1:]
        return [chain[:most] for chain in self._propose(*args, **kwargs)]

    def _propose(
        self, input_batch: Any, sampled_token_ids: Sequence[Sequence[int]], slot_mappings: Any = None
    ) -> list[list[int]]:
        """A chain for each row. It is empty in a partial prefill, at the length limit, and where vLLM takes none."""
        unsupported = getattr(input_batch, "spec_decode_unsupported_reqs", ())
        chains: list[list[int]] = []
        for row, sampled in enumerate(sampled_token_ids):
            if len(sampled) == 0 or (request := input_batch.req_ids[row]) in unsupported:
                chains.append([])
                continue
            text = input_batch.token_ids_cpu[row, : input_batch.num_tokens_no_spec[row]]
            chains.append(self._draft(request, input_batch.num_prompt_tokens[row], text))
        self._keep_only(input_batch.req_id_to_index)
        return chains


class CustomClassProposer(_Proposer):
    """For the method `custom_class`. vLLM names no requests there, so a row is known by its length and its end."""

    def __init__(self, vllm_config: Any) -> None:
        super().__init__(vllm_config)
        self._numbers = itertools.count()
        self._last_seen: dict[tuple[int, bytes], list[int]] = {}

    def propose(
        self,
        sampled_token_ids: Sequence[Sequence[int]],
        num_tokens_no_spec: Any,
        token_ids_cpu: Any,
        slot_mappings: Any = None,
    ) -> list[list[int]]:
        seen, chains = defaultdict(list), []
        for row, sampled in enumerate(sampled_token_ids):
            text = token_ids_cpu[row, : num_tokens_no_spec[row]]
            before = len(text) - len(sampled)
            known = self._last_seen.get(_signature(text[:before]))
            request = known.pop(0) if known else next(self._numbers)
            seen[_signature(text)].append(request)
            chains.append(self._draft(request, before, text) if len(sampled) else [])
        self._last_seen = dict(seen)
        self._keep_only(set(itertools.chain(*seen.values())))
        return chains


def _signature(text: Any) -> tuple[int, bytes]:
    return len(text), text[-_SIGNATURE_TOKENS:].tobytes()
