"""EAGLE-3, with its training-time test: the layer is unrolled on its own outputs. Saved in the speculators layout."""

from typing import Any

import torch
from torch import Tensor, nn

from forerun.train.batches import Batch
from forerun.train.layer import DraftLayer, Keys, layer_config, linear, norm, rescale
from forerun.train.methods.base import Network, Prediction, Start, distribution_loss, target_distribution, thinned
from forerun.train.methods.speculators import in_speculators_layout
from forerun.train.samples import EAGLE3, FINAL, eagle3_layers
from forerun.train.vocabulary import Candidates

_DECAY = 0.8


class _FirstLayer(DraftLayer):
    def __init__(self, hidden: int) -> None:
        super().__init__(hidden, inputs=2 * hidden)
        self.input_layernorm, self.hidden_norm = norm(torch.ones(hidden)), norm(torch.ones(hidden))


class Eagle3(Network):
    drafter, default_depth, trims_vocabulary = "eagle", 3, True

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self.fc = linear(3 * self.hidden, self.hidden, 0.5)
        rescale(self.fc, 1 / start.typical[EAGLE3].flatten())
        self.layers = nn.ModuleList([_FirstLayer(self.hidden)])
        self.norm = norm(torch.ones(self.hidden))
        rescale(self.norm, start.typical[FINAL])

    @staticmethod
    def squares(depth: int) -> int:
        return 100

    def forward(self, batch: Batch) -> list[Prediction]:
        layer: Any = self.layers[0]
        rows, features, cache = batch.all_rows, self.fc(batch.states[:, :, EAGLE3].flatten(2)), list[Keys]()
        predictions = []
        for depth in range(1, self.start.depth + 1):
            x = torch.cat([layer.input_layernorm(self.embed(batch, rows, depth)), layer.hidden_norm(features)], 2)
            features = layer(x, features, rows, batch.texts, cache)
            predictions.append(Prediction(depth, rows, self.norm(features)))
            if self.training:
                kept = thinned(rows)
                rows, features = rows[kept], features[:, kept]
        return predictions

    def loss(self, predictions: list[Prediction], batch: Batch, candidates: Candidates) -> Tensor:
        labels = target_distribution(batch, candidates)
        losses = [_DECAY ** (one.depth - 1) * distribution_loss(one, batch, candidates, labels) for one in predictions]
        return torch.stack(losses).sum()

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        layer = layer_config(self.hidden) | {"model_type": "llama"}
        config, tensors = in_speculators_layout("eagle3", self.start, layer, 1, self.tensors())
        config |= {
            "architectures": ["Eagle3DraftModel"],
            "eagle_aux_hidden_state_layer_ids": eagle3_layers(self.start.target.layers or 0),
            "norm_before_residual": False,
        }
        return config, tensors
