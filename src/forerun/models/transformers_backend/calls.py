"""One call of a model's own forward, with taps."""

import inspect
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from forerun.errors import DrafterError
from forerun.loader.spec import ModelSpec
from forerun.models.base import Tap, check_taps
from forerun.ops.threads import torch_threads

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems")
_FINAL_NORMS = ("norm", "final_layernorm", "final_layer_norm", "final_norm", "ln_f", "norm_f", "embedding_norm")


class Caller:
    def __init__(self, module: nn.Module, spec: ModelSpec, threads: int = 1) -> None:
        self.threads = threads  # PyTorch's
        self.module = module
        self.spec = spec
        self.arguments = inspect.signature(module.forward).parameters
        self.cache_name = next((name for name in _CACHE_NAMES if name in self.arguments), None)

    def __call__(
        self, tokens: list[int], outputs: list[int], taps: Iterable[Tap] = (), **arguments: Any
    ) -> tuple[Tensor, dict[Tap, Tensor], Any]:
        """The logits of the rows `outputs`, the tapped states of all rows, and the cache that the model returns."""
        # Some models cannot do without any logits.
        wanted, entering = torch.tensor(outputs or [len(tokens) - 1], device="cpu"), dict[int, Tensor]()
        if "logits_to_keep" in self.arguments:
            arguments["logits_to_keep"] = wanted
        with torch_threads(self.threads), torch.no_grad(), ExitStack() as hooks:
            for layer in {tap.layer for tap in taps}:
                hooks.callback(self._hook(layer, entering).remove)
            result = self.module(input_ids=torch.tensor([tokens], device="cpu"), return_dict=True, **arguments)
            logits = result.logits[0] if "logits_to_keep" in arguments else result.logits[0, wanted]
            states = {tap: entering[tap.layer].reshape(len(tokens), self.spec.hidden) for tap in taps}
            states |= {tap: self._final_norm()(states[tap][None])[0] for tap in taps if tap.normed}
        cache = next((result[name] for name in _CACHE_NAMES if name in result), None)
        return logits[: len(outputs), : self.spec.vocabulary].float().contiguous(), states, cache

    def check_taps(self, taps: Iterable[Tap]) -> None:
        check_taps(taps, range(self.spec.layers))
        for tap in taps:
            self._final_norm() if tap.normed else self._layers()

    def _hook(self, number: int, entering: dict[int, Tensor]) -> Any:
        def before(_: nn.Module, args: Any, kwargs: Any) -> None:
            entering[number] = (args[0] if args else kwargs["hidden_states"]).clone()

        def after(_: nn.Module, args: Any, output: Any) -> None:
            entering[number] = (output if isinstance(output, Tensor) else output[0]).clone()

        _, layers = self._layers()
        if number < len(layers):
            return layers[number].register_forward_pre_hook(before, with_kwargs=True)
        return layers[-1].register_forward_hook(after)

    def _layers(self) -> tuple[nn.Module, nn.ModuleList]:
        """The list of layers, and the module that holds it."""
        for parent in self.module.modules():
            for child in parent.children():
                if isinstance(child, nn.ModuleList) and len(child) == self.spec.layers:
                    return parent, child
        raise DrafterError(f"the layers of this {self.spec.family} model cannot be found, so it has no taps")

    def _final_norm(self) -> nn.Module:
        parts = dict(self._layers()[0].named_children())
        if name := next((name for name in _FINAL_NORMS if name in parts), None):
            return parts[name]
        raise DrafterError(f"the final norm of this {self.spec.family} model cannot be found, so no tap can be normed")
