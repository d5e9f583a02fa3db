"""What the router's child processes share. Each reads one line of JSON, and answers with lines of JSON."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from forerun.errors import ForerunError, one_line


def command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", f"forerun.server.router.{module}"]


def environment() -> dict[str, str]:
    """With the Hub switched off, no request can cause a download, not even a drafter's."""
    return os.environ | {"HF_HUB_OFFLINE": "1"}


def connect() -> tuple[Any, Callable[[Any], None], int]:
    """In the child: what it is asked, how it answers, and the rest of its input. What it prints goes to the log."""
    questions, answers = os.dup(0), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, no library loads while a thread waits for this one
    os.dup2(2, 1)
    with os.fdopen(questions, "rb", buffering=0, closefd=False) as file:
        asked = json.loads(file.readline())
    return asked, lambda answer: print(json.dumps(answer), file=answers, flush=True), questions


def reason_for(error: Exception) -> str:
    if isinstance(error, MemoryError) and not isinstance(error, ForerunError):
        return "there is not enough memory"
    return str(error) if isinstance(error, ForerunError) else f"it cannot be read: {one_line(error)}"
