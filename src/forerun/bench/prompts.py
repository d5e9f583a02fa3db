"""Reads prompt files: Spec-Bench or OpenAI JSONL, a JSON array of either, or plain text."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.errors import OptionError, PromptError
from forerun.textfile import read_text

_BUILT_IN = Path(__file__).with_name("prompts.jsonl")  # model-written
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff]*")  # joined files leave byte-order marks in the middle


@dataclass(frozen=True)
class Prompt:
    id: str
    category: str
    turns: tuple[str, ...]  # the user's; each but the first follows the model's reply
    history: tuple[dict[str, Any], ...] = ()  # messages that come before them


def read_prompts(path: Path | None, start: int = 0, end: int | None = None) -> list[Prompt]:
    path = path or _BUILT_IN
    text = read_text(path)
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\{\s*"|\[\s*["{])', text)
    lines = ((f"line {number}", line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    prompts: list[Prompt] = []
    for place, record in _json_records(text, path) if is_json else lines:
        try:
            prompts.append(_prompt(record, default_id=str(len(prompts))))
        except ValueError as error:
            raise PromptError(f"{path}, {place}: {error}") from None
    if not prompts:
        raise PromptError(f"{path} holds no prompts")
    if not prompts[start:end]:
        raise OptionError(f"--start and --end leave none of the {len(prompts)} prompts")
    return prompts[start:end]


def _json_records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Every value in the text, whether on one line or on many. An array gives its items."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    while (gap := _BETWEEN_RECORDS.match(text, at)) and gap.end() < len(text):
        line += gap[0].count("\n")
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except RecursionError:
            raise PromptError(f"{path}, line {line}: the JSON is nested too deeply") from None
        except ValueError as error:
            # A record that lacks its end is only found out on the next line.
            number = getattr(error, "lineno", line) if text[gap.end()] == "[" else line
            raise PromptError(
                f"{path}, line {number}: this is not valid JSON ({getattr(error, 'msg', error)})"
            ) from None
        is_conversation = isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]
        if isinstance(value, list) and not is_conversation:
            yield from ((f"item {number} of the array on line {line}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", gap.end(), at)


def _prompt(record: Any, default_id: str) -> Prompt:
    fields = (
        {"prompt": record} if isinstance(record, str) else {"messages": record} if isinstance(record, list) else record
    )
    if not isinstance(fields, dict) or all(fields.get(key) is None for key in ("turns", "messages", "prompt")):
        raise ValueError("a prompt is a string, or an object with 'turns', 'messages' or 'prompt'")
    history: list[dict[str, Any]] = []
    if fields.get("messages") is not None:
        history, turns = _split_messages(fields["messages"])
    else:
        turns = fields["prompt"] if fields.get("turns") is None else fields["turns"]
    turns = [turns] if isinstance(turns, str) else turns
    if not (isinstance(turns, list) and turns and all(isinstance(turn, str) and turn.strip() for turn in turns)):
        raise ValueError("each turn must be text that is not empty")
    identifier = next((fields[key] for key in ("question_id", "id") if fields.get(key) is not None), default_id)
    return Prompt(str(identifier), str(fields.get("category") or "general"), tuple(turns), tuple(history))


def _split_messages(messages: Any) -> tuple[list[dict[str, Any]], Any]:
    """The last user message is the turn. A logged reply after it is what the model will write anew."""
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and "role" in message for message in messages
    ):
        raise ValueError("'messages' must be a list of objects with a 'role' and a 'content'")
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        raise ValueError("'messages' has no message from the user")
    content = messages[users[-1]].get("content")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    return messages[: users[-1]], [content]
