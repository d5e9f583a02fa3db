"""DSpark: DFlash's layers over a block of mask tokens, with a Markov head. Saved in the speculators layout."""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from forerun.train.batches import Batch
from forerun.train.layer import WINDOW, DraftLayer, layer_config, linear, norm, rescale
from forerun.train.methods.base import Network, Prediction, Start, distribution_loss, target_distribution
from forerun.train.methods.speculators import in_speculators_layout
from forerun.train.samples import FINAL, taps_for
from forerun.train.vocabulary import Candidates

_LAYERS, _MOST_RANK = 2, 256
_FEATURES = slice(0, FINAL)
_ANCHOR_SHARE = 1 / 3  # of a batch's rows
_DECAY_ROWS = 4
_OVER_EMBEDDINGS = 20  # the size of what layers add. With a tied LM head, a row would else start by predicting itself


class _Layer(DraftLayer):
    def __init__(self, hidden: int, embedding_size: Tensor) -> None:
        super().__init__(hidden)
        self.input_layernorm = norm(torch.ones(hidden))
        self.self_attn.update({f"{name}_norm": norm(torch.ones(self._dim)) for name in "qk"})
        for module in (self.self_attn["o_proj"], self.mlp["down_proj"]):
            rescale(module, _OVER_EMBEDDINGS * embedding_size)

    def forward(self, x: Tensor, features: Tensor, positions: Tensor, visible: Tensor) -> Tensor:  # type: ignore[override]
        """`positions` are the features' and then x's, and so are the columns of `visible`."""
        normed = self.input_layernorm(x)
        both = torch.cat([features, normed], 1)
        q, k, v = self._project("q", normed), self._project("k", both), self._project("v", both)
        q = self._rotated(self.self_attn["q_norm"](q), positions[-x.shape[1] :])
        k = self._rotated(self.self_attn["k_norm"](k), positions)
        return self._finish(functional.scaled_dot_product_attention(q, k, v, visible[:, None]), x)


class DSpark(Network):
    drafter, default_depth, trims_vocabulary = "dflash", 4, True

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        vocabulary, rank = start.vocabulary, min(_MOST_RANK, self.hidden)
        self._mask_token = vocabulary.rarest
        embedding_size = vocabulary.embed(vocabulary.tokens).square().mean().sqrt().cpu()
        self.fc = linear(start.typical[_FEATURES].numel(), self.hidden)
        rescale(self.fc, 1 / start.typical[_FEATURES].flatten())
        self.hidden_norm, self.norm = norm(torch.ones(self.hidden)), norm(torch.ones(self.hidden))
        rescale(self.norm, start.typical[FINAL])
        self.layers = nn.ModuleList(_Layer(self.hidden, embedding_size) for _ in range(_LAYERS))
        # The Markov head's two tables are functions of the target's, so that rare tokens share what is learnt.
        self.markov = nn.Sequential(norm(torch.ones(self.hidden)), linear(self.hidden, 2 * self.hidden), nn.SiLU())
        self.markov.extend([linear(2 * self.hidden, rank), linear(rank, self.hidden, 0.1)])
        rescale(self.markov[-1], start.typical[FINAL][:, None])

    @staticmethod
    def squares(depth: int) -> int:
        return 220

    def forward(self, batch: Batch) -> list[Prediction]:
        context, block = batch.all_rows, self.start.depth
        rows = context  # each is the last whose states a block sees. The next is its anchor
        if self.training:
            rows = context[
                torch.randperm(len(context), device=context.device)[: math.ceil(_ANCHOR_SHARE * len(context))]
            ]
        tokens = functional.pad(batch.tokens[:, batch.later(rows, 1), None], (0, block - 1), value=self._mask_token)
        owners = rows.repeat_interleave(block)
        own = owners + 1 + torch.arange(block, device=rows.device).repeat(len(rows))
        in_text = (context <= owners[:, None]) & (context > own[:, None] - WINDOW)
        in_text = in_text & (batch.texts[:, owners, None] == batch.texts[:, None])
        visible = torch.cat([in_text, (owners[:, None] == owners).expand(len(tokens), -1, -1)], 2)

        features = self.hidden_norm(self.fc(batch.states[:, :, _FEATURES].flatten(2)))
        x = self.start.vocabulary.embed(tokens.flatten(1))
        for layer in self.layers:
            x = layer(x, features, torch.cat([context, own]), visible)
        states = self.norm(x).unflatten(1, (len(rows), block))
        # Both terms meet the same LM head, so their sum gives the block's logits plus the Markov head's.
        return [
            Prediction(depth, rows, states[:, :, depth - 1] + self.markov(self.embed(batch, rows, depth)))
            for depth in range(1, block + 1)
        ]

    def loss(self, predictions: list[Prediction], batch: Batch, candidates: Candidates) -> Tensor:
        labels = target_distribution(batch, candidates)
        losses = (distribution_loss(prediction, batch, candidates, labels) for prediction in predictions)
        return torch.stack([math.exp(-row / _DECAY_ROWS) * loss for row, loss in enumerate(losses)]).sum()

    @torch.no_grad()
    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        start, vocabulary, to_latents = self.start, self.start.vocabulary, self.markov[:-1]
        tensors = {name: tensor for name, tensor in self.tensors().items() if not name.startswith("markov.")}
        strips = torch.split(torch.arange(vocabulary.target_size), 4096)
        tensors["markov_head.markov_w1.weight"] = torch.cat([to_latents(vocabulary.embed(strip)) for strip in strips])
        tensors["markov_head.markov_w2.weight"] = vocabulary.whole().weights @ cast(Tensor, self.markov[-1].weight)
        layer = layer_config(self.hidden) | {"model_type": "qwen3", "use_sliding_window": True}
        config, tensors = in_speculators_layout("dspark", start, layer, _LAYERS, tensors)
        config |= {
            "architectures": ["DSparkDraftModel"],
            "aux_hidden_state_layer_ids": [tap.layer for tap in taps_for(start.target.layers or 0)[_FEATURES]],
            "block_size": start.depth,
            "mask_token_id": self._mask_token,
            "sample_from_anchor": True,
            "sliding_window_non_causal": True,
            "markov_rank": tensors["markov_head.markov_w1.weight"].shape[1],
            "markov_head_type": "vanilla",
            "enable_confidence_head": False,
            "confidence_head_with_markov": False,
        }
        return config, tensors
