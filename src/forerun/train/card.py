"""The model card of what a run has trained."""

import json
import re
import shlex
from pathlib import Path
from typing import Any


def write_head_card(folder: Path, result: dict[str, Any], drafter: str) -> None:
    about = "It drafts tokens for the model below, which verifies them, so the text is the model's own."
    command = f"forerun chat --model {shlex.quote(result['model'])} --drafter {drafter}:THIS_FOLDER+suffix"
    acceptance = (
        "Acceptance is how often the head's first choice is the next token of a held-out reply, at each depth, "
        "given that its choices above were right. Half of the replies are sampled, and those are harder to predict."
    )
    _write(folder, result, f"A draft head: {result['method']}", about, command, acceptance, "by depth")


def write_exits_card(folder: Path, result: dict[str, Any], acceptance_by: str) -> None:
    about = (
        "LayerSkip's recipe changed this model's weights, so that its first layers can draft for the rest. "
        "**It does not write what the model that it came from writes.** Check it on your own tasks."
    )
    command = f"# from {shlex.quote(result['model'])}\nforerun chat --model THIS_FOLDER --drafter layerskip"
    acceptance = "Acceptance is how often an early exit has the whole model's token, in held-out replies."
    _write(folder, result, "A model trained for early exit", about, command, acceptance, acceptance_by)


def percentages(shares: list[float]) -> str:
    return ", ".join(f"{share:.0%}" for share in shares)


def _write(
    folder: Path, result: dict[str, Any], title: str, about: str, command: str, acceptance: str, by: str
) -> None:
    model = result["model"]
    base = [] if Path(model).exists() else [f"base_model: {json.dumps(model)}"]  # the Hub takes only its own ids
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", model)), default=0))
    rows = [
        f"| {point['seconds'] / 60:.1f} | {point['steps']} | {point['loss']:.3f} | {percentages(point['acceptance'])} |"
        for point in result["curve"]
    ]
    paragraphs = [
        "\n".join(["---", *base, f"tags: [speculative-decoding, {result['method']}, forerun]", "---"]),
        f"# {title}",
        about,
        f"{fence}sh\n{command}\n{fence}",
        f"Forerun trained it for {result['epochs']:.1f} epochs, on {result['tokens']:,} tokens of prompts and of the "
        f"replies that the model wrote. {acceptance}",
        "\n".join([f"| Minutes | Steps | Held-out loss | Acceptance {by} |", "|---|---|---|---|", *rows]),
    ]
    (folder / "README.md").write_text("\n\n".join(paragraphs) + "\n", "utf-8", "backslashreplace")
