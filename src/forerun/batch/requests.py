"""Reads requests in OpenAI's batch format."""

import hashlib
import json
from collections.abc import Iterator

from forerun.batch.disk_map import DiskMap
from forerun.batch.input_file import NOT_TEXT, InputFile, is_undecoded, parsed
from forerun.batch.lines import Line


def is_request(record: object) -> bool:
    return isinstance(record, dict) and "custom_id" in record and bool({"url", "body"} & record.keys())


class Requests:
    def __init__(self, file: InputFile, settings: str) -> None:
        self._file, self._settings = file, settings

    def count(self) -> int:
        return sum(1 for _ in self._file.filled_lines())

    def lines(self) -> Iterator[Line]:
        seen = DiskMap()
        for position, (number, text) in enumerate(self._file.filled_lines()):
            yield self._read(Line(position, number, f"batch_req_line_{number}"), text.strip(), seen)

    def _read(self, line: Line, text: str, seen: DiskMap) -> Line:
        """`seen` gains its custom_id, with its number."""
        fields, fault = parsed(text)
        if fault:
            return line._replace(fault=fault)
        custom_id = fields.get("custom_id") if isinstance(fields, dict) else None
        if type(custom_id) not in (str, int):
            return line._replace(fault="each line must be a JSON object with a custom_id, a url and a body")
        if is_undecoded(text):
            return line._replace(custom_id=custom_id, fault=NOT_TEXT)
        if first := seen.get(key := str(custom_id).encode(errors="surrogatepass")):
            return line._replace(custom_id=custom_id, fault=f"line {first} has the same custom_id")
        seen[key] = line.number
        digest = hashlib.sha256(json.dumps([self._settings, fields], sort_keys=True).encode()).hexdigest()
        return line._replace(
            id=f"batch_req_{digest[:32]}",
            custom_id=custom_id,
            url=str(fields.get("url")),
            body=fields.get("body"),
            fault="" if str(fields.get("method", "POST")).upper() == "POST" else "method must be POST",
        )
