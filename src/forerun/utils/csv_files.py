"""Reads CSV and TSV files that have a header."""

import csv
import io
from collections.abc import Collection, Iterator
from pathlib import Path

from forerun.errors import PromptError

_SEPARATORS = ",;\t"


def is_table(text: str, path: Path, columns: Collection[str]) -> bool:
    return _is_named_as_table(path) or separator_of(text, path, columns) is not None


def separator_of(text: str, path: Path, columns: Collection[str]) -> str | None:
    """The one that makes the first line a header with one of these columns."""
    for separator in _SEPARATORS:
        rows = filter(None, csv.reader(io.StringIO(text.lstrip()[:100_000]), delimiter=separator))
        names, cells = list(map(_plain, next(rows, []))), next(rows, [])
        is_header = set(names) & set(columns) and all(len(name.split()) <= 3 for name in names)  # and no sentence
        if is_header and (_is_named_as_table(path) or len(cells) == len(names) > 1):
            return separator
    return None


def table_records(text: str, path: Path, columns: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row that is not empty, by the header's names in lower case, with its place."""
    if (separator := separator_of(text, path, columns)) is None:
        raise PromptError(
            f"{path} is a table whose first line names no column {' or '.join(columns)}; "
            "add such a header, or name the file .txt if each line is a prompt"
        )
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader, names, line = csv.reader(io.StringIO(text), delimiter=separator, strict=True), None, 1
    try:
        for row in reader:
            if names is None:
                names = list(map(_plain, row)) if "".join(row).strip() else None
            elif "".join(row[len(names) :]).strip():
                raise csv.Error(f"it has more cells than the header; put quotes around text with a {separator!r}")
            elif "".join(row).strip():
                yield f"line {line}", dict(zip(names, map(str.strip, row), strict=False))
            line = reader.line_num + 1
    except csv.Error as error:
        raise PromptError(f"{path}, line {line}: {error}") from None


def _is_named_as_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def _plain(name: str) -> str:
    return name.strip().lower()
