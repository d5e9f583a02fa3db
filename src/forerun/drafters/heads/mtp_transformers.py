"""MTP modules of a family that the decoder lacks. transformers builds them, and they run as its target does."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_layers

from forerun.cache import CacheLayout, KVCache
from forerun.draft import DrafterContext
from forerun.errors import DrafterError, one_line
from forerun.loader.via_transformers import quiet_transformers
from forerun.models import Tap
from forerun.models.transformers_backend import TransformersModel, trees
from forerun.models.transformers_backend.packed import packed_copy
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Span
from forerun.ops.arrays import Array, to_torch
from forerun.ops.threads import torch_threads


def load_stages(name: str, context: DrafterContext, plan: WeightPlan, count: int) -> list["_Stage"]:
    target = context.target
    kind: Any = getattr(modeling_layers, "MtpModel", None)
    if not isinstance(target, TransformersModel):
        raise DrafterError(f"the MTP modules in {name} are not of the family of {target.checkpoint.name}")
    if not hasattr(kind, "forward_layer"):
        raise DrafterError(f"this transformers cannot run the MTP modules in {name} one by one; upgrade it")
    if target.speculation != "trees":
        raise DrafterError(f"the MTP modules in {name} need attention over trees, which their model cannot take")
    # transformers reads the files that the main model names, and looks in them for what that model ignores.
    main, layers = copy.copy(target.module), target.spec.layers
    main.config = copy.deepcopy(main.config)
    main.config.name_or_path, main.config.get_text_config().num_mtp_layers = name, count
    ignored = main._keys_to_ignore_on_load_unexpected or ()  # noqa: SLF001
    main._keys_to_ignore_on_load_unexpected = [*ignored, *(rf"layers\.{layers + n}\." for n in range(count))]  # noqa: SLF001
    try:
        with quiet_transformers():
            modules = kind.from_pretrained(main)
            for part in {"layers", "shared_post_norm"} & dict(modules.named_children()).keys():
                setattr(modules, part, packed_copy(getattr(modules, part), plan))
            return [_Stage(modules.eval(), number, context) for number in range(count)]
    except Exception as error:  # the model's own code may raise anything
        cause = str(error).rpartition("conversion mapping?): ")
        problem = f"it lacks the tensors {cause[2][:200]}" if cause[0] else one_line(error)
        raise DrafterError(f"the MTP modules in {name} cannot be run: {problem}") from error


class _Stage:
    def __init__(self, modules: Any, number: int, context: DrafterContext) -> None:
        target = context.target
        self._modules, self._number = modules, number
        self._states = torch.zeros(2, target.spec.hidden, dtype=torch.float32, device="cpu")  # for the survey's rows
        attention = trees.survey(self._call, target.spec.max_positions)
        dim = max(layer.dim for layer in attention)
        self.cache = KVCache(
            target.backend, CacheLayout.uniform(len(attention), attention[0].kv_heads, dim), context.kv, "drafter"
        )
        self._pass = trees.TreePass(self._call, target.backend, attention, self.cache, ())

    def run(self, spans: Sequence[Span], states: Array) -> Array:
        self._states = to_torch(states)
        with torch_threads(1):
            return self._pass.run(spans)

    @torch.no_grad()
    def _call(
        self, tokens: list[int], outputs: list[int], taps: Iterable[Tap] = (), **arguments: Any
    ) -> tuple[Tensor, dict[Tap, Tensor], Any]:
        positions = arguments["position_ids"] + self._number + 1  # those of the tokens, and not of the states
        ids = torch.tensor([tokens], device="cpu")
        states = self._modules.forward_layer(self._number, self._states[None], positions, None, input_ids=ids)
        return states[0, outputs].float(), {}, None
