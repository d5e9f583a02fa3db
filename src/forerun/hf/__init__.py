"""Runs a transformers model's `generate`, and so its pipelines, on Forerun."""

from forerun.hf._generate import accelerate, restore

__all__ = ["accelerate", "restore"]
