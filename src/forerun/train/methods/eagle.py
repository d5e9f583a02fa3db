"""EAGLE-1 and 2: a layer that predicts the target's next feature. Saved in SafeAILab's layout."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from forerun.train.batches import Batch
from forerun.train.layer import DraftLayer, Keys, layer_config, linear, rescale
from forerun.train.methods.base import Network, Prediction, Start, distribution_loss, masked_mean, target_distribution
from forerun.train.samples import FINAL
from forerun.train.vocabulary import Candidates

_TOKEN_WEIGHT = 0.1
_NOISE = 0.2


class Eagle(Network):
    drafter, default_depth = "eagle", 3

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self.fc = linear(2 * self.hidden, self.hidden, 0.5, bias=True)
        self.fc.bias.data = start.mean[FINAL].clone()
        embedding = start.vocabulary.embed(start.vocabulary.tokens).square().mean(0).sqrt().cpu()
        rescale(self.fc, 1 / torch.cat([embedding, start.typical[FINAL]]).clamp(min=1e-4))
        self.layers = nn.ModuleList([DraftLayer(self.hidden)])

    @staticmethod
    def squares(depth: int) -> int:
        return 100

    def forward(self, batch: Batch) -> list[Prediction]:
        """It is trained on one step. Deeper ones are only scored."""
        rows, features, cache = batch.all_rows, batch.states[:, :, FINAL], list[Keys]()
        if self.training:
            features = features + _NOISE * (torch.rand_like(features) - 0.5)
        predictions = []
        for depth in range(1, 1 + (1 if self.training else self.start.depth)):
            x = self.fc(torch.cat([self.embed(batch, rows, depth), features], 2))
            features = self.layers[0](x, x, rows, batch.texts, cache)
            predictions.append(Prediction(depth, rows, features))
        return predictions

    def loss(self, predictions: list[Prediction], batch: Batch, candidates: Candidates) -> Tensor:
        prediction = predictions[0]
        following = batch.states[:, batch.later(prediction.rows, 1), FINAL]
        distances = functional.smooth_l1_loss(prediction.states, following, reduction="none").mean(2)
        tokens = distribution_loss(prediction, batch, candidates, target_distribution(batch, candidates))
        return masked_mean(distances, batch.reaches(prediction.rows, 1)) + _TOKEN_WEIGHT * tokens

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config = layer_config(self.hidden) | {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "layer_types": ["sliding_attention"],
            "vocab_size": self.start.vocabulary.target_size,
            "max_position_embeddings": self.start.positions,
            "bias": True,
        }
        return config, self.tensors()
