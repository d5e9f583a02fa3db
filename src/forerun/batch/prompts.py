"""Makes a request of each row of a table."""

import base64
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from forerun.batch.disk_map import DiskMap
from forerun.batch.input_file import parsed
from forerun.batch.lines import Line
from forerun.batch.table_readers import CsvTable, Row, Table
from forerun.errors import OptionError, PromptError
from forerun.sampling import SamplingParams
from forerun.utils.csv_files import header_key

USUAL_COLUMNS = ("prompt", "messages", "question", "instruction", "text")
# Braces around anything else, such as an example in JSON, are text.
_PLACEHOLDER = re.compile(r"""\\(?P<escaped>\{)|(?P<twice>\{)?\{ *(?P<name>[^\s{}"'\\][^\n{}"\\]*?) *\}(?(twice)\})""")


@dataclass(frozen=True)
class RowSettings:
    """What the rows of a job share."""

    params: SamplingParams
    system: str | None = None
    reasoning_effort: str | None = None
    raw: bool = False

    def identity(self) -> dict[str, Any]:
        """Without defaults, so that a new option leaves the ids of stored results alone."""
        return {
            field.name: value
            for one in (self, self.params)
            for field in dataclasses.fields(one)
            if (value := getattr(one, field.name)) != field.default and field.name not in ("params", "speculate")
        }


def placeholders(template: str) -> list[str]:
    return [found["name"] for found in _PLACEHOLDER.finditer(template) if found["name"]]


class Prompts:
    def __init__(
        self, table: Table, column: str | None, template: str | None, rows: RowSettings, settings: str
    ) -> None:
        self._table, self._template, self._is_raw = table, template, rows.raw
        self._digest = hashlib.sha256(json.dumps([settings, rows.identity()]).encode())
        columns = table.columns()
        usual = [name for name in USUAL_COLUMNS if _find(name, columns) is not None]
        names = placeholders(template) if template is not None else usual[:1] if column is None else [column]
        if not names or any(_find(name, columns) is None for name in names):
            columns = table.all_columns()
        has = f"{table.file.name} has the columns {', '.join(columns):.300}"
        if not names:
            raise OptionError(f"{has}; name the prompt's with --column or --template")
        self._columns = {name: found for name in names if (found := _find(name, columns)) is not None}
        if unknown := [name for name in names if name not in self._columns]:
            remedy = "; write \\{ for a brace that is text" * (template is not None)
            raise OptionError(f"{has}, and not {unknown[0]}{remedy}")
        # Data for instruction tuning has the text to work on in a column of its own.
        self._input = (_find("input", columns) or "input") if column is None and template is None else None

    def count(self) -> int:
        return self._table.count()

    def lines(self) -> Iterator[Line]:
        """An id follows from the prompt and how often it came before, so rows may be moved or added between runs."""
        seen = DiskMap()
        for position, row in enumerate(self._table.rows()):
            line = Line(position, row.number, f"batch_req_line_{row.number}")
            try:
                prompt = self._prompt_of(row)
            except PromptError as error:
                yield line._replace(fault=str(error))
                continue
            (digest := self._digest.copy()).update(json.dumps(prompt, default=str).encode())
            key = digest.digest()[:16]
            seen[key] = count = (seen.get(key) or 0) + 1
            yield line._replace(id=f"batch_req_{key.hex()}_{count}", body=prompt)

    def _prompt_of(self, row: Row) -> Any:
        """Text, or a conversation."""
        if row.fault:
            raise PromptError(row.fault)
        if missing := [key for key in self._columns.values() if key not in row.cells]:
            raise PromptError(f"the row has no {missing[0]}")
        values = {name: row.cells[key] for name, key in self._columns.items()}
        if isinstance(self._table, CsvTable) and not self._is_raw:  # people put spaces after their commas
            values = {name: value.strip() for name, value in values.items()}
        if not any(as_text(value).strip() for value in values.values()):
            raise PromptError(f"the row's {' and '.join(self._columns.values())} is empty")
        if self._template is not None:  # in one pass, so that braces in a cell stay text
            return _PLACEHOLDER.sub(lambda found: found["escaped"] or as_text(values[found["name"]]), self._template)
        [(name, value)] = values.items()
        if header_key(name) == "messages" and isinstance(value, str) and value.lstrip().startswith("["):
            value = parsed(value)[0] or value  # in CSV, a conversation can only be JSON text
        if (
            isinstance(value, list)
            and not self._is_raw
            and all(isinstance(one, dict) and "role" in one for one in value)
        ):
            if not value:
                raise PromptError(f"the row's {name} is empty")
            return value
        more = as_text(row.cells.get(self._input)) if self._input else ""
        return f"{as_text(value)}\n\n{more}" if more.strip() else as_text(value)


def as_text(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return "" if value is None or value != value else str(value)  # pandas writes NaN for an empty cell


def _find(name: str, columns: list[str]) -> str | None:
    return name if name in columns else next((one for one in columns if header_key(one) == header_key(name)), None)
