"""Writes a table again, with the answer beside each row."""

import csv
import io
import json
import math
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, BinaryIO

from forerun.batch.input_file import readable
from forerun.batch.lines import Result
from forerun.batch.prompts import RowSettings, as_text
from forerun.batch.table_readers import CsvTable, ParquetTable, Table, unused_name
from forerun.errors import OptionError
from forerun.utils.imports import require
from forerun.utils.log import notice_once

_FORMULA = re.compile(r"\s*[-=+@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"\s*[-+]?\d*\.?\d+([eE][-+]?\d+)?\s*")
_PARQUET_ROWS = 1024


class TableWriter(ABC):
    """It gets the results in the order of the rows."""

    def __init__(self, table: Table, settings: RowSettings, stream: BinaryIO) -> None:
        self._table, self._stream, self._rows = table, stream, table.rows()
        self._fields = _fields_of(settings.params.json_schema or {})
        self._last = ["reasoning"] * (settings.reasoning_effort not in (None, "none")) + ["finish_reason", "error"]

    def write(self, result: Result) -> None:
        body = result["response"]["body"] if result["response"] else {"error": result["error"]["message"]}
        answer = None
        if self._fields:
            with suppress(KeyError, ValueError, RecursionError):
                answer = json.loads(body["answer"])
        fields = [answer.get(name) if isinstance(answer, dict) else None for name in self._fields]
        self._write([body.get("answer"), *fields, *map(body.get, self._last)])

    def close(self) -> None:
        self._stream.flush()

    @abstractmethod
    def _write(self, added: list[Any]) -> None: ...

    def _added_names(self, columns: list[str]) -> list[str]:
        """None replaces a column of the table's own, and a schema's field never takes the name of ours."""
        names = list(columns)
        for name in ("answer", *self._last, *self._fields):
            names.append(unused := unused_name(name, names))
            if unused != name:
                notice_once(f"there is a column {name} already, so the new one is {unused}")
        answer, *others = names[len(columns) :]
        return [answer, *others[len(self._last) :], *others[: len(self._last)]]


class JsonWriter(TableWriter):
    def __init__(self, table: Table, settings: RowSettings, stream: BinaryIO) -> None:
        super().__init__(table, settings, stream)
        self._names = self._added_names(table.columns())

    def _write(self, added: list[Any]) -> None:
        cells = next(self._rows).cells
        names = self._names if cells.keys().isdisjoint(self._names) else self._added_names([*cells])
        text = json.dumps(_finite(cells | dict(zip(names, added, strict=True))), ensure_ascii=False, default=as_text)
        # Some readers end a line at these, and a lone surrogate can only be escaped.
        text = re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", readable(text))
        self._stream.write(text.encode() + b"\n")


class CsvWriter(TableWriter):
    def __init__(self, table: Table, settings: RowSettings, stream: BinaryIO, separator: str) -> None:
        super().__init__(table, settings, stream)
        self._columns, self._line = table.all_columns(), io.StringIO()
        self._csv = csv.writer(self._line, delimiter=separator)
        if isinstance(table, CsvTable) and table.file.encoding != "utf-8":  # without the mark, Excel misreads UTF-8
            self._line.write("\ufeff")
        own = table.reader.header if isinstance(table, CsvTable) else self._columns
        self._write_row(own, self._added_names(self._columns))

    def _write(self, added: list[Any]) -> None:
        self._write_row(list(map(next(self._rows).cells.get, self._columns)), added)

    def _write_row(self, own: list[Any], added: list[Any]) -> None:
        """A spreadsheet's own cells stay as they were saved."""
        cells = own if isinstance(self._table, CsvTable) else map(_inert, own)
        self._csv.writerow([*cells, *map(_inert, added)])
        self._stream.write(readable(self._line.getvalue()).encode(errors="replace"))
        self._line.seek(0)
        self._line.truncate()


class ParquetWriter(TableWriter):
    """Another Parquet file's columns are copied with their types. Those of other tables become text."""

    def __init__(self, table: Table, settings: RowSettings, stream: BinaryIO) -> None:
        import pyarrow
        import pyarrow.parquet

        super().__init__(table, settings, stream)
        self._columns, self._waiting = table.all_columns(), list[list[Any]]()
        self._batches = table.batches() if isinstance(table, ParquetTable) else None
        self._batch = next(self._batches) if self._batches else None
        types = {"integer": pyarrow.int64(), "number": pyarrow.float64(), "boolean": pyarrow.bool_()}
        self._kinds = ["string", *self._fields.values(), *["string"] * len(self._last)]
        own = (
            table.schema if isinstance(table, ParquetTable) else pyarrow.schema(dict.fromkeys(self._columns, "string"))
        )
        added = zip(self._added_names(self._columns), self._kinds, strict=True)
        self._schema = pyarrow.schema(
            [*own, *((name, types.get(kind, "string")) for name, kind in added)], own.metadata
        )
        self._parquet = pyarrow.parquet.ParquetWriter(stream, self._schema)

    def _write(self, added: list[Any]) -> None:
        own = [] if self._batches else map(next(self._rows).cells.get, self._columns)
        self._waiting.append([*(_typed(value, "string") for value in own), *map(_typed, added, self._kinds)])
        if len(self._waiting) == (_PARQUET_ROWS if self._batch is None else len(self._batch)):
            self._write_waiting()

    def _write_waiting(self) -> None:
        import pyarrow

        copied = [] if self._batch is None else self._batch.slice(0, len(self._waiting)).columns
        columns = [*copied, *map(list, zip(*self._waiting, strict=True))]
        self._parquet.write_table(pyarrow.table(columns, schema=self._schema))
        self._waiting, self._batch = [], next(self._batches, None) if self._batches else None

    def close(self) -> None:
        if self._waiting:
            self._write_waiting()
        self._parquet.close()
        super().close()


def format_for(table: Table, suffix: str | None) -> str:
    """The output's suffix, or for a stream, which has none, the one that suits the input."""
    if suffix is None:
        return table.file.suffix if isinstance(table, CsvTable) else ".jsonl"
    if suffix not in (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet"):
        raise OptionError(
            "the results of a table are a table too; end the file's name in .csv, .tsv, .jsonl or .parquet"
        )
    if suffix == ".parquet":
        require("a Parquet file", "pyarrow", extra="parquet")
    return suffix


def writer_for(table: Table, settings: RowSettings, stream: BinaryIO, suffix: str) -> TableWriter:
    if suffix == ".parquet":
        return ParquetWriter(table, settings, stream)
    if suffix in (".jsonl", ".ndjson"):
        return JsonWriter(table, settings, stream)
    if isinstance(table, CsvTable) and suffix == table.file.suffix:
        return CsvWriter(table, settings, stream, table.reader.separator)
    return CsvWriter(table, settings, stream, "\t" if suffix == ".tsv" else ",")


def _fields_of(schema: dict[str, Any]) -> dict[str, str]:
    """The type of each, where it has one beside null."""
    fields = {}
    for name, field in (schema.get("properties") or {}).items():
        branches = (
            [one for one in field.get("anyOf", [field]) if isinstance(one, dict)] if isinstance(field, dict) else []
        )
        listed = (one["type"] if isinstance(one.get("type"), list) else [one.get("type")] for one in branches)
        kinds = {str(kind) for each in listed for kind in each} - {"null"}
        fields[name] = kinds.pop() if len(kinds) == 1 else "string"
    return fields


def _inert(value: Any) -> str:
    """A spreadsheet would run text that starts as a formula does. An apostrophe keeps it text."""
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _typed(value: Any, kind: str) -> Any:
    """A number that its column cannot hold is left out, and is still in the answer."""
    if value is None or kind == "boolean":
        return value
    if kind == "integer":
        return int(value) if abs(value) < 2**63 else None
    if kind == "number":
        return float(value) if abs(value) < 1e308 else None
    return readable(as_text(value)).encode(errors="replace").decode()


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
