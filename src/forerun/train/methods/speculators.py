"""What heads share that are saved in the layout of the speculators package."""

from typing import Any

import torch
from torch import Tensor

from forerun.train.methods.base import Start


def in_speculators_layout(
    algorithm: str, start: Start, layer: dict[str, Any], layers: int, tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config, and the tensors with the draft vocabulary's."""
    vocabulary = start.vocabulary
    tensors = tensors | {"lm_head.weight": vocabulary.head}
    if len(vocabulary.tokens) < vocabulary.target_size:
        tensors["d2t"] = vocabulary.tokens - torch.arange(len(vocabulary.tokens))
        tensors["t2d"] = torch.isin(torch.arange(vocabulary.target_size), vocabulary.tokens)
    sizes = {"vocab_size": vocabulary.target_size, "max_position_embeddings": start.positions}
    config = {
        "speculators_model_type": algorithm,
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": start.depth}],
            "verifier": {"name_or_path": start.target.name, "architectures": []},
        },
        "transformer_layer_config": layer
        | sizes
        | {"num_hidden_layers": layers, "layer_types": ["sliding_attention"] * layers},
        "draft_vocab_size": len(vocabulary.tokens),
    }
    return config, tensors
