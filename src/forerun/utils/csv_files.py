"""Reads CSV and TSV files that have a header."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from forerun.errors import PromptError
from forerun.utils.log import notice

_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # the usual one first
_DECLARED = re.compile(r'\s*"?sep=(.)', re.IGNORECASE)  # Excel's first line
_MOST_TITLE_LINES = 20


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _SEPARATORS


def table_records(text: str, path: Path, columns: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row that is not empty, by the header's names in lower case, with its place."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    if text.lstrip().startswith("```"):  # it was copied from Markdown, and the first fence is read as a title
        text = text.rstrip().removesuffix("```")
    if not text.strip():
        return
    lines = list(io.StringIO(text))
    start, separator = _find_header(lines, path, columns)
    reader, line = csv.reader(lines[start:], delimiter=separator, strict=True), start + 1
    try:
        names = list(map(_plain, next(reader)))
        if twice := next((name for name in columns if names.count(name) > 1), None):
            raise csv.Error(f"two columns are named {twice}; rename one")
        line = start + reader.line_num + 1
        for row in reader:
            if "".join(row[len(names) :]).strip():
                raise csv.Error(f"it has more cells than the header; put quotes around text with a {separator!r}")
            if "".join(row).strip() and list(map(_plain, row)) != names:  # joined files repeat their header
                yield f"line {line}", dict(zip(names, map(str.strip, row + [""] * len(names)), strict=False))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise PromptError(f"{path}, line {line}: {error}") from None


def _find_header(lines: list[str], path: Path, columns: Collection[str]) -> tuple[int, str]:
    """The first line that names one of the columns, and the separator with which it does."""
    declared = _DECLARED.match("".join(lines[:_MOST_TITLE_LINES]))
    separators = declared[1] if declared else _SEPARATORS[path.suffix.lower()]
    head = lines[:_MOST_TITLE_LINES]
    filled = [number for number, line in enumerate(head) if line.strip(f"{separators} \t\n")][bool(declared) :]
    for (count, start), separator in itertools.product(enumerate(filled), separators):
        if not _is_header(head[start], [head[one] for one in filled[:count]], separator, columns):
            # Lines of any width are a title if an empty line parts them from rows that stand close together.
            is_set_apart = start - 1 not in filled and start + 1 in filled
            if not (is_set_apart and _is_header(head[start], [], separator, columns)):
                continue
        for below in filled[count + 1 : count + 2]:  # a title may hold a column's name too
            is_wide = len(_filled_cells(head[below], separator)) > 1
            if is_wide and _is_header(head[below], [head[start]], separator, columns):
                start, count = below, count + 1
        if count:
            notice(f"the header of {path} is on line {start + 1}, and the lines above it are ignored")
        return start, separator
    raise PromptError(
        f"{path} is a table whose header names no column {' or '.join(columns)}; "
        "add such a header, or name the file .txt if it is plain text"
    )


def _is_header(line: str, above: list[str], separator: str, columns: Collection[str]) -> bool:
    """A title is narrower than the header, or is prose. Any other line is a row of a table that has no header."""
    names, in_prose = _filled_cells(line, separator), f"{separator} "
    return bool(set(names) & set(columns)) and all(
        len(_filled_cells(title, separator)) < max(len(names), 2) or (in_prose in title and in_prose not in line)
        for title in above
    )


def _filled_cells(line: str, separator: str) -> list[str]:
    return [*filter(None, map(_plain, next(csv.reader([line], delimiter=separator), [])))]


def _plain(name: str) -> str:
    return name.lstrip("\ufeff").strip().lower()
