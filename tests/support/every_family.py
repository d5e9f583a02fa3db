"""Saves a tiny model of each family in a folder, to compare systems on: `python -m support.every_family DIR`."""

import sys
from pathlib import Path

import peft
from transformers import AutoModelForCausalLM

from support import families, tiny, vision

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, settings in families.CASES.items():
        tiny.save(folder / name, **settings)
    for name in vision.FAMILIES:
        vision.save(name, own := folder / f"{name}-vision")
        vision.picture(333, 250).save(own / "picture.jpg")
    base = AutoModelForCausalLM.from_pretrained(tiny.save(folder / "lora"))
    config = peft.LoraConfig(r=32, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(folder / "lora/adapter")
