"""Passes over trees: the model sees one flat row of tokens, and Forerun does its attention on the paged cache.

That is right only if nothing but attention mixes the rows, which the self-test finds out.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from forerun import tree
from forerun.cache import KVCache
from forerun.loader.spec import Unsupported
from forerun.models.base import Tap
from forerun.models.mixers.channel_scales import PROBES, channel_scales
from forerun.ops import Backend, Span
from forerun.ops.arrays import Array, HostArray, to_torch

IMPLEMENTATION = "forerun"

Call = Callable[..., tuple[Tensor, dict[Tap, Tensor], Any]]  # a `Caller`, or anything that is called like one

# Arguments that reach the attention function, and do not change what it computes.
_HARMLESS = frozenset(
    {"dropout", "sliding_window", "position_ids", "cache_position", "position_embeddings", "logits_to_keep"}
    | {"use_cache", "return_dict", "output_attentions", "output_hidden_states", "output_router_logits"}
)


class Attention(NamedTuple):
    """One call of the attention function within a pass."""

    heads: int
    kv_heads: int
    dim: int  # of keys or of values, whichever is wider
    window: int


class _Handler(NamedTuple):
    mask: Callable[..., Tensor | None]
    attend: Callable[..., Tensor]


_handler: ContextVar[_Handler] = ContextVar("handler")


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """A model may run each row several times over, as guidance does. Those copies are cached as more heads."""
    folded = (x.flatten(0, 1)[None] for x in (query, key, value))
    out = _handler.get().attend(*folded, *args, **kwargs)  # [1, rows, copies * heads, dim]
    return torch.unflatten(out[0], 1, (len(query), -1)).transpose(0, 1).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda **arguments: _handler.get().mask(**arguments))


def _call(
    caller: Call, handler: _Handler, tokens: list[int], positions: list[int], outputs: list[int], taps: Iterable[Tap]
) -> tuple[Tensor, dict[Tap, Tensor]]:
    position_ids, previous = torch.tensor([positions], device="cpu"), _handler.set(handler)
    try:
        # Without a mask, transformers would take positions that start again for packed sequences.
        arguments = {"position_ids": position_ids, "attention_mask": torch.ones_like(position_ids), "use_cache": False}
        return caller(tokens, outputs, taps, **arguments)[:2]
    finally:
        _handler.reset(previous)


def survey(caller: Call, length: int) -> list[Attention]:
    """Runs the model once, to see what each layer asks of attention in texts of up to `length` tokens."""
    layers: list[Attention] = []
    masks: list[tuple[Tensor, int]] = []

    def mask(mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
        masks.append((_stand_in(), _window(mask_function, length)))
        return masks[-1][0]

    def attend(query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **more: Any) -> Tensor:
        given = {name for name, one in more.items() if one is not None and (name, one) != ("is_causal", True)}
        if unknown := given - _HARMLESS - {"scaling", "softcap"}:
            raise Unsupported(f"its attention takes {min(unknown)}")
        window = next((window for ours, window in masks if ours is attention_mask), None)
        if window is None or key.shape[1:3] != value.shape[1:3] or key.shape[2] != query.shape[2]:
            raise Unsupported("its attention has a mask or keys of its own making")
        layers.append(Attention(query.shape[1], key.shape[1], max(key.shape[3], value.shape[3]), window))
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    _call(caller, _Handler(mask, attend), [0, 0], [0, 1], [1], ())
    if not layers:
        raise Unsupported("its attention cannot be replaced")
    if len({layer.kv_heads for layer in layers}) > 1:
        raise Unsupported("its layers differ in their count of key heads")
    return layers


def measure_channels(caller: Call, dim: int, length: int, vocabulary: int) -> list[HostArray]:
    """Each layer's scales for the KV cache. The positions span the whole length, so that RoPE's mixing shows."""
    scales: list[HostArray] = []

    def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        by_kv_head = (x.reshape(key.shape[1], -1, x.shape[3]).transpose(0, 1).float() for x in (query, key, value))
        queries, keys, values = (functional.pad(x, (0, dim - x.shape[2])).numpy() for x in by_kv_head)
        scales.append(channel_scales(queries, keys, values, turned=0))
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    tokens = [vocabulary // 4 + row * vocabulary // (4 * PROBES) for row in range(PROBES)]
    positions = [row * (length - 1) // (PROBES - 1) for row in range(PROBES)]
    _call(caller, _Handler(lambda **_: _stand_in(), attend), tokens, positions, [PROBES - 1], ())
    return scales


def _stand_in() -> Tensor:
    return torch.zeros(1, 1, 1, 1, dtype=torch.float32, device="cpu")


def _window(mask_function: Callable[..., Tensor], length: int) -> int:
    """0 for a plain causal mask. Two rows are looked at, since one row of a chunked mask is a window too."""
    keys, zero = torch.arange(length, device="cpu"), torch.zeros((), dtype=torch.long, device="cpu")
    window = int(mask_function(zero, zero, keys[-1], keys).sum())
    for query in (keys[-1], keys[-2], keys[length // 2], keys[0]):
        if not torch.equal(mask_function(zero, zero, query, keys), (keys <= query) & (keys > query - window)):
            raise Unsupported("its mask is neither causal nor a sliding window")
    return window % length


class TreePass:
    experts_read = None

    def __init__(
        self, caller: Call, backend: Backend, layers: list[Attention], cache: KVCache, taps: Iterable[Tap]
    ) -> None:
        self._caller, self._backend, self._layers, self._cache = caller, backend, layers, cache
        self._wanted = tuple(taps)
        self.taps: dict[Tap, Array] = {}

    def run(self, spans: Sequence[Span]) -> Array:
        tokens: list[int] = []
        positions: list[int] = []
        outputs: list[int] = []
        for span in spans:
            trunk = span.start + len(span.tokens) - len(span.parents)
            each = [*range(span.start, trunk), *(trunk - 1 + depth for depth in tree.depths(span.parents))]
            tokens += span.tokens
            positions += each[-len(span.tokens) :]
            outputs += range(len(tokens) - span.outputs, len(tokens))
        numbers, dim = iter(range(len(self._layers))), max(layer.dim for layer in self._layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **more: Any) -> Tensor:
            number, scale = next(numbers), more.get("scaling") or query.shape[3] ** -0.5
            # [heads, rows, dim] each. Zeros widen the narrower ones, and change no product.
            parts = [
                x[0] if x.shape[3] == dim else functional.pad(x[0], (0, dim - x.shape[3])) for x in (query, key, value)
            ]
            qkv = torch.cat([part.transpose(0, 1) for part in parts], 1).flatten(1).float().contiguous()
            program = self._backend.program()
            out = program.buffer(len(qkv), query.shape[1] * dim)
            window, cap = self._layers[number].window, more.get("softcap") or 0.0
            program.attention(
                self._backend.asarray(qkv), *self._cache.stores.of(number), float(scale), out, window, cap
            )
            program.run(spans)
            return to_torch(out).view(1, len(qkv), -1, dim)[..., : value.shape[3]].contiguous()

        handler = _Handler(lambda **_: _stand_in(), attend)
        logits, taps = _call(self._caller, handler, tokens, positions, outputs, self._wanted)
        self.taps = {tap: self._backend.asarray(states) for tap, states in taps.items()}
        return self._backend.asarray(logits)
