"""Runs in the speculators environment, and imports nothing of Forerun.

`make TARGET FOLDER` saves a random head for each variant. `logits TARGET FOLDER` answers each head's questions.json.
"""

import json
import sys
from pathlib import Path

import torch
from speculators.models.eagle3 import Eagle3DraftModel
from transformers import AutoConfig, AutoModelForCausalLM

VARIANTS = {
    "plain": {},
    "whole-vocabulary": {"draft_vocab_size": 261},
    "norm-before-residual": {"norm_before_residual": True},
    "norm-before-fc": {"norm_before_fc": True},
    "eagle-3.1": {"fc_norm": True, "norm_output": True},
    "four-taps": {"target_layer_ids": [0, 3, 4, 7]},
    "qwen3-two-layers": {"layer": {"model_type": "qwen3", "num_hidden_layers": 2, "attention_bias": True}},
    "llama3-rope": {
        "layer": {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5e5,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            }
        }
    },
}
LAYER = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 78, "intermediate_size": 90, "vocab_size": 261}
LAYER |= {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16}


def make(target, folder):
    for name, variant in VARIANTS.items():
        torch.manual_seed(0)
        arguments = {"draft_vocab_size": 100, "norm_before_residual": False, "ttt_steps": 3} | variant
        layer = AutoConfig.for_model(**LAYER | arguments.pop("layer", {}))
        kept = torch.arange(100) * 2
        maps = torch.isin(torch.arange(261), kept), kept - torch.arange(100)
        head = Eagle3DraftModel.from_training_args(layer, *maps, verifier_name_or_path=target, **arguments)
        for part, weight in head.named_parameters():
            if not part.startswith(("embed_tokens", "verifier")):
                weight += 0.1 * torch.randn_like(weight)
        head.save_pretrained(folder / name)


def logits(target, folder):
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    for questions in folder.glob("*/questions.json"):
        config = Eagle3DraftModel.config_class.from_pretrained(questions.parent)
        config.transformer_layer_config._attn_implementation = "eager"
        head, steps, answers = Eagle3DraftModel.from_pretrained(questions.parent, config=config).float().eval(), [], []
        head.lm_head.register_forward_hook(lambda *call, steps=steps: steps.append(call[2][0]))
        for text, branch in json.loads(questions.read_text()):
            steps.clear()
            tokens = torch.tensor([text + branch])
            states = model(tokens[:, :-1], output_hidden_states=True).hidden_states
            features = torch.cat([states[layer] for layer in head.target_layer_ids], 2)
            head(features, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=len(branch) + 1)
            row = steps[-1][len(text) - 2]
            ids = torch.arange(len(row)) + (0 if head.d2t is None else head.d2t)
            answers.append(torch.full([model.config.vocab_size], -torch.inf).index_copy(0, ids, row))
        torch.save(answers, questions.with_name("answers.pt"))


with torch.no_grad():
    {"make": make, "logits": logits}[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
