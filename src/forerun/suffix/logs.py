"""Finds the replies in a file, to fill a corpus with. What users said in a logged conversation is left out."""

from pathlib import Path
from typing import Any

from forerun.errors import PromptError
from forerun.records import is_json, json_records, text_of
from forerun.textfile import read_text

_REPLY_KEYS = ("messages", "choices", "message", "response", "completion", "output", "text")


def read_replies(path: Path) -> list[str]:
    """A text file is one reply."""
    text = read_text(path)
    replies = [] if is_json(text, path) else [text]
    for place, record in () if replies else json_records(text, path):
        try:
            replies += _replies(record)
            "".join(_replies(record)).encode()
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
    if isinstance(record, dict) and "role" in record:
        return _replies(text_of(record.get("content"))) if record["role"] == "assistant" else []
    if isinstance(record, dict) and (keys := [key for key in _REPLY_KEYS if key in record]):
        return _replies([record[key] for key in keys])
    raise ValueError(f"a record is a string, or an object with one of {', '.join(_REPLY_KEYS)}")
