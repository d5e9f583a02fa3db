"""Finds the replies in a file, to fill a corpus with. What users said in a logged conversation is left out."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forerun.errors import PromptError
from forerun.utils.csv_files import is_table, table_records
from forerun.utils.files import read_text
from forerun.utils.jsonl import is_batch_line, is_json, json_records
from forerun.utils.log import notice

_CONVERSATION_KEYS = ("messages", "conversations")
_REPLY_KEYS = ("choices", "message", "response", "completion", "output", "text")
_SPEAKER_KEYS = ("role", "from", "sender", "author", "speaker", "type")
_REPLY_COLUMNS = ("response", "completion", "output", "answer", "reply", "assistant")
_MESSAGE_COLUMNS = ("content", "message", "text")  # which may be a user's
_USERS_COLUMNS = ("prompt", "question", "instruction", "input", "query", "user", "human")
_MODEL_NAMES = ("assistant", "gpt", "ai", "bot", "model", "function_call")
_LOG_KEYS = (*_CONVERSATION_KEYS, *_SPEAKER_KEYS[:-1], "prompt", "instruction")
_LOGGED = re.compile(rf'[{{,]\s*"({"|".join(_LOG_KEYS)})"\s*:')
_RECORD_START = re.compile(r'[\s[]*\{\s*"')
_LINE_START = re.compile(r'(.*\d[:-]\d\d.*?|\W*[A-Z]{4,}\b.*?|\[*)\{\s*"')  # a record, after any time or level


def read_replies(path: Path) -> list[str]:
    """The suffix chooses the reader. A text file is one reply. Only the requests of a batch may give none."""
    text = read_text(path)
    if is_json(path):
        records = list(json_records(text, path))
    elif is_table(path):
        records = list(_rows(text, path))
    else:
        _refuse_log(text, path)
        records = [("line 1", text)]
    replies = []
    for place, record in records:
        try:
            replies += [reply.encode().decode() for reply in _replies(_without_envelope(record)) if reply.strip()]
        except (ValueError, RecursionError) as error:
            cause = "the text is not valid Unicode" if isinstance(error, UnicodeError) else error
            raise PromptError(f"{path}, {place}: {cause}") from None
    if failed := sum(_has_failed(record) for _, record in records):
        notice(f"{failed} of the {len(records)} results in {path} are errors, and hold no reply")
    if not replies:
        if not any(is_batch_line(record, "body") for _, record in records):
            raise PromptError(f"{path} holds no text or replies")
        notice(f"{path} holds requests with no earlier replies in them, so it adds nothing")
    return replies


def _refuse_log(text: str, path: Path) -> None:
    """Added whole, a log under another name would put users' words into the corpus."""
    lines = [line for line in text.split("\n") if line.strip()]
    logged = sum(bool(_LINE_START.match(line[:200]) and _LOGGED.search(line)) for line in lines)
    if (_RECORD_START.match(text) and _LOGGED.search(text)) or 2 * logged >= max(len(lines), 1):
        raise PromptError(
            f"{path} holds logged messages, and as text it would be added with users' words; "
            "name it .jsonl, with one record on each line"
        )


def _rows(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Each is an exchange with a column for the reply, or one message."""
    for place, row in table_records(text, path, (*_REPLY_COLUMNS, *_MESSAGE_COLUMNS)):
        name = next(name for name in (*_REPLY_COLUMNS, *_MESSAGE_COLUMNS) if name in row)
        speaker = next((row[key] for key in _SPEAKER_KEYS[:-1] if key in row), None)
        if name in _REPLY_COLUMNS:
            yield place, row[name]
        elif speaker is not None:
            yield place, {"role": speaker, "content": row[name]}
        elif row.keys() & _USERS_COLUMNS:
            raise PromptError(f"{path} may hold users' words as its {name}; name the column of replies 'response'")
        else:
            yield place, row[name]


def _has_failed(record: Any) -> bool:
    return is_batch_line(record, "response") and str((record["response"] or {}).get("status_code")) != "200"


def _without_envelope(record: Any) -> Any:
    """What the model wrote in a line of a batch: the earlier turns of a request, or the answer in a result."""
    if isinstance(record, dict) and {"answer", "finish_reason", "error"} <= record.keys():  # a row of a batch's table
        return record[[key for key in record if re.fullmatch(r"answer(_\d+)?", key)][-1]]
    if is_batch_line(record, "body"):
        turns = [*_as_list((record["body"] or {}).get("messages")), *_as_list((record["body"] or {}).get("input"))]
        return {"messages": [turn for turn in turns if isinstance(turn, dict)]}
    if not is_batch_line(record, "response"):
        return record
    if _has_failed(record) or not isinstance(body := record["response"].get("body"), dict):
        return None
    return body if "role" in body else next((body[key] for key in _REPLY_KEYS if key in body), None)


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
    return None if value is None else str(_speaker(value) or value).strip().lower()


def _said_by_model(message: Any) -> list[str]:
    """Its text, and the arguments of any tools that it called. Only a speaker known to be the model counts."""
    if not (speaker := _speaker(message)):
        raise ValueError("a message does not say who wrote it; give each a role")
    if speaker not in _MODEL_NAMES:
        return []
    content = next((message[key] for key in ("content", "text", "value", "message") if key in message), None)
    content = message.get("arguments") if speaker == "function_call" else content  # an item of the Responses API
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
