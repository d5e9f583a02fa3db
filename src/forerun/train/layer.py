"""A Llama decoder layer with gradients, under the names that checkpoints use."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

WINDOW = 256  # positions that a head attends to. It is trained on stretches as long, and so knows every distance
NORM_EPS = 1e-5
_ROPE_THETA = 10_000.0


class Keys(NamedTuple):
    """What one step of drafting leaves in a layer's cache."""

    rows: Tensor
    keys: Tensor  # [stretches, heads, rows, dim]
    values: Tensor


def layer_config(hidden: int) -> dict[str, Any]:
    """Every head has keys of its own, since in EAGLE-3 the token reaches the layer only through the values."""
    most = max(hidden // (128 if hidden >= 2048 else 64), 1)
    heads = max(count for count in range(1, most + 1) if hidden % count == 0)
    return {
        "hidden_size": hidden,
        "intermediate_size": -(-8 * hidden // (3 * 64)) * 64,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": hidden // heads // 2 * 2,
        "hidden_act": "silu",
        "rms_norm_eps": NORM_EPS,
        "rope_theta": _ROPE_THETA,
        "sliding_window": WINDOW,
        "tie_word_embeddings": False,
    }


class _RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())  # products may be in bfloat16


def norm(weight: Tensor) -> nn.RMSNorm:
    result = _RMSNorm(len(weight), NORM_EPS)
    result.weight.data = weight.clone()
    return result


class _Times(nn.Module):
    def __init__(self, factor: Tensor) -> None:
        super().__init__()
        self.factor = nn.Buffer(factor)

    def forward(self, weight: Tensor) -> Tensor:
        return weight * self.factor


def rescale(module: nn.Module, factor: Tensor) -> None:
    """The optimiser sees weights of ordinary size, though hidden states have dimensions a hundred times the rest."""
    parametrize.register_parametrization(module, "weight", _Times(factor))


def linear(inputs: int, outputs: int, gain: float = 1.0, bias: bool = False) -> nn.Linear:
    result = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(result.weight, std=gain * inputs**-0.5)
    if bias:
        nn.init.zeros_(result.bias)
    return result


class DraftLayer(nn.Module):
    def __init__(self, hidden: int, inputs: int | None = None) -> None:
        super().__init__()
        config, inputs = layer_config(hidden), inputs or hidden
        self._heads, self._dim, inner = config["num_attention_heads"], config["head_dim"], config["intermediate_size"]
        width = self._heads * self._dim
        self.self_attn = nn.ModuleDict({f"{name}_proj": linear(inputs, width, 0.8) for name in "qkv"})
        self.self_attn["o_proj"] = linear(width, hidden, 0.5)
        # With keys like its queries, a row starts by attending to itself, and to rows like it.
        self.self_attn["k_proj"].load_state_dict(self.self_attn["q_proj"].state_dict())
        self.post_attention_layernorm = norm(torch.ones(hidden))
        self.mlp = nn.ModuleDict({f"{name}_proj": linear(hidden, inner) for name in ("gate", "up")})
        self.mlp["down_proj"] = linear(inner, hidden, 0.1)

    def forward(self, x: Tensor, residual: Tensor, rows: Tensor, texts: Tensor, cache: list[Keys]) -> Tensor:
        """`x` is [stretches, rows, inputs], as attention reads it. The first step of a `cache` has every row.

        At later steps a row stands for a drafted token. It sees the text up to its root, and its own earlier steps.
        """
        positions = rows + len(cache)
        q, k, v = (self._project(name, x) for name in "qkv")
        cache.append(Keys(rows, self._rotated(k, positions), v))
        first = cache[0].rows
        in_text = (
            (first <= rows[:, None]) & (first > positions[:, None] - WINDOW) & (texts[:, rows, None] == texts[:, None])
        )
        own = [(rows[:, None] == step.rows).expand(len(x), -1, -1) for step in cache[1:]]
        attended = functional.scaled_dot_product_attention(
            self._rotated(q, positions),
            torch.cat([step.keys for step in cache], 2),
            torch.cat([step.values for step in cache], 2),
            torch.cat([in_text, *own], 2)[:, None],
        )
        return self._finish(attended, residual)

    def _project(self, name: str, x: Tensor) -> Tensor:
        """[stretches, heads, rows, dim]."""
        projected: Tensor = self.self_attn[f"{name}_proj"](x)
        return torch.unflatten(projected, 2, (self._heads, self._dim)).transpose(1, 2)

    def _finish(self, attended: Tensor, residual: Tensor) -> Tensor:
        y = residual + self.self_attn["o_proj"](attended.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(y)
        out: Tensor = y + self.mlp["down_proj"](
            functional.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        )
        return out

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None] * _ROPE_THETA ** -(torch.arange(0, self._dim, 2, device=x.device) / self._dim)
        (a, b), cosine, sine = x.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([a * cosine - b * sine, b * cosine + a * sine], -1)
