"""For vLLM's second model runner, which keeps requests in slots on the device and takes drafts of one length."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from forerun.vllm._drafts import Drafts


class Speculator(BaseSpeculator):  # type: ignore[misc]
    """The indexes are on the host, so each step waits once for the device, to read the new tokens."""

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        self._config, self._device, self._states = vllm_config, device, req_states
        self._drafts = Drafts(vllm_config)
        self._in_slot: dict[int, str] = {}

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """Nothing of this runs on the device."""

    def capture(self) -> None:
        """So there is nothing to capture."""

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        """A preempted request gets no call. It is dropped when its slot is taken, or when it comes back."""
        request, text, prompt_length = new_req_data.req_id, new_req_data.prefill_token_ids, new_req_data.prompt_len
        if (former := self._in_slot.get(req_index)) not in self._states.req_id_to_index:
            self._drafts.stop(former)
        self._in_slot[req_index] = request
        self._drafts.start(request, text[:prompt_length])
        self._drafts.extend(request, text[prompt_length:])

    def on_requests_finished(self, finished_req_ids: Iterable[str]) -> None:
        for request in sorted(finished_req_ids):  # in one order on every rank
            self._drafts.stop(request)

    def reset_state(self) -> None:
        limit, self._drafts = self._drafts.max_model_len, Drafts(self._config)
        self._drafts.max_model_len = limit

    def update_max_model_len(self, max_model_len: int) -> None:
        self._drafts.max_model_len = max_model_len

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: Tensor,
        *more: Any,
        dummy_run: bool = False,
        **options: Any,
    ) -> Tensor:
        """[requests, num_speculative_tokens]. A short chain is padded, and the padding is verified like the rest."""
        width = self._drafts.most_tokens
        if dummy_run:
            return torch.zeros(input_batch.num_reqs, width, dtype=torch.int64, device=self._device)
        slots = input_batch.idx_mapping.long()[:, None]
        # A step adds at most a whole draft and one more token.
        columns = self._states.total_len.gpu[slots] + torch.arange(-width - 1, 0, device=self._device)
        newest = self._states.all_token_ids.gpu[slots, columns.clamp(min=0)]
        chains = []
        with gpu_sync_allowed():
            rows = torch.cat([num_sampled[: len(slots), None], newest], 1).tolist()
            for request, (count, *tokens) in zip(input_batch.req_ids, rows, strict=True):
                chain = []
                if count and request in self._drafts.active:  # none is sampled in a partial prefill
                    self._drafts.extend(request, tokens[-count:])
                    chain = self._drafts.draft(request)
                chains.append(chain + [max(tokens[-1], 0)] * (width - len(chain)))
            return torch.tensor(chains, dtype=torch.int64, device=self._device).view(-1, width)
