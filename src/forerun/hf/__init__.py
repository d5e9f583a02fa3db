"""Runs a transformers model's `generate`, and so its pipelines, on Forerun."""

from forerun.utils.imports import require

require("forerun.hf")

from forerun.hf._generate import accelerate, restore  # noqa: E402

__all__ = ["accelerate", "restore"]
