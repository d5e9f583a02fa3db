"""Prints a benchmark's report."""

from rich import box
from rich.console import Console
from rich.table import Table

from forerun.bench.runs import Record

_COLUMNS = ("Replies", "Tokens/s", "Speed-up (range)", "With prefill", "First token", "Tokens/pass", "Same text")


def print_report(report: Record) -> None:
    # No markup: categories and names are the user's text. A file gets lines as long as they need to be.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("Category", "Drafter"):
        table.add_column(title, overflow="fold")
    for title in _COLUMNS:
        table.add_column(title, justify="right", overflow="fold")
    previous = None
    for row in report["summary"]:
        group = row["scope"], row["category"]
        spread = " ({:.2f}-{:.2f})".format(*row["speedup_range"]) if row["speedup_range"] and row["replies"] > 1 else ""
        table.add_row(
            _printable(row["category"]) if group != previous else "",
            _printable(row["name"]),
            str(row["replies"]),
            _figure(row["tokens_per_second"], "{:.1f}"),
            _figure(row["speedup"], "{:.2f}x") + spread,
            _figure(row["total_speedup"], "{:.2f}x"),
            _figure(row["prefill_seconds"], "{:.2f} s"),
            _figure(row["tokens_per_pass"], "{:.2f}"),
            "yes" if row["same_text"] == row["replies"] else f"{row['same_text']} of {row['replies']}",
        )
        previous = group
    console.print(table)
    console.print("Medians over replies, on {processor} with {threads} threads.".format(**report["machine"]))
    if "index" in report:
        console.print(f"The drafters' indexes and the prefix cache were {report['index']}.")
    for row in report["summary"]:
        if row["scope"] == "all" and len(row["accepted_by_source"]) > 1:
            counts = ", ".join(f"{count} from {source}" for source, count in row["accepted_by_source"].items())
            console.print(_printable(f"Accepted tokens, {row['name']}: {counts}"))
    for name, peak in report["peak_memory_bytes"].items():
        console.print(f"Peak memory, {_printable(name)}: {peak / 1e9:.2f} GB")


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
