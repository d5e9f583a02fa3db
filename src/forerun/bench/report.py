"""Writes a benchmark's report as JSON, and as one HTML page that needs no other file."""

import base64
import json
import os
import warnings
from pathlib import Path

import jinja2

from forerun.bench.runs import Record
from forerun.bench.tables import TITLES, notes, table_rows
from forerun.errors import OptionError
from forerun.utils.files import write_atomically
from forerun.utils.imports import require


def prepare_folder(folder: Path) -> None:
    """Called before the benchmark runs, so that its results cannot be lost."""
    require("--report", "matplotlib", extra="plot")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptionError(f"the report's folder {folder} cannot be made: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise OptionError(f"the report's folder {folder} cannot be written")


def write_report(folder: Path, report: Record) -> Path:
    from forerun.bench.plots import draw

    try:
        write_atomically(folder / "report.json", json.dumps(report, indent=1).encode())
        with warnings.catch_warnings(action="ignore"):  # of glyphs that matplotlib's own font lacks
            images = {caption: base64.b64encode(svg).decode() for caption, svg in draw(report).items()}
        template = jinja2.Template(Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True)
        page = template.render(
            report=report, titles=TITLES, rows=table_rows(report), notes=notes(report), images=images
        )
        write_atomically(folder / "report.html", page.encode(errors="backslashreplace"))
    except OSError as error:
        raise OptionError(f"the report cannot be written in {folder}: {error.strerror}") from None
    return folder / "report.html"
