"""Reads prompt files: Spec-Bench or OpenAI JSONL, a JSON array of either, a table, or plain text."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from forerun.errors import OptionError, PromptError
from forerun.utils.csv_files import is_table, table_records
from forerun.utils.files import read_text
from forerun.utils.jsonl import is_json, json_records, text_of

_BUILT_IN = Path(__file__).with_name("prompts.jsonl")  # model-written
_COLUMNS = ("prompt", "question", "instruction", "text")  # of a table; the first that it has holds the prompts


@dataclass(frozen=True)
class Prompt:
    id: str
    category: str
    turns: tuple[str, ...]  # the user's; each but the first follows the model's reply
    history: tuple[dict[str, Any], ...] = ()  # messages that come before them
    place: str = field(default="", compare=False)  # in its file, for errors


def read_prompts(path: Path | None, start: int = 0, end: int | None = None) -> list[Prompt]:
    path = path or _BUILT_IN
    prompts: list[Prompt] = []
    for place, record in _records(read_text(path), path):
        try:
            prompts.append(replace(_prompt(record, default_id=str(len(prompts))), place=f"{path}, {place}"))
        except ValueError as error:
            raise PromptError(f"{path}, {place}: {error}") from None
    if not prompts:
        raise PromptError(f"{path} holds no prompts")
    if not prompts[start:end]:
        raise OptionError(f"--start and --end leave none of the {len(prompts)} prompts")
    return prompts[start:end]


def _records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    if is_json(text, path):
        yield from json_records(text, path)
    elif is_table(text, path, _COLUMNS):
        for place, row in table_records(text, path, _COLUMNS):
            prompt = next((row[name] for name in _COLUMNS if name in row), "")
            prompt = "\n\n".join(filter(None, (prompt, row.get("input"))))  # as Alpaca's instructions have
            yield (
                place,
                {"prompt": prompt} | {name: row.get(name) or None for name in ("question_id", "id", "category")},
            )
    else:
        yield from ((f"line {number}", line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())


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
    return Prompt(str(identifier), str(fields.get("category") or "").strip() or "general", tuple(turns), tuple(history))


def _split_messages(messages: Any) -> tuple[list[dict[str, Any]], Any]:
    """The last user message is the turn. A logged reply after it is what the model will write anew."""
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and "role" in message for message in messages
    ):
        raise ValueError("'messages' must be a list of objects with a 'role' and a 'content'")
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        raise ValueError("'messages' has no message from the user")
    return messages[: users[-1]], [text_of(messages[users[-1]].get("content"))]
