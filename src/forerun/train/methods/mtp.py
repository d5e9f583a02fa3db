"""Multi-token prediction: DeepSeek-V3's modules in a row, and Gloeckle's heads side by side."""

from typing import Any

import torch
from torch import Tensor, nn

from forerun.train.batches import Batch
from forerun.train.layer import DraftLayer, Keys, layer_config, linear, norm, rescale
from forerun.train.methods.base import Network, Prediction, Start, token_loss
from forerun.train.samples import FINAL, TRUNK
from forerun.train.vocabulary import Candidates

_SCORED_DEPTH = 3  # of a single module, which drafts deeper from its own output


class _PlainLayer(DraftLayer):
    def __init__(self, hidden: int) -> None:
        super().__init__(hidden)
        self.input_layernorm = norm(torch.ones(hidden))

    def run(self, x: Tensor, batch: Batch, cache: list[Keys]) -> Tensor:
        return self.forward(self.input_layernorm(x), x, batch.all_rows, batch.texts, cache)


def _norm_of_scale(scale: Tensor) -> nn.Module:
    result = norm(torch.ones_like(scale))
    rescale(result, scale)
    return result


def _levelling_norm(typical: Tensor) -> nn.Module:
    """It leaves each dimension of such states at about 1."""
    return _norm_of_scale(typical.square().mean().sqrt() / typical)


class _Module(_PlainLayer):
    def __init__(self, typical: Tensor) -> None:
        super().__init__(hidden := len(typical))
        self.enorm, self.hnorm = norm(torch.ones(hidden)), _levelling_norm(typical)
        self.eh_proj = linear(2 * hidden, hidden, 0.5)
        self.shared_head = nn.ModuleDict({"norm": _norm_of_scale(typical)})


class _Mtp(Network):
    drafter = "mtp"

    def loss(self, predictions: list[Prediction], batch: Batch, candidates: Candidates) -> Tensor:
        return torch.stack(
            [token_loss(prediction, batch, candidates) for prediction in predictions[: self.start.depth]]
        ).mean()

    def config(self) -> dict[str, Any]:
        """Mistral's layer is Llama's with a window."""
        return layer_config(self.hidden) | {
            "model_type": "mistral",
            "num_hidden_layers": self.start.target.layers,
            "vocab_size": self.start.vocabulary.target_size,
            "max_position_embeddings": self.start.positions,
        }


class SequentialModules(_Mtp):
    default_depth = 1

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self.layers = nn.ModuleList(_Module(start.typical[FINAL]) for _ in range(start.depth))

    def forward(self, batch: Batch) -> list[Prediction]:
        steps: list[tuple[Any, list[Keys]]] = [(module, []) for module in self.layers]
        if len(steps) == 1 and not self.training:
            steps *= _SCORED_DEPTH
        predictions, rows, states = [], batch.all_rows, batch.states[:, :, FINAL]
        for depth, (module, cache) in enumerate(steps, 1):
            embedded = self.embed(batch, rows, depth) * self.start.vocabulary.embeddings.embedding_scale
            x = module.eh_proj(torch.cat([module.enorm(embedded), module.hnorm(states)], 2))
            states = module.shared_head["norm"](module.run(x, batch, cache))
            predictions.append(Prediction(depth, rows, states))
        return predictions

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = {}
        for name, tensor in self.tensors().items():
            _, number, rest = name.split(".", 2)
            tensors[f"model.layers.{(self.start.target.layers or 0) + int(number)}.{rest}"] = tensor
        return self.config() | {"num_nextn_predict_layers": len(self.layers)}, tensors


class ParallelHeads(_Mtp):
    default_depth = 2

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        trunk, heads = start.typical[TRUNK], [_PlainLayer(self.hidden) for _ in range(start.depth)]
        for head in heads:
            rescale(head.input_layernorm, trunk.square().mean().sqrt() / trunk)
            for writer in (head.self_attn["o_proj"], head.mlp["down_proj"]):
                rescale(writer, trunk[:, None])
        self.extra_heads = nn.ModuleList(heads)
        self.norm = _norm_of_scale(start.typical[FINAL] * trunk.square().mean().sqrt() / trunk)

    def forward(self, batch: Batch) -> list[Prediction]:
        heads: Any = self.extra_heads
        return [
            Prediction(depth, batch.all_rows, self.norm(head.run(batch.states[:, :, TRUNK], batch, [])))
            for depth, head in enumerate(heads, 1)
        ]

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return self.config(), {f"model.{name}": tensor for name, tensor in self.tensors().items()}
