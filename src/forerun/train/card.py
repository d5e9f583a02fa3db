"""The model card of a trained head."""

import json
import re
import shlex
from pathlib import Path
from typing import Any


def model_card(result: dict[str, Any], drafter: str) -> str:
    model, curve = result["model"], result["curve"]
    base = [] if Path(model).exists() else [f"base_model: {json.dumps(model)}"]  # the Hub takes only its own ids
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", model)), default=0))
    rows = [
        f"| {point['seconds'] / 60:.1f} | {point['steps']} | {point['loss']:.3f} | {percentages(point['acceptance'])} |"
        for point in curve
    ]
    lines = [
        "---",
        *base,
        f"tags: [speculative-decoding, {result['method']}, forerun]",
        "---",
        "",
        f"# A draft head: {result['method']}",
        "",
        "It guesses tokens for the model below, which checks them, so the text is the model's own.",
        "",
        f"{fence}sh",
        f"forerun chat --model {shlex.quote(model)} --drafter {drafter}:THIS_FOLDER+suffix",
        fence,
        "",
        f"Forerun trained it on {result['tokens']:,} tokens, for {result['epochs']:.1f} epochs. The target was frozen, "
        "and wrote the replies itself.",
        "",
        "Acceptance is how often the head's first guess is the next token of a held-out reply, at each depth, "
        "given that its guesses above were right. Half of the replies are sampled, and those are harder to guess.",
        "",
        "| Minutes | Steps | Held-out loss | Acceptance by depth |",
        "|---|---|---|---|",
        *rows,
    ]
    return "\n".join(lines) + "\n"


def percentages(shares: list[float]) -> str:
    return ", ".join(f"{share:.0%}" for share in shares)
