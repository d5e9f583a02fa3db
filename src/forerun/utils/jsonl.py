"""Reads JSON and JSONL files, and names the place of each record for error messages."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forerun.errors import PromptError

_BETWEEN_RECORDS = re.compile(r"[\s\ufeff]*")  # joined files leave byte-order marks in the middle


def is_json(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson")


def is_batch_line(record: object, part: str) -> bool:
    """Of OpenAI's batch format, in which a request has a `body` and a result has a `response`."""
    return isinstance(record, dict) and "custom_id" in record and isinstance(record.get(part, ""), dict | None)


def whole_or_float(number: str) -> float:
    """Some tools write 12 as 12.0."""
    return int(float(number)) if float(number).is_integer() else float(number)


def text_of(content: object) -> object:
    """A message's content, with a list of text parts joined. Anything else is returned as it is."""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    return content


def json_records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Every value in the text, whether on one line or on many. An array gives its items."""
    decoder, at, line = json.JSONDecoder(parse_float=whole_or_float), 0, 1
    while (gap := _BETWEEN_RECORDS.match(text, at)) and gap.end() < len(text):
        line += gap[0].count("\n")
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except RecursionError:
            raise PromptError(f"{path}, line {line}: the JSON is nested too deeply") from None
        except ValueError as error:
            # A record that lacks its end is only found out on the next line.
            number = getattr(error, "lineno", line) if text[gap.end()] == "[" else line
            found = text[(start := getattr(error, "pos", len(text))) : start + 20].partition("\n")[0]
            cause = str(getattr(error, "msg", error)).removesuffix(" at") + (f" at {found!a}" if found else "")
            raise PromptError(f"{path}, line {number}: this is not valid JSON ({cause})") from None
        is_conversation = isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]
        if isinstance(value, list) and not is_conversation:
            yield from ((f"item {number} of the array on line {line}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", gap.end(), at)
