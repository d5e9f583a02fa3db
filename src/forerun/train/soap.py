"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each matrix's gradients. PyTorch has no such optimiser."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_FIRST, _SECOND = 0.9, 0.98  # the share of each moment that survives a step
_GATHER_EVERY, _TURN_EVERY = 2, 24  # steps


class Soap(torch.optim.Optimizer):
    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        widest: int,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """A side of a matrix that is wider than `widest` keeps its own basis, and so does a vector.

        `dtype` is that of the products.
        """
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self._widest, self._dtype = widest, dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.mul_(1 - group["lr"] * group["weight_decay"] * (weight.dim() == 2))
                    weight.sub_(self._direction(weight.grad, self.state[weight]), alpha=group["lr"])

    def _direction(self, gradient: Tensor, state: dict[str, Any]) -> Tensor:
        if not state:
            sides = [side for side, size in enumerate(gradient.shape) if gradient.dim() == 2 and size <= self._widest]
            state.update(steps=0, first=torch.zeros_like(gradient), second=torch.zeros_like(gradient), bases={})
            state["spreads"] = {side: gradient.new_zeros(gradient.shape[side], gradient.shape[side]) for side in sides}
        steps = state["steps"] = state["steps"] + 1
        if steps < _TURN_EVERY or steps % _GATHER_EVERY == 0:
            for side, spread in state["spreads"].items():
                along = (gradient.T if side else gradient).to(self._dtype)
                spread.mul_(_SECOND).add_(along @ along.T)
        if steps in (2, 8) or steps % _TURN_EVERY == 0:
            first = self._turned(state["first"], state["bases"], back=True)
            state["bases"] = {side: torch.linalg.eigh(spread).eigenvectors for side, spread in state["spreads"].items()}
            state["first"] = self._turned(first, state["bases"])
            if steps == 2:  # it was gathered in no basis
                state["second"] = self._turned(gradient, state["bases"]).square() * (1 - _SECOND)
        turned = self._turned(gradient, state["bases"])
        state["first"].lerp_(turned, 1 - _FIRST)
        state["second"].lerp_(turned.square(), 1 - _SECOND)
        size = (state["second"] / (1 - _SECOND**steps)).sqrt_().add_(1e-12)
        return self._turned((state["first"] / (1 - _FIRST**steps) / size).clamp_(-2, 2), state["bases"], back=True)

    def _turned(self, matrix: Tensor, bases: dict[int, Tensor], back: bool = False) -> Tensor:
        for side, basis in bases.items():
            x, turn = matrix.to(self._dtype), basis.to(self._dtype)
            matrix = x @ (turn.T if back else turn) if side else (turn if back else turn.T) @ x
        return matrix.float()
