"""What `LLM` returns."""

from dataclasses import dataclass, field
from typing import Any

from forerun.sequence import Stats


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str  # without the end token or the stop string
    token_ids: list[int]  # with the end token, if there was one
    prompt_token_ids: list[int]
    # The target's own log-probabilities, before penalties, temperature and filters. None unless asked for.
    token_logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    finish_reason: str  # "stop" or "length"
    stats: Stats
    # The parts of `text` in a chat, without their markers. With no reasoning and no call, the content is all of it.
    reasoning: str = ""
    content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as a message has them; none that was cut off


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """What one pass added. Text may lag its tokens while a character or a stop string is incomplete."""

    text: str
    token_ids: list[int]
    pieces: list[tuple[str, str | None]]  # the text token by token, with the drafter that proposed each, if any
    completion: Completion | None = None  # on the last chunk
