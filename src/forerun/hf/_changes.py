"""Notices what a user has done to a loaded model. Forerun works on a copy, in which none of it would take effect."""

import copy
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from forerun.loader.via_transformers import quiet_transformers

_BLOCK = 2048  # bytes


def fingerprint(model: nn.Module) -> list[Any]:
    """It changes when weights are trained, loaded or replaced, or when modules or hooks come or go."""
    weights = [(x.data_ptr(), x.shape, _checksum(x)) for x in model.parameters()]
    return [*weights, *((id(module), _is_hooked(module)) for module in model.modules())]


def modification(model: Any) -> str | None:
    """How the model differs from a new one of its class and config, other than in the values of its weights."""
    for name, module in model.named_modules():
        if _is_hooked(module):
            return f"a hook or another forward on {name or 'itself'}"
    try:
        with torch.device("meta"), quiet_transformers():
            usual = type(model)(copy.deepcopy(model.config))
    except Exception:  # a subclass may need more arguments
        return "a class that its config is not enough to build"
    differences = _parts(model) ^ _parts(usual)
    return f"a changed {min(name for name, _ in differences)}" if differences else None


def _checksum(weight: Tensor) -> int:
    """Of every byte, since PyTorch does not count a write through `.data`, which is how peft merges.

    Blocks are summed first, which is as fast as memory is.
    """
    if weight.device.type != "cpu":
        return 0
    data = weight.detach().flatten().contiguous().view(torch.uint8).numpy()
    whole = len(data) - len(data) % _BLOCK
    sums = data[:whole].view(np.uint64).reshape(-1, _BLOCK // 8).sum(1)
    return zlib.crc32(sums.tobytes() + data[whole:].tobytes())


def _parts(model: nn.Module) -> set[tuple[str, Any]]:
    modules = {(name, type(module)) for name, module in model.named_modules(remove_duplicate=False)}
    return modules | {(name, weight.shape) for name, weight in model.named_parameters(remove_duplicate=False)}


def _is_hooked(module: nn.Module) -> bool:
    """transformers hooks its own modules too, but only to watch them."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]  # noqa: SLF001
    homes = (getattr(hook, "__globals__", {}).get("__name__", "") for hook in hooks)
    return "forward" in vars(module) or not all(home.startswith("transformers.") for home in homes)
