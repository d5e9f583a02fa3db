"""sa_spec's calls for automata that live on a GPU, so that `extend` can be part of a CUDA graph."""

from collections.abc import Hashable, Iterable
from typing import Any

from forerun import _native
from forerun.errors import OptionError, check_integer
from forerun.suffix.sa_spec import check_added, checked_batch, context_tokens
from forerun.utils.imports import require

require("forerun.suffix.device", "torch")

import torch  # noqa: E402
from torch import Tensor  # noqa: E402

__all__ = ["FAILED", "DeviceAutomata"]

FAILED = -1  # a match length: the automaton is full, or its row's count of accepted tokens is out of range
_MOST_TOKENS = 2**27


class DeviceAutomata:
    """A prompt is indexed on the host, and its block of memory is then copied as it is.

    A block cannot grow within a graph, so each has `room` for that many tokens beyond its prompt, at 100 bytes each.
    With `device="cpu"`, the host takes the same step.
    """

    def __init__(self, device: str | torch.device = "cuda", max_batch: int = 256, room: int = 32_768) -> None:
        self._room = check_integer("room", room, 1, _MOST_TOKENS)
        check_integer("max_batch", max_batch, 1, 2**20)
        try:
            # The address of each row's block. It stays where it is, so a graph sees what `prepare` writes.
            self._addresses = torch.zeros(max_batch, dtype=torch.int64, device=device)
        except (AssertionError, RuntimeError, TypeError) as error:
            raise OptionError(f"device {device!r} is not available; choose cuda, cuda:N or cpu") from error
        self.device = self._addresses.device
        if self.device.type != "cpu" and not (self.device.type == "cuda" and _native.HAS_CUDA):
            raise OptionError(
                f"this build of Forerun has no automaton for {self.device}; install it again with nvcc 12 or later on "
                "the PATH, or use SuffixAutomata on the host"
            )
        self._draft_lengths = torch.zeros(max_batch, dtype=torch.int32, device=self.device)
        self._blocks: dict[Hashable, Tensor] = {}
        self._batch: list[Hashable] = []

    def add_request(self, request_id: Hashable, context: Any) -> None:
        """Index a prompt: a list, an array or a CPU tensor of token ids. Nothing reaches the device yet."""
        tokens = context_tokens(self._blocks, request_id, context)
        capacity = check_integer("the prompt's length plus room", len(tokens) + self._room, 1, _MOST_TOKENS)
        block = torch.empty(_native.automaton_bytes(capacity), dtype=torch.uint8, device="cpu")
        _native.build_automaton(block.numpy(), capacity, tokens)
        self._blocks[request_id] = block

    def remove_request(self, request_id: Hashable) -> None:
        """Its row pads the batch until the next `prepare`."""
        check_added(self._blocks, [request_id])
        if request_id in self._batch:
            row = self._batch.index(request_id)
            self._addresses[row : row + 1].zero_()
            self._batch[row] = object()
        del self._blocks[request_id]

    def prepare(self, request_ids: Iterable[Hashable]) -> None:
        """Copy new requests to the device, and say whose each row is. Further rows are padding. Not for a graph."""
        batch = checked_batch(self._blocks, request_ids)
        if len(batch) > len(self._addresses):
            raise OptionError(f"the batch has {len(batch)} requests, and max_batch is {len(self._addresses)}")
        if batch == self._batch:
            return
        for request_id in batch:
            self._blocks[request_id] = self._blocks[request_id].to(self.device, non_blocking=True)
        addresses = [self._blocks[request_id].data_ptr() for request_id in batch]
        addresses += [0] * (len(self._addresses) - len(batch))
        self._addresses.copy_(torch.tensor(addresses, dtype=torch.int64, device="cpu"), non_blocking=True)
        self._batch = batch

    def extend(self, match_len_out: Tensor, draft_out: Tensor, accepted_in: Tensor, accepted_lens_in: Tensor) -> Tensor:
        """As `SuffixAutomata.extend`, on int32 tensors of the device, and without waiting for it.

        Returns the drafts' lengths, in a tensor that the next call overwrites.
        """
        arrays = {"match_len_out": match_len_out, "draft_out": draft_out}
        arrays |= {"accepted_in": accepted_in, "accepted_lens_in": accepted_lens_in}
        for (name, array), dimensions in zip(arrays.items(), (1, 2, 2, 1), strict=True):
            is_usable = isinstance(array, Tensor) and array.device == self.device and array.dtype == torch.int32
            if not (is_usable and array.is_contiguous() and array.dim() == dimensions):
                raise OptionError(f"{name} must be a contiguous {dimensions}-d tensor of int32 on {self.device}")
        rows = len(match_len_out)
        if {len(array) for array in arrays.values()} != {rows} or not len(self._batch) <= rows <= len(self._addresses):
            raise OptionError(
                f"the arrays must have the same count of rows, from {len(self._batch)} to {len(self._addresses)}"
            )
        if rows:
            tensors = self._addresses, match_len_out, draft_out, self._draft_lengths, accepted_in, accepted_lens_in
            step = [tensor.data_ptr() for tensor in tensors], rows, draft_out.shape[1], accepted_in.shape[1]
            if self.device.type == "cpu":
                _native.extend_automata(*step, -1, 0)
            else:
                with torch.cuda.device(self.device):
                    _native.extend_automata(*step, self.device.index, torch.cuda.current_stream().cuda_stream)
        return self._draft_lengths[:rows]
