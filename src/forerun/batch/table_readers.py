"""Reads the rows of a table: lines of text, CSV, JSONL or Parquet."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from forerun.batch.input_file import NOT_TEXT, InputFile, is_undecoded, parsed
from forerun.errors import PromptError, one_line
from forerun.utils.csv_files import CsvReader
from forerun.utils.imports import require

TEXT_COLUMN = "text"


class Row(NamedTuple):
    number: int  # of its line, or in Parquet of the row
    cells: dict[str, Any]
    fault: str = ""


class Table(ABC):
    def __init__(self, file: InputFile) -> None:
        self.file = file

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    def columns(self) -> list[str]:
        return [TEXT_COLUMN]

    def all_columns(self) -> list[str]:
        """Even if that takes reading every row."""
        return self.columns()

    def count(self) -> int:
        return sum(1 for _ in self.rows())


class TextTable(Table):
    def rows(self) -> Iterator[Row]:
        for number, text in self.file.filled_lines():
            yield Row(number, {TEXT_COLUMN: text}, NOT_TEXT * is_undecoded(text))


class JsonTable(Table):
    def columns(self) -> list[str]:
        return _keys_of(self._row(0, text) for text in self.file.head())

    def all_columns(self) -> list[str]:
        return _keys_of(self.rows())

    def count(self) -> int:
        return sum(1 for _ in self.file.filled_lines())

    def rows(self) -> Iterator[Row]:
        return (self._row(number, text) for number, text in self.file.filled_lines())

    def _row(self, number: int, text: str) -> Row:
        record, fault = parsed(text)
        if not (fault or isinstance(record, dict | str)):
            fault = "each line must be a JSON object or a string"
        if fault:
            return Row(number, {}, f"{fault}: {text:.200}")
        return Row(number, record if isinstance(record, dict) else {TEXT_COLUMN: record}, NOT_TEXT * is_undecoded(text))


class CsvTable(Table):
    def __init__(self, file: InputFile, wanted: Collection[str]) -> None:
        """Its header is the first line that names one of the `wanted` columns."""
        super().__init__(file)
        remedy = f"it begins {file.head()[0][:200]!r}; name one of its columns with --column or in --template"
        self.reader = CsvReader(file.text_lines, file.name, wanted, remedy)
        self._keys: list[str] = []
        for name in self.reader.header:  # a spreadsheet may have two of one name, or of none
            self._keys.append(unused_name(name, self._keys))
        if next(self.reader.rows(), None) is None:
            raise PromptError(f"{file.name} has no rows below its header")

    def columns(self) -> list[str]:
        return self._keys

    def rows(self) -> Iterator[Row]:
        for number, cells, fault in self.reader.rows():
            fault = fault or NOT_TEXT * any(map(is_undecoded, cells))
            yield Row(number, dict(zip(self._keys, cells, strict=True)), fault)


class ParquetTable(Table):
    def __init__(self, file: InputFile) -> None:
        super().__init__(file)
        require("a Parquet file", "pyarrow", extra="parquet")
        with self._opened() as (_, parquet):
            self.schema, self._count = parquet.schema_arrow, int(parquet.metadata.num_rows)
        if not self._count:
            raise PromptError(f"{file.name} has no rows")

    def columns(self) -> list[str]:
        return list(self.schema.names)

    def count(self) -> int:
        return self._count

    def batches(self) -> Iterator[Any]:
        with self._opened() as (file, parquet):
            for batch in parquet.iter_batches(1024, use_threads=False):
                self.file.check_unchanged(file)
                yield batch

    def rows(self) -> Iterator[Row]:
        records = (record for batch in self.batches() for record in self._records(batch))
        return (Row(number, record) for number, record in enumerate(records, 1))

    def _records(self, batch: Any) -> Iterator[dict[str, Any]]:
        """Times become text, since Python's own cannot hold them all."""
        import pyarrow

        with self._errors():
            cast = (one.cast("string") if pyarrow.types.is_temporal(one.type) else one for one in batch.columns)
            columns = [one.to_pylist() for one in cast]
        return (dict(zip(self.schema.names, cells, strict=True)) for cells in zip(*columns, strict=True))

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        import pyarrow.parquet

        with self._errors(), self.file.open("rb") as file:
            # With a buffer, it does not hold a whole group of rows.
            yield file, pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        import pyarrow

        try:
            yield
        except PromptError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise PromptError(f"{self.file.name} cannot be read as Parquet: {one_line(error)}") from None


def unused_name(name: str, taken: Collection[str]) -> str:
    number, unused = 1, name
    while unused in taken:
        unused = f"{name}_{(number := number + 1)}"
    return unused


def _keys_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row.cells))
