"""Medusa-1: each head is a residual block before the target's own, frozen head. Saved in vLLM's layout."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from forerun.train.batches import Batch
from forerun.train.layer import linear
from forerun.train.methods.base import Network, Prediction, Start, thinned, token_loss
from forerun.train.samples import FINAL
from forerun.train.vocabulary import Candidates

_DECAY = 0.8


class Medusa(Network):
    drafter, default_depth, trims_vocabulary = "medusa", 3, True
    pace = 4.0  # a block starts at zero, and has to outweigh its input

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self.blocks = nn.ModuleList(linear(self.hidden, self.hidden, gain=0, bias=True) for _ in range(start.depth))

    @staticmethod
    def squares(depth: int) -> int:
        return 8 * depth

    def forward(self, batch: Batch) -> list[Prediction]:
        predictions, rows = [], batch.all_rows
        for depth, block in enumerate(self.blocks, 1):
            x = batch.states[:, rows, FINAL]
            predictions.append(Prediction(depth, rows, x + functional.silu(block(x))))
            rows = rows[thinned(rows)] if self.training else rows
        return predictions

    def loss(self, predictions: list[Prediction], batch: Batch, candidates: Candidates) -> Tensor:
        return torch.stack(
            [_DECAY**prediction.depth * token_loss(prediction, batch, candidates) for prediction in predictions]
        ).sum()

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        vocabulary = self.start.vocabulary
        tensors = {".layers.0.".join(name.rsplit(".", 1)): tensor for name, tensor in self.tensors().items()}
        tensors["lm_heads.0.weight"] = vocabulary.head
        if len(vocabulary.tokens) < vocabulary.target_size:
            tensors["token_map"] = vocabulary.tokens
        config = {
            "architectures": ["MedusaModel"],
            "model_type": "medusa",
            "hidden_size": self.hidden,
            "vocab_size": vocabulary.target_size,
            "truncated_vocab_size": len(vocabulary.tokens),
            "num_heads": len(self.blocks),
            "num_hidden_layers": 1,
            "medusa_fc_bias": True,
            "original_lm_head": True,
        }
        return config, tensors
