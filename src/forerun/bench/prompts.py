"""Reads prompt files, by their suffix: JSON or JSONL, a table, or plain text."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from forerun.errors import OptionError, PromptError
from forerun.utils.csv_files import is_table, table_records
from forerun.utils.files import read_text
from forerun.utils.jsonl import is_batch_line, is_json, json_records, text_of
from forerun.utils.log import notice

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
            for one in _requested(record) if is_batch_line(record, "body") else [record]:
                prompts.append(replace(_prompt(one, default_id=str(len(prompts))), place=f"{path}, {place}"))
        except ValueError as error:
            raise PromptError(f"{path}, {place}: {error}") from None
    if not prompts:
        raise PromptError(f"{path} holds no prompts")
    if not prompts[start:end]:
        raise OptionError(f"--start and --end leave none of the {len(prompts)} prompts")
    return prompts[start:end]


def _records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    if is_json(path):
        yield from json_records(text, path)
    elif is_table(path):
        for place, row in table_records(text, path, _COLUMNS):
            prompt = next((row[name] for name in _COLUMNS if name in row), "")
            prompt = "\n\n".join(filter(None, (prompt, row.get("input"))))  # as Alpaca's instructions have
            if not prompt:
                raise PromptError(f"{path}, {place}: the row has no prompt; fill it in, or remove the row")
            yield (
                place,
                {"prompt": prompt} | {name: row.get(name) or None for name in ("question_id", "id", "category")},
            )
    else:
        if path.suffix.lower() != ".txt":
            notice(f"each line of {path} is one prompt, since its name does not end in .json, .jsonl, .csv or .tsv")
        lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))  # joined files have marks within
        yield from ((f"line {number}", line) for number, line in enumerate(lines, 1) if line)


def _requested(line: dict[str, Any]) -> list[dict[str, Any]]:
    """The prompts of a batch's request, to any route that generates text."""
    body = line["body"] or {}
    system = body.get("system") or body.get("instructions")
    opening = [{"role": "system", "content": text_of(system)}] if system else []
    asked = next((body[key] for key in ("messages", "input", "prompt") if body.get(key)), None)
    if isinstance(asked, list) and all(isinstance(message, dict) for message in asked):
        return [{"id": line["custom_id"], "messages": [*opening, *map(_with_plain_text, asked)]}]
    texts = asked if isinstance(asked, list) else [asked]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("a request's body needs 'messages', or text as its 'input' or 'prompt'")
    return [
        {
            "id": f"{line['custom_id']}.{number}" if texts[1:] else line["custom_id"],
            "messages": [*opening, {"role": "user", "content": text}],
        }
        for number, text in enumerate(texts)
    ]


def _with_plain_text(message: dict[str, Any]) -> dict[str, Any]:
    """Each API has its own names for a part that is text."""
    return message | {"content": text_of(message.get("content"))}


def _prompt(record: Any, default_id: str) -> Prompt:
    fields = (
        {"prompt": record} if isinstance(record, str) else {"messages": record} if isinstance(record, list) else record
    )
    if not isinstance(fields, dict) or all(fields.get(key) is None for key in ("turns", "messages", "prompt")):
        if is_batch_line(fields, "response"):
            raise ValueError("this is a result of a batch, which does not hold its prompt; give the file of requests")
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
