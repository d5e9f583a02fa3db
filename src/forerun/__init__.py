"""Exact speculative decoding for Hugging Face language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forerun.errors import ForerunError
    from forerun.llm import LLM
    from forerun.outputs import Chunk, Completion
    from forerun.sampling import SamplingParams
    from forerun.sequence import Stats

__all__ = ["LLM", "Chunk", "Completion", "ForerunError", "SamplingParams", "Stats"]

_HOMES = {
    "LLM": "llm",
    "Chunk": "outputs",
    "Stats": "sequence",
    "Completion": "outputs",
    "ForerunError": "errors",
    "SamplingParams": "sampling",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Imports wait until something needs them, so that the command's help is instant.
        if name not in _HOMES:
            raise AttributeError(f"module 'forerun' has no attribute {name!r}")
        return getattr(import_module(f"forerun.{_HOMES[name]}"), name)
