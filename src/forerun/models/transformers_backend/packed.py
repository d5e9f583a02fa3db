"""Weights that look like float32 tensors to a model's own code, and are multiplied by a backend.

Models use their matrices in many ways, so the use is intercepted, and not the module that holds them.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only  # noqa: PLC2701  # PyTorch has no public one

from forerun.models.weight_plan import WeightPlan
from forerun.ops import PAGE_SLOTS, Matrix, Span
from forerun.ops.arrays import to_numpy, to_torch

Module = TypeVar("Module", bound=nn.Module)
_HEADS, _ROUTERS = ("lm_head", "embed_out"), ("gate", "router")  # transformers' names for them


def packed_copy(module: Module, plan: WeightPlan) -> Module:
    """The same model, computing in float32. The original is not changed."""
    replacements: dict[int, Any] = {}
    plans: dict[int, WeightPlan] = {}
    for name, part in module.named_modules():
        last = name.rpartition(".")[2]
        for weights in part.parameters(recurse=False):
            if isinstance(part, nn.Embedding) or last in _HEADS:
                plans[id(weights)] = plan.with_8_bits
            elif last in _ROUTERS:
                plans[id(weights)] = plan.as_stored
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and _is_matrices(tensor):
            stack = _Stack(tensor.detach(), plans.get(id(tensor), plan))
            replacements[id(tensor)] = PackedWeight(stack, tensor.shape)
        else:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            replacements[id(tensor)] = tensor.detach().to(dtype, copy=True)
    return copy.deepcopy(module, replacements).eval()


def _is_matrices(tensor: Tensor) -> bool:
    return tensor.dim() in (2, 3) and min(tensor.shape) > 1


def _spans(tokens: Sequence[int]) -> list[Span]:
    return [Span(tokens, 0, [0] * (len(tokens) // PAGE_SLOTS + 1))]


class _Stack:
    """One matrix, or one for each expert. It is packed at its first use, which shows which way round it is."""

    def __init__(self, weights: Tensor, plan: WeightPlan) -> None:
        self._dense: Tensor | None = weights.reshape(-1, *weights.shape[-2:])
        self._shape = self._dense.shape
        self._plan, self._backend = plan, plan.backend
        self._matrices: list[Matrix] = []
        self._transposed = False

    def product(self, index: int, transposed: bool, x: Tensor, bias: Tensor | None) -> Tensor:
        """x @ matrix.T + bias, or if it is stored `transposed`, x @ matrix + bias."""
        if not self._pack(transposed):
            return functional.linear(x, self.dense(index).T if transposed else self.dense(index), bias)
        rows, program = self._backend.asarray(x.reshape(-1, x.shape[-1]).float().contiguous()), self._backend.program()
        out = program.buffer(len(rows), self._shape[1 + transposed])
        if len(rows):
            program.linear(
                rows, self._matrices[index], out, None if bias is None else to_numpy(bias.float().contiguous())
            )
            program.run(_spans([0] * len(rows)))
        return to_torch(out).view(*x.shape[:-1], out.shape[1])

    def look_up(self, index: int, ids: Tensor) -> Tensor:
        if not self._pack(transposed=False):
            return self.dense(index)[ids]
        # A draft model may run past its table of positions, where any row will do.
        return self._rows(index, ids.flatten().clamp(max=self._shape[1] - 1).tolist()).view(*ids.shape, self._shape[2])

    def dense(self, index: int | None) -> Tensor:
        if index is None:
            return torch.stack([self.dense(each) for each in range(self._shape[0])])
        if self._dense is not None:
            return self._dense[index].float()
        rows = self._rows(index, range(self._shape[1 + self._transposed]))
        return rows.T.contiguous() if self._transposed else rows

    def _pack(self, transposed: bool) -> bool:
        """False if it is already packed the other way round."""
        if self._dense is not None:
            dense = self._dense if self._dense.dtype.itemsize <= 4 else self._dense.float()
            self._matrices = [self._plan.matrix([one.T if transposed else one]) for one in to_numpy(dense)]
            self._dense, self._transposed = None, transposed
        return transposed == self._transposed

    def _rows(self, index: int, ids: Sequence[int]) -> Tensor:
        program = self._backend.program()
        out = program.buffer(len(ids), self._shape[2 - self._transposed])
        if len(ids):
            program.embed(self._matrices[index], out)
            program.run(_spans(ids))
        return to_torch(out)


class PackedWeight(Tensor):
    """Any use other than a product or a look-up gets a float32 copy, which is slow but right."""

    stack: _Stack
    place: int | None  # in the stack; None for all of it

    @staticmethod
    def __new__(cls, stack: _Stack, shape: Sequence[int], place: int = 0) -> "PackedWeight":
        weight: PackedWeight = Tensor._make_wrapper_subclass(  # noqa: SLF001
            cls, shape, dtype=torch.float32, device=torch.device("cpu")
        )
        weight.stack, weight.place = stack, place if len(shape) == 2 else None
        return weight

    def __getitem__(self, key: Any) -> Tensor:
        is_number = isinstance(key, int) or (isinstance(key, Tensor) and key.dim() == 0)
        if self.place is None and is_number:
            return PackedWeight(self.stack, self.shape[1:], int(key))
        return self.stack.dense(self.place)[key]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (use := _USES.get(func)) and (result := use(*args, **kwargs or {})) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: weight.stack.dense(weight.place), (args, kwargs or {}))
        return func(*args, **kwargs)


def _product(x: Tensor, weight: Tensor, transposed: bool, bias: Tensor | None = None) -> Tensor | None:
    if isinstance(weight, PackedWeight) and weight.place is not None and (bias is None or bias.dim() == 1):
        return weight.stack.product(weight.place, transposed, x, bias)
    return None


def _embedding(ids: Tensor, weight: Tensor, padding_idx: Any = None, max_norm: Any = None, **_: Any) -> Tensor | None:
    if isinstance(weight, PackedWeight) and weight.place is not None and max_norm is None:
        return weight.stack.look_up(weight.place, ids)
    return None


def _matmul(x: Tensor, other: Tensor, **more: Any) -> Tensor | None:
    return None if more else _product(x, other, True)


# Each returns None for a form of the call that it does not cover.
_USES: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    functional.linear: lambda input, weight, bias=None: _product(input, weight, False, bias),
    functional.embedding: _embedding,
    torch.addmm: lambda bias, x, weight, **more: None if more else _product(x, weight, True, bias),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
}
