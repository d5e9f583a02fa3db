"""A suffix automaton for each request of a batch, with the calls of Baseten's sa_spec.

The module's functions share one `SuffixAutomata`, as sa_spec's do. Make your own to keep engines apart.
No size is fixed: an automaton grows with its text, and the arrays give the batch and the draft's length.
"""

from collections.abc import Container, Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun._native import SuffixAutomaton
from forerun.errors import OptionError

__all__ = ["SuffixAutomata", "add_request", "extend", "prepare", "remove_request"]


class SuffixAutomata:
    def __init__(self) -> None:
        self._automata: dict[Hashable, SuffixAutomaton] = {}
        self._batch: list[Hashable] = []

    def add_request(self, request_id: Hashable, context: Any) -> None:
        """Index a prompt: a list, an array or a CPU tensor of token ids."""
        automaton = SuffixAutomaton()
        automaton.append(context_tokens(self._automata, request_id, context))
        self._automata[request_id] = automaton

    def remove_request(self, request_id: Hashable) -> None:
        check_added(self._automata, [request_id])
        del self._automata[request_id]

    def prepare(self, request_ids: Iterable[Hashable]) -> None:
        """Say which request each row of the next `extend` calls belongs to."""
        self._batch = checked_batch(self._automata, request_ids)

    def extend(self, match_len_out: Any, draft_out: Any, accepted_in: Any, accepted_lens_in: Any) -> list[int]:
        """Append each row's accepted tokens, then draft what followed the first occurrence of its longest match.

        The shapes are [B], [B, K], [B, K + 1] with padding, and [B]. A draft that is shorter than K is padded
        with zeros. Returns the drafts' lengths.
        """
        check_added(self._automata, self._batch)
        rows = len(self._batch)
        match_lengths = _output("match_len_out", match_len_out, (rows,))
        drafts = _output("draft_out", draft_out, (rows, None))
        accepted = _integers("accepted_in", accepted_in, (rows, None))
        counts = _integers("accepted_lens_in", accepted_lens_in, (rows,)).tolist()
        if not all(0 <= count <= accepted.shape[1] for count in counts):
            raise OptionError(f"each of accepted_lens_in must be from 0 to {accepted.shape[1]}, not {counts}")
        new_tokens = [tokens[:count] for tokens, count in zip(accepted.tolist(), counts, strict=True)]
        if not all(-(2**31) <= token < 2**31 for tokens in new_tokens for token in tokens):
            raise OptionError("accepted_in has a token id that does not fit in 32 bits")

        lengths = []
        for row, (request_id, tokens) in enumerate(zip(self._batch, new_tokens, strict=True)):
            self._automata[request_id].append(tokens)
            match_lengths[row], draft = self._automata[request_id].draft(drafts.shape[1])
            drafts[row] = draft + [0] * (drafts.shape[1] - len(draft))
            lengths.append(len(draft))
        return lengths


def context_tokens(added: Container[Hashable], request_id: Hashable, context: Any) -> list[int]:
    if request_id in added:
        raise OptionError(f"request {request_id!r} was already added; remove it first")
    return list(_integers("context", context, (None,)).tolist())


def checked_batch(added: Container[Hashable], request_ids: Iterable[Hashable]) -> list[Hashable]:
    batch = list(request_ids.tolist() if hasattr(request_ids, "tolist") else request_ids)
    check_added(added, batch)
    if len(set(batch)) < len(batch):
        raise OptionError("a request may have only one row in a batch")
    return batch


def check_added(added: Container[Hashable], request_ids: list[Hashable]) -> None:
    for request_id in request_ids:
        if request_id not in added:
            raise OptionError(f"request {request_id!r} has not been added, or has been removed")


def _integers(name: str, value: Any, shape: tuple[int | None, ...]) -> NDArray[np.int64]:
    """A view, where `value` is an array or a tensor."""
    if getattr(getattr(value, "device", None), "type", "cpu") != "cpu":
        raise OptionError(f"{name} is on {value.device}; these automata run on the CPU, and DeviceAutomata on a GPU")
    array = np.asarray(value)
    if array.size and array.dtype.kind not in "iu":
        raise OptionError(f"{name} must hold integers, not {array.dtype}")
    if array.ndim != len(shape) or any(size not in (None, got) for size, got in zip(shape, array.shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise OptionError(f"{name} has shape {list(array.shape)}, and the prepared batch needs [{wanted}]")
    return array


def _output(name: str, value: Any, shape: tuple[int | None, ...]) -> NDArray[np.int64]:
    array = _integers(name, value, shape)
    if not hasattr(value, "shape") or not array.flags.writeable or array.dtype not in (np.int32, np.int64):
        raise OptionError(f"{name} must be a writable array or tensor of int32 or int64")
    return array


_shared = SuffixAutomata()
add_request, remove_request, prepare, extend = (
    _shared.add_request,
    _shared.remove_request,
    _shared.prepare,
    _shared.extend,
)
