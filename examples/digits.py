"""Trains a small ImageGPT on scikit-learn's handwritten digits, in a few minutes on a CPU.

pip install scikit-learn
python examples/digits.py digits
forerun image --model digits --out digits.png --n 8 --scale 8
"""

import argparse
import json
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from transformers import ImageGPTConfig, ImageGPTForCausalImageModeling

GREYS, PIXELS, BATCH = 17, 64, 32


def loss_of(model: ImageGPTForCausalImageModeling, pictures: torch.Tensor) -> torch.Tensor:
    start = torch.full((len(pictures), 1), GREYS)
    logits = model(torch.cat([start, pictures[:, :-1]], 1)).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), pictures.flatten())


def train(folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    pictures = torch.tensor(load_digits().data).long()
    held_out, pictures = pictures[torch.randperm(len(pictures))].tensor_split([128])
    sizes = {"vocab_size": GREYS + 1, "n_positions": PIXELS, "n_embd": 64, "n_layer": 3, "n_head": 4}
    model = ImageGPTForCausalImageModeling(ImageGPTConfig(**sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0))
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps)
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        loss_of(model, pictures[torch.randint(len(pictures), [BATCH])]).backward()
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: held-out loss {loss_of(model, held_out).item():.3f}", flush=True)
    model.save_pretrained(folder)
    palette = [[1 - 2 * ink / (GREYS - 1)] * 3 for ink in range(GREYS)]  # from white, which is 1, to black
    (folder / "preprocessor_config.json").write_text(json.dumps({"clusters": palette}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=800)
    train(**vars(parser.parse_args()))
