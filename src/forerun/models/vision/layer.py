"""A layer of the encoder. All patches cache their keys and values first, and can then attend a few at a time."""

import numpy as np

from forerun.models.vision.modules import Linear, Loader, Workspace
from forerun.models.weight_loader import Norm
from forerun.ops import KVStore
from forerun.ops.arrays import HostArray


class EncoderLayer:
    def __init__(self, loader: Loader, number: int) -> None:
        files, self._spec = loader.files, (spec := loader.files.spec)
        hidden, dim, is_gemma, prefix = spec.hidden, spec.head_dim, spec.has_gemma_layers, f"v.blk.{number}."
        queries, keys = spec.heads * dim, spec.kv_heads * dim
        # Gemma turns the two quarters within each half of a head. In this order, our RoPE pairs the same dimensions.
        order = np.arange(dim).reshape(2, 2, -1).swapaxes(0, 1).ravel() if is_gemma else np.arange(dim)

        def linear(name: str, outputs: int, inputs: int, rows: slice | HostArray = slice(None)) -> Linear:
            return loader.linear(prefix + name, outputs, inputs, not is_gemma, rows, spec.clamps)

        def norm(name: str, width: int = hidden) -> Norm:
            return loader.norm(prefix + name, width, not is_gemma)

        if files.has(f"{prefix}attn_qkv.bias"):
            parts = (slice(at, at + hidden) for at in range(0, 3 * hidden, hidden))
            self._q, self._k, self._v = (linear("attn_qkv", 3 * hidden, hidden, part) for part in parts)
        else:
            self._q = linear("attn_q", queries, hidden, np.arange(queries).reshape(-1, dim)[:, order].ravel())
            self._k = linear("attn_k", keys, hidden, np.arange(keys).reshape(-1, dim)[:, order].ravel())
            self._v = linear("attn_v", keys, hidden)
        self._out, self._down = linear("attn_out", hidden, queries), linear("ffn_down", hidden, spec.intermediate)
        self._mlp_in = [linear(f"ffn_{name}", spec.intermediate, hidden) for name in ("gate", "up")[not is_gemma :]]
        self._before_attention, self._before_mlp = norm("ln1"), norm("ln2")
        self._after_attention = self._after_mlp = self._query_norms = self._kv_norms = None
        if is_gemma:
            self._after_attention, self._after_mlp = norm("attn_post_norm"), norm("ffn_post_norm")
            of_q, of_k = (norm(f"attn_{name}_norm", dim).weight[order] for name in "qk")
            self._query_norms = np.tile(of_q, (spec.heads, 1))
            self._kv_norms = np.repeat([of_k, np.ones_like(of_k)], spec.kv_heads, 0)

    def record_keys(self, work: Workspace, x: HostArray, rotations: HostArray | None, store: KVStore) -> None:
        normed, width = work.norm(x, self._before_attention), self._k.outputs
        both = work.buffer("keys and values", 2 * width)
        work.linear(normed, self._k, both[:, :width])
        work.linear(normed, self._v, both[:, width:])
        self._turn(work, both, self._kv_norms, rotations, self._spec.kv_heads)
        work.program.cache_kv(both, store, 0)

    def record_rest(self, work: Workspace, x: HostArray, rotations: HostArray | None, store: KVStore) -> None:
        """It adds to `x`. The span must end with the tile's last slot, so that its rows see every patch."""
        spec, program = self._spec, work.program
        queries = work.linear(work.norm(x, self._before_attention), self._q, "queries")
        self._turn(work, queries, self._query_norms, rotations, spec.heads)
        scale, attended = (
            1.0 if spec.has_gemma_layers else spec.head_dim**-0.5,
            work.buffer("attended", self._q.outputs),
        )
        program.attention(queries, store, 0, scale, attended, causal=False)
        _residual(work, attended, self._out, self._after_attention, x)

        normed, width = work.norm(x, self._before_mlp), spec.intermediate
        wide = work.buffer("wide", len(self._mlp_in) * width)
        for number, linear in enumerate(self._mlp_in):
            work.linear(normed, linear, wide[:, number * width : (number + 1) * width])
        (program.gate if spec.has_gemma_layers else program.activate)(wide, spec.activation, wide[:, :width])
        _residual(work, wide[:, :width], self._down, self._after_mlp, x)

    def _turn(
        self, work: Workspace, x: HostArray, norms: HostArray | None, rotations: HostArray | None, heads: int
    ) -> None:
        if norms is not None:
            work.program.norm_heads(x, norms, self._spec.norm_eps)
        if rotations is not None:
            work.program.rope(x, rotations, heads, self._spec.head_dim)


def _residual(work: Workspace, x: HostArray, linear: Linear, norm: Norm | None, states: HostArray) -> None:
    if norm:
        work.program.add(work.norm(work.linear(x, linear, "residual"), norm), states)
    else:
        work.linear(x, linear, states, accumulate=True)
