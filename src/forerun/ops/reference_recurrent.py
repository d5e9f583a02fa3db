"""Recurrent layers in plain PyTorch. Each node of a tree keeps a whole state, where the kernels replay a record."""

from collections.abc import Callable, Sequence
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.base import PAGE_SLOTS, Span, StateShape
from forerun.tree import ROOT

Key = tuple[Literal["history", "matrices"], int]  # with a layer
Recurrence = Callable[[int, Tensor | None], tuple[Tensor, Tensor]]  # from a row and its parent's part, if it has one


class TensorState:
    """It never changes a tensor in place, so states share them."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.length = 0
        self._parts: dict[Key, Tensor] = {}
        self._nodes: dict[int, dict[Key, Tensor]] = {}
        self._passed: dict[int, dict[Key, Tensor]] = {}  # by length, on the way to `advance`
        self._saves: dict[int, TensorState] = {}
        self._latest_page: TensorState | None = None

    def copy_from(self, other: Self) -> None:
        self.length, self._parts = other.length, other._parts

    def save_at(self, length: int, copy: Self) -> None:
        self._saves[length] = copy

    def save_each_page(self, copy: Self) -> None:
        self._latest_page = copy

    def commit(self, path: Sequence[int]) -> None:
        self._passed = {length: self._nodes[node] for length, node in enumerate(path, self.length + 1)}
        self._nodes = {}
        self.advance()

    def scan(self, span: Span, key: Key, first_row: int, recurrence: Recurrence) -> list[Tensor]:
        """The output of each of the span's rows."""
        end = span.start + len(span.tokens)
        trunk, outputs = end - len(span.parents), []
        root = self._parts.get(key) if span.start else None
        for row, slot in enumerate(range(span.start, end), first_row):
            parent = ROOT if slot < trunk else span.parents[slot - trunk]
            out, part = recurrence(row, root if parent == ROOT else self._nodes[parent][key])
            outputs.append(out)
            if slot >= trunk:
                self._nodes.setdefault(slot - trunk, {})[key] = part
                continue
            root = part
            if slot + 1 in (trunk, *self._saves) or (slot + 1) % PAGE_SLOTS == 0:
                self._passed.setdefault(slot + 1, {})[key] = part
        return outputs

    def advance(self) -> None:
        """After a pass."""
        for length, parts in sorted(self._passed.items()):
            for state in (self, self._saves.pop(length, None), None if length % PAGE_SLOTS else self._latest_page):
                if state:
                    state.length, state._parts = length, parts  # noqa: SLF001
        self._passed = {}


def short_conv(x: Tensor, weights: Tensor, row: int, history: Tensor | None) -> tuple[Tensor, Tensor]:
    window = torch.cat([torch.zeros_like(weights[1:]) if history is None else history, x[row, None]])
    return (window * weights).sum(0), window[1:]


def delta_rule(
    qkv: Tensor, gates: Tensor, constants: Tensor, shape: StateShape, row: int, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The state is [head, key, value]."""
    heads, keys = torch.arange(shape.heads), shape.key_heads * shape.key_dim
    key_heads = heads % shape.key_heads if shape.tiled_heads else heads // (shape.heads // shape.key_heads)
    q, k = qkv[row, : 2 * keys].view(2, shape.key_heads, -1, 1)[:, key_heads]
    v, (b, a) = qkv[row, 2 * keys :].view(shape.heads, 1, -1), gates[row].view(2, -1, 1, 1)
    rates, biases = constants[..., None, None]
    decayed = (torch.zeros_like(k * v) if state is None else state) * (rates * functional.softplus(a + biases)).exp()
    state = decayed + k * b.sigmoid() * (v - k.mT @ decayed)
    return (q.mT @ state).flatten(), state
