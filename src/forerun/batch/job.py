"""Chooses how to read a file, and runs it."""

import bisect
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from forerun.batch.input_file import InputFile, check_one_on_each_line, parsed
from forerun.batch.lines import Source
from forerun.batch.outputs import MakeWriter, Output
from forerun.batch.prompts import USUAL_COLUMNS, Prompts, RowSettings, placeholders
from forerun.batch.requests import Requests, is_request
from forerun.batch.table_readers import CsvTable, JsonTable, ParquetTable, Table, TextTable
from forerun.batch.table_writers import format_for, writer_for
from forerun.batch.worker import Answerer
from forerun.errors import OptionError
from forerun.utils.csv_files import is_table
from forerun.utils.jsonl import is_json
from forerun.utils.log import notice

_REPORT_SECONDS = 5
_ENOUGH_FOR_A_RATE = 8  # results
_FAILURES_KEPT = 10


@dataclass(frozen=True)
class TableFlags:
    column: str | None
    template: str | None
    rows: RowSettings


class Job(NamedTuple):
    source: Source
    rows: RowSettings | None = None  # these two are for a table
    make_writer: MakeWriter | None = None


class Outcome(NamedTuple):
    total: int
    failed: int
    first_failures: list[tuple[int, str]]  # each with its line's number


def job_of(file: InputFile, flags: TableFlags, settings: str, output_suffix: str | None) -> Job:
    """`settings` names the model, for the ids of the results."""
    if table := _table_of(file, flags):
        suffix, prompts = (
            format_for(table, output_suffix),
            Prompts(table, flags.column, flags.template, flags.rows, settings),
        )
        return Job(prompts, flags.rows, partial(writer_for, table, flags.rows, suffix=suffix))
    if given := [*flags.rows.identity(), *["no_speculate"] * (not flags.rows.params.speculate)]:
        flag = f"--{given[0].replace('_', '-')}"
        raise OptionError(
            f"{flag} is for a table of prompts, and {file.name} has whole requests; put it in their bodies"
        )
    if output_suffix in (".csv", ".tsv", ".parquet"):
        raise OptionError(f"{file.name} has whole requests, whose results are JSONL; end the results' name in .jsonl")
    return Job(Requests(file, settings))


def _table_of(file: InputFile, flags: TableFlags) -> Table | None:
    """None for requests in OpenAI's format, whatever their file is called."""
    if file.suffix == ".parquet":
        return ParquetTable(file)
    head, named = file.head(), placeholders(flags.template or "") if flags.column is None else [flags.column]
    records = [parsed(text)[0] for text in head]
    if not named and any(map(is_request, records)) and not head[0].startswith("["):
        return None
    if is_table(Path(file.name)):
        return CsvTable(file, named or USUAL_COLUMNS)
    # A pipe has no suffix to go by.
    if is_json(Path(file.name)) or (not file.suffix and isinstance(records[0], dict)):
        check_one_on_each_line(head, file.name)
        return JsonTable(file)
    return TextTable(file)


def run(source: Source, output: Output, answerer: Answerer) -> Outcome:
    """Answers the lines that have no result yet."""
    output.start(answerer.identity())
    log, failed, failures = output.log, 0, list[tuple[int, str]]()
    progress = _Progress(source.count, resumed := log.count)
    if resumed:
        notice(f"{resumed} of {progress.total} requests have their results already")
    waiting = (line for line in source.lines() if not (resumed and log.has(line.position)))
    for position, result in answerer.answer(waiting):
        output.add(position, result)
        if error := result["error"]:
            failed += 1
            bisect.insort(failures, (error["line"], error["message"]))
            del failures[_FAILURES_KEPT:]
        progress.report(log.count)
    output.finish()
    return Outcome(log.count, failed, failures)


class _Progress:
    def __init__(self, count: Callable[[], int], done: int) -> None:
        self._count, self._resumed = count, done
        self._began = self._reported = time.monotonic()

    @cached_property
    def total(self) -> int:
        """Counting reads the whole file, which the first result need not wait for."""
        return self._count()

    def report(self, done: int) -> None:
        if (now := time.monotonic()) - self._reported >= _REPORT_SECONDS and done - self._resumed >= _ENOUGH_FOR_A_RATE:
            self._reported, rate = now, (done - self._resumed) / (now - self._began)
            pace = f"{rate:.1f} a second" if rate >= 1 else f"{60 * rate:.1f} a minute"
            notice(
                f"{done} of {self.total} requests are done, at {pace}; about {_spelt((self.total - done) / rate)} left"
            )


def _spelt(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
