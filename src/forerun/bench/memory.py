"""Peak resident memory, loading included. It takes a fresh process to measure that."""

import logging
import multiprocessing
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any

from forerun import system
from forerun.errors import ModelError
from forerun.llm import LLM
from forerun.sampling import SamplingParams


def peak_memory(arguments: dict[str, Any], prompt_tokens: list[int], params: SamplingParams) -> int:
    """Bytes, to make `LLM(**arguments)` and complete one prompt."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_measure, arguments, prompt_tokens, params).result()
        except BrokenExecutor:
            raise ModelError("the process that measures memory was killed; free some, or use --no-memory") from None


def _measure(arguments: dict[str, Any], prompt_tokens: list[int], params: SamplingParams) -> int:
    logging.getLogger("forerun").setLevel(logging.WARNING)  # the timed run gave the same notices
    LLM(**arguments).generate([prompt_tokens], params)
    return system.peak_memory()
