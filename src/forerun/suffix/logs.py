"""Finds the replies in a file, to fill a corpus with. What users said in a logged conversation is left out."""

import json
from pathlib import Path
from typing import Any

from forerun.errors import PromptError
from forerun.utils.csv_files import separator_of
from forerun.utils.files import read_text
from forerun.utils.jsonl import is_json, json_records

_CONVERSATION_KEYS = ("messages", "conversations")
_REPLY_KEYS = ("choices", "message", "response", "completion", "output", "text")
_SPEAKER_KEYS = ("role", "from", "sender", "author", "speaker", "type")
_USERS_COLUMNS = ("prompt", "question", "instruction", "input", "query", "user", "human", *_SPEAKER_KEYS[:-1])
_MODEL_NAMES = ("assistant", "gpt", "ai", "bot", "model")


def read_replies(path: Path) -> list[str]:
    """A text file is one reply."""
    text = read_text(path)
    replies = [] if is_json(text, path) else [text]
    if replies and separator_of(text, path, _USERS_COLUMNS):
        raise PromptError(f"{path} is a table that holds users' words too; save its replies as JSONL, or as text")
    for place, record in () if replies else json_records(text, path):
        try:
            replies += [reply.encode().decode() for reply in _replies(record)]
        except (ValueError, RecursionError) as error:
            cause = "the text is not valid Unicode" if isinstance(error, UnicodeError) else error
            raise PromptError(f"{path}, {place}: {cause}") from None
    replies = [reply for reply in replies if reply.strip()]
    if not replies:
        raise PromptError(f"{path} holds no text or replies")
    return replies


def _replies(record: Any) -> list[str]:
    if record is None or isinstance(record, str):
        return [record or ""]
    if isinstance(record, list):
        return [reply for item in record for reply in _replies(item)]
    fields = record if isinstance(record, dict) else {}
    conversations = [fields[key] or [] for key in _CONVERSATION_KEYS if key in fields]
    answers = [fields[key] for key in _REPLY_KEYS if key in fields]
    if not conversations and _speaker(fields):
        return _said_by_model(fields)
    if not (conversations or answers) or not all(isinstance(messages, list) for messages in conversations):
        raise ValueError(
            f"a record is a string, or an object with a list of messages or one of {', '.join(_REPLY_KEYS)}"
        )
    return [reply for messages in conversations for one in messages for reply in _said_by_model(one)] + _replies(
        answers
    )


def _speaker(message: Any) -> str | None:
    value = next((message[key] for key in _SPEAKER_KEYS if key in message), None) if isinstance(message, dict) else None
    return None if value is None else str(_speaker(value) or value).lower()


def _said_by_model(message: Any) -> list[str]:
    """Its text, and the arguments of any tools that it called. Only a speaker known to be the model counts."""
    if not (speaker := _speaker(message)):
        raise ValueError("a message does not say who wrote it; give each a role")
    if speaker not in _MODEL_NAMES:
        return []
    content = next((message[key] for key in ("content", "text", "value", "message") if key in message), None)
    parts = [*(content if isinstance(content, list) else [content]), *_as_list(message.get("tool_calls"))]
    texts = []
    for part in parts:
        if isinstance(part, dict) and "role" in part:
            texts += _said_by_model(part)
            continue
        if isinstance(part, dict):
            call = part["function"] if isinstance(part.get("function"), dict) else part
            part = next((call[key] for key in ("text", "arguments", "input") if key in call), None)
        if part is not None:
            texts.append(part if isinstance(part, str) else json.dumps(part, ensure_ascii=False))
    return texts


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
