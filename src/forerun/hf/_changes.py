"""Notices what a user has done to a loaded model. Forerun works on a copy, in which none of it would take effect."""

import copy
import zlib
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from forerun.loader.via_transformers import quiet_transformers

_BLOCK = 2048  # bytes
# Attributes that transformers itself changes, or leaves behind, with no effect on the logits.
_BOOKKEEPING = {"training", "gradient_checkpointing", "max_seq_len_cached", "vocab_size", "padding_idx"}


def fingerprint(model: Any) -> list[Any]:
    """It changes with the config, a weight, a buffer or an attribute, and when modules or hooks come or go."""
    tensors = [(x.data_ptr(), x.shape, _checksum(x)) for x in (*model.parameters(), *model.buffers())]
    modules = [(id(module), _is_hooked(module), _attributes(module)) for module in model.modules()]
    return [repr(model.config.to_dict()), *tensors, *modules]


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
    if differences := _parts(model) ^ _parts(usual):
        return f"a changed {min(name for name, _ in differences)}"
    for name, module in model.named_modules():
        if attribute := _stale_attribute(module, usual.get_submodule(name)):
            return f"a value of {name or 'model'}.{attribute} that its config does not give"
    return None


def _attributes(module: nn.Module) -> dict[str, Any]:
    """The numbers that a module copied from the config when it was built."""
    numbers = {name: value for name, value in vars(module).items() if isinstance(value, int | float | None)}
    return {name: value for name, value in numbers.items() if name not in _BOOKKEEPING and not name.startswith("_")}


def _stale_attribute(module: Any, usual: nn.Module) -> str | None:
    """Either it or the config was changed, and transformers goes by the attribute."""
    own = _attributes(module)
    if name := next((name for name, value in _attributes(usual).items() if own.get(name, value) != value), None):
        return name
    frequencies = {name: x for name, x in module.named_buffers(recurse=False) if name.endswith("inv_freq")}
    if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):  # they follow the text
        frequencies = {name: x for name, x in frequencies.items() if "original" in name}
    with suppress(Exception):  # few rotary embeddings need more than the config
        built = dict(type(module)(module.config).named_buffers()) if frequencies else {}
        for name, x in frequencies.items():  # which may have been rounded to 16 bits
            if x.shape != built[name].shape or not torch.allclose(x.float().cpu(), built[name], rtol=2**-7, atol=1e-7):
                return str(name)
    return None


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
