"""Reads CSV and TSV files that have a header."""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from forerun.errors import PromptError
from forerun.utils.log import notice

_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # the usual one first
_DECLARED = re.compile(r'\s*"?sep=(.)', re.IGNORECASE)  # Excel's first line
_MOST_TITLE_LINES = 20
_ADD_HEADER = "add such a header, or name the file .txt if it is plain text"
_OPEN_QUOTE = re.compile(r'(?:^\ufeff?|[,;\t|])"[^"]*$')
_LONGEST_CELL = 2**24  # characters. It bounds what a stray quote can swallow


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _SEPARATORS


class CsvReader:
    """Its header is the first line that names one of the `columns`. `lines` gives the file from its start."""

    def __init__(
        self, lines: Callable[[], Iterable[str]], name: str, columns: Collection[str], remedy: str = _ADD_HEADER
    ) -> None:
        csv.field_size_limit(max(_LONGEST_CELL, csv.field_size_limit()))
        self._lines, columns = lines, list(map(header_key, columns))
        head = list(itertools.islice(lines(), _MOST_TITLE_LINES))
        self._is_fenced = "".join(head).lstrip().startswith("```")  # from Markdown. The first fence is read as a title
        head = _with_wrapped_cells(head)
        if not (found := _find_header(head, name, columns)):
            raise PromptError(f"{name} is a table whose header names no column {' or '.join(columns)}; {remedy}")
        self._start, self.separator = "".join(head[: found[0]]).count("\n"), found[1]
        self.names: list[str] = []
        number, header, fault = next(self._records())
        self.header = [one.lstrip("\ufeff") for one in header]
        self.names = list(map(header_key, header))
        if twice := next((one for one in columns if self.names.count(one) > 1), None):
            fault = f"two columns are named {twice}; rename one"
        if fault:
            raise PromptError(f"{name}, line {number}: {fault}")

    def rows(self) -> Iterator[tuple[int, list[str], str]]:
        """Each that is not empty: its line's number, a cell for each column, and any fault."""
        width = len(self.names)
        for number, row, fault in itertools.islice(self._records(), 1, None):
            if "".join(row[width:]).strip():
                fault = fault or f"it has more cells than the header; put quotes around text with a {self.separator!r}"
                row[width - 1 :] = [self.separator.join(row[width - 1 :])]
            # Joined files repeat it. In a single column, only the very same word counts.
            is_header = list(map(header_key, row)) == self.names and (
                width > 1 or row[0].lstrip("\ufeff") in self.header
            )
            if (fault or "".join(row).strip()) and not (is_header or (self._is_fenced and row == ["```"])):
                yield number, (row + [""] * width)[:width], fault

    def _records(self) -> Iterator[tuple[int, list[str], str]]:
        """After a fault, such as a quote that is never closed, it goes on with the record's second line."""
        rest, number = itertools.islice(self._lines(), self._start, None), self._start + 1
        again, taken = deque[str](), list[str]()

        def feed() -> Iterator[str]:
            while (line := again.popleft() if again else next(rest, None)) is not None:
                taken.append(line)
                yield line

        while True:
            try:
                for row in csv.reader(feed(), delimiter=self.separator, strict=True):
                    if len(taken) > 1 and all(map(self._is_plain_tsv, taken)):
                        raise csv.Error(
                            "its quote is closed only in a later row; double it, and put the cell in quotes"
                        )
                    yield number, row, ""
                    number += len(taken)
                    taken.clear()
                return
            except csv.Error as error:
                fault = "" if len(taken) == 1 and self._is_plain_tsv(taken[0]) else str(error)
                yield number, taken[0].removesuffix("\n").split(self.separator), fault
                again.extendleft(reversed(taken[1:]))
                number += 1
                taken.clear()

    def _is_plain_tsv(self, line: str) -> bool:
        """Many programs write TSV with no quoting, so that a quotation mark is only text."""
        return self.separator == "\t" and line.count("\t") + 1 == len(self.names) > 1


def table_records(text: str, path: Path, columns: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row that is not empty, by the header's names in lower case, with its place."""
    if not text.strip():
        return
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = CsvReader(lambda: io.StringIO(text), str(path), columns)
    for number, cells, fault in reader.rows():
        if fault:
            raise PromptError(f"{path}, line {number}: {fault}")
        yield f"line {number}", dict(zip(reader.names, map(str.strip, cells), strict=True))


def _find_header(head: list[str], path: str, columns: Collection[str]) -> tuple[int, str] | None:
    """The first line that names one of the columns, and the separator with which it does."""
    declared = _DECLARED.match("".join(head))
    separators = declared[1] if declared else _SEPARATORS[Path(path).suffix.lower()]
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
    return None


def _with_wrapped_cells(lines: list[str]) -> list[str]:
    """A header's cell may have several lines, which are then joined."""
    joined: list[str] = []
    for line in lines:
        if joined and joined[-1].count('"') % 2 and _OPEN_QUOTE.search(joined[-1]):
            joined[-1] += line
        else:
            joined.append(line)
    return lines if joined and joined[-1].count('"') % 2 else joined


def _is_header(line: str, above: list[str], separator: str, columns: Collection[str]) -> bool:
    """A title is narrower than the header, or is prose. Any other line is a row of a table that has no header."""
    names, in_prose = _filled_cells(line, separator), f"{separator} "
    return bool(set(names) & set(columns)) and all(
        len(_filled_cells(title, separator)) < max(len(names), 2) or (in_prose in title and in_prose not in line)
        for title in above
    )


def _filled_cells(line: str, separator: str) -> list[str]:
    return [*filter(None, map(header_key, next(csv.reader([line], delimiter=separator), [])))]


def header_key(name: str) -> str:
    return name.lstrip("\ufeff").strip().lower()
