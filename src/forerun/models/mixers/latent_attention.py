import functools

import numpy as np

from forerun.loader.spec import Latent, LayerSpec
from forerun.models.recorder import Recorder
from forerun.models.weight_loader import Linear, WeightLoader
from forerun.ops.arrays import Array, HostArray
from forerun.ops.formats import Weight, as_floats, take_outputs

_NORM_EPS = 1e-6  # of the two latents, whatever the config gives the other norms


class LatentAttention:
    """DeepSeek's attention, always in the absorbed form, since the expanded one would round differently.

    Each query is projected into the latent's space, and all heads attend to one vector for each token. That vector, and
    each query, starts with the dimensions that RoPE turns.
    """

    def __init__(self, loader: WeightLoader, layer: LayerSpec, inputs: int) -> None:
        own, spec, latent = loader.under("self_attn."), loader.spec, loader.spec.latent
        assert latent
        self._latent, self._queries = latent, spec.heads * (latent.rope_dim + latent.nope_dim)
        rank = latent.query_rank

        def queries(module: str, width: int) -> Weight:
            return take_outputs(
                own.weight(module, self._queries, width), _rope_first(latent, spec.heads, latent.nope_dim)
            )

        def first() -> list[Weight]:
            keys = take_outputs(
                own.weight("kv_a_proj_with_mqa", spec.head_dim, inputs), _rope_first(latent, 1, latent.kv_rank)
            )
            return [own.weight("q_a_proj", rank, inputs) if rank else queries("q_proj", inputs), keys]

        self._first = Linear(own.matrix("kv_a_proj_with_mqa", first))
        self._kv_norm = own.norm("kv_a_layernorm", latent.kv_rank)
        self._query_norm = own.norm("q_a_layernorm", rank) if rank else None
        self._query_up = Linear(own.matrix("q_b_proj", lambda: [queries("q_b_proj", rank)]) if rank else None)
        self._key_up, self._value_up = (
            [
                own.matrix(f"{part}_b_proj.{head}", functools.partial(_up, own, latent, part, head), keeps_8_bits=True)
                for head in range(spec.heads)
            ]
            for part in "kv"
        )
        self.out = own.linear(["o_proj"], [spec.hidden], spec.heads * latent.value_dim)
        self.matrices = [self._first.matrix, *([self._query_up.matrix] if rank else []), *self._key_up, *self._value_up]

    def record(self, recorder: Recorder, number: int, x: Array) -> Array:
        program, latent, layer = recorder.program, self._latent, recorder.spec.each_layer[number]
        heads, dim = recorder.spec.heads, recorder.spec.head_dim
        assert layer.rope
        first = recorder.linear(x, self._first, "latents", (latent.query_rank or self._queries) + dim)
        queries, compressed = first[:, :-dim], first[:, -latent.kv_rank :]
        program.rms_norm(compressed, self._kv_norm.weight, _NORM_EPS, compressed)
        if self._query_norm:
            program.rms_norm(queries, self._query_norm.weight, _NORM_EPS, queries)
            queries = recorder.linear(queries, self._query_up, "queries", self._queries)
        qkv, attended = recorder.buffer("qkv", (heads + 2) * dim), recorder.buffer("attended", heads * dim)
        program.linear_heads(queries, self._key_up, qkv[:, : heads * dim])
        for part in (qkv[:, -2 * dim : -dim], qkv[:, -dim:]):  # the key and the value
            program.copy(first[:, -dim:], part)
        program.rope(qkv, recorder.rotations(layer.rope), heads + 1, dim)
        program.attention(qkv, *recorder.cache.stores.of(number), layer.attention_scale, attended, layer.window)
        program.linear_heads(attended, self._value_up, out := recorder.buffer("values", heads * latent.value_dim))
        return out


def _rope_first(latent: Latent, heads: int, others: int) -> HostArray:
    """An order for the rows of heads that end with the dimensions that turn."""
    turned = np.arange(latent.rope_dim)
    turned = np.r_[turned[::2], turned[1::2]] if latent.interleaves_rope else turned
    return np.add.outer(np.arange(heads) * (others + latent.rope_dim), np.r_[others + turned, :others]).ravel()


def _up(loader: WeightLoader, latent: Latent, part: str, head: int) -> list[Weight]:
    """One head's matrix from a query to the latent, or from the latent to a value. GGUF has them so already."""
    heads, (_, rank, _, nope, value, _) = loader.spec.heads, latent
    if loader.has(f"{part}_b_proj.weight"):
        outputs, inputs = (rank, nope) if part == "k" else (value, rank)
        whole = loader.weight(f"{part}_b_proj", heads * outputs, inputs)
        return [take_outputs(whole, slice(head * outputs, (head + 1) * outputs))]
    whole, start = loader.weight("kv_b_proj", heads * (nope + value), rank), head * (nope + value) + nope
    if part == "k":
        return [as_floats(take_outputs(whole, slice(start - nope, start))).T]
    return [take_outputs(whole, slice(start, start + value))]
