"""Exact speculative decoding for Hugging Face language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forerun.errors import ForerunError
    from forerun.llm import LLM
    from forerun.outputs import Completion
    from forerun.sampling import SamplingParams

__all__ = ["LLM", "Completion", "ForerunError", "SamplingParams"]

_HOMES = {"LLM": "llm", "Completion": "outputs", "ForerunError": "errors", "SamplingParams": "sampling"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Importing torch takes seconds, so it waits until something needs it.
        if name in ("hf", "suffix", "vllm"):
            return import_module(f"forerun.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'forerun' has no attribute {name!r}")
        return getattr(import_module(f"forerun.{_HOMES[name]}"), name)
