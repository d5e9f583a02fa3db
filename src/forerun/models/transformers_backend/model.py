"""Prepares a transformers model, and finds the most that it can check: trees, chains or no drafts."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from forerun.cache import CacheLayout, KVBudget, KVCache, Role
from forerun.errors import DrafterError, ModelError, OptionError, one_line
from forerun.loader.checkpoint import Checkpoint, check_memory
from forerun.loader.families.rope import VARYING_TYPES
from forerun.loader.spec import Unsupported
from forerun.loader.via_transformers import format_of, quiet_transformers
from forerun.models.base import Embeddings, Pass, Speculation, Tap
from forerun.models.transformers_backend import trees
from forerun.models.transformers_backend.calls import Caller
from forerun.models.transformers_backend.chains import ChainPass, TransformersCache
from forerun.models.transformers_backend.packed import packed_copy
from forerun.models.transformers_backend.self_test import SelfTest
from forerun.models.vision import VisionTower
from forerun.models.weight_plan import WeightPlan
from forerun.ops.formats import KVFormat
from forerun.utils.log import notice

_RECURRENT_LAYERS = {"mamba", "linear_attention", "conv", "hybrid", "recurrent"}
# A short self-test cannot show what these do in a long text.
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "attention"}
_LONG_RANGE_OPTIONS = ("attn_temperature_tuning", "index_topk")
# Best first: what it checks, whether it has a cache, and what the user is told.
_WAYS: tuple[tuple[Speculation, bool, str], ...] = (
    ("trees", True, ""),
    ("chains", True, "verifies chains and not trees"),
    ("none", True, "is decoded plainly"),
    ("none", False, "is decoded plainly and with no cache, which is slow"),
)


class TransformersModel:
    exact = False  # PyTorch's norms and activations round differently as the batch changes
    offloaded_layers = 0
    tower: VisionTower | None = None
    decoder = None

    def __init__(self, checkpoint: Checkpoint, plan: WeightPlan, length: int) -> None:
        self.checkpoint, self.spec, self.plan, self.backend = checkpoint, checkpoint.spec, plan, plan.backend
        self._length = length
        self._attention: list[trees.Attention] = []
        original = checkpoint.module()
        self.weight_format = plan.format_in_memory(format_of(original.dtype))
        if checkpoint.keeps_module:
            check_memory(checkpoint.name, original.num_parameters(), self.weight_format.bytes_per_weight)
        self.module: Any = packed_copy(original, plan)
        del original  # each dense matrix leaves memory as it is packed
        self._config = self.module.config.get_text_config(decoder=True)
        self.heads = getattr(self._config, "num_attention_heads", None) or 1
        with quiet_transformers():
            self.module.set_experts_implementation("eager")  # one product for each expert
            self.module.set_attn_implementation("eager")
            self._caller = Caller(self.module, self.spec)
            try:
                _fix_rope(self.module, length)
                test = SelfTest(self._caller, bool(plan.convert_to))
            except Exception as error:  # the model's own code may raise anything
                raise ModelError(f"{checkpoint.name} does not run in transformers: {one_line(error)}") from error
            self._choose(test)

    def embeddings(self) -> Embeddings:
        embedding, head, config = self.module.get_input_embeddings(), self.module.get_output_embeddings(), self._config
        shapes = {getattr(getattr(table, "weight", None), "shape", (0, 0))[1] for table in (embedding, head)}
        if shapes != {self.spec.hidden}:
            raise DrafterError(
                f"the embeddings of {self.checkpoint.name} are not as wide as its states, so no head fits"
            )
        return Embeddings(
            embedding.weight,
            head.weight,
            float(getattr(embedding, "embed_scale", 1.0)),
            (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0),
            getattr(config, "final_logit_softcapping", None) or 0.0,
        )

    def new_cache(self, budget: KVBudget, role: Role = "target") -> KVCache:
        if self._attention:
            dim = max(layer.dim for layer in self._attention)
            layout = CacheLayout.uniform(len(self._attention), self._attention[0].kv_heads, dim)
            cache = KVCache(self.backend, layout, budget, role)
            for number, scales in enumerate(self._channel_scales):
                cache.stores.scale_channels(number, scales)
            return cache
        if budget.dtype == KVFormat.INT8:
            raise OptionError(f"{self.checkpoint.name} keeps a KV cache of its own, in float32; leave kv_dtype as auto")
        # An estimate, for float32.
        kv_heads = getattr(self._config, "num_key_value_heads", None) or self.heads
        dim = min(max(self.spec.hidden // self.heads, 1), 256)
        layers = self.spec.layers * 4 // self.backend.kv_format(budget.dtype).bytes
        layout = CacheLayout.uniform(layers, kv_heads, dim)
        return TransformersCache(self.backend, layout, budget, rolls_back=self.speculation == "chains")

    def bind(self, cache: KVCache, max_rows: int = 0, taps: Iterable[Tap] = ()) -> Pass:
        self._caller.check_taps(taps := tuple(taps))
        if isinstance(cache, TransformersCache):
            return ChainPass(self._caller, self.backend, cache, taps, self._caches)
        return trees.TreePass(self._caller, self.backend, self._attention, cache, taps)

    def _choose(self, test: SelfTest) -> None:
        name, reason = self.checkpoint.name, ""
        for speculation, caches, message in _WAYS:
            try:
                self._set_up(speculation, caches)
                test.run(speculation, self.new_cache, self.bind)
            except Exception as error:
                reason = one_line(error) if isinstance(error, Unsupported) else f"it raised {one_line(error)}"
                continue
            if message:
                notice(f"{name} {message}, because {reason}")
            return
        raise ModelError(f"{name} cannot be run a token at a time, because {reason}; is it a causal model?")

    def _set_up(self, speculation: Speculation, caches: bool) -> None:
        self.speculation, self._caches, self._attention = speculation, caches, []
        self.module.set_attn_implementation("eager")
        layer_types = set(getattr(self._config, "layer_types", None) or ())
        if speculation != "none" and (getattr(self.module, "_is_stateful", False) or layer_types & _RECURRENT_LAYERS):
            raise Unsupported("it has a recurrent state, which cannot be rolled back past a rejected token")
        if speculation != "trees":
            if caches and not self._caller.cache_name:
                raise Unsupported("it keeps no cache")
            return
        if unusual := layer_types - _PLAIN_LAYERS:
            raise Unsupported(f"it has layers of the type {min(unusual)}")
        if option := next((name for name in _LONG_RANGE_OPTIONS if getattr(self._config, name, None)), None):
            raise Unsupported(f"it has the option {option}")
        self.module.set_attn_implementation(trees.IMPLEMENTATION)
        self._attention = trees.survey(self._caller, self._length)
        dim = max(layer.dim for layer in self._attention)
        self._channel_scales = trees.measure_channels(self._caller, dim, self._length, self.spec.vocabulary)
        self.heads = max(layer.heads for layer in self._attention)


def _fix_rope(model: nn.Module, length: int) -> None:
    """Lets each varying RoPE see the last position once, and then keeps those frequencies."""
    modules: list[Any] = list(model.modules())
    last = torch.zeros(1, dtype=torch.float32, device="cpu"), torch.tensor([[length - 1]], device="cpu")
    for module in modules:
        kinds = getattr(module, "rope_type", None)
        if isinstance(kinds, dict):
            for layer_type in [layer_type for layer_type, kind in kinds.items() if kind in VARYING_TYPES]:
                module(*last, layer_type)
                kinds[layer_type] = "default"
        elif kinds in VARYING_TYPES and hasattr(module, "inv_freq"):
            module(*last)
            module.rope_type = "default"
