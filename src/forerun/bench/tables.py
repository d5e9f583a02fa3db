"""A benchmark's results as rows of text."""

from rich import box
from rich.console import Console
from rich.table import Table

from forerun.bench.runs import Record

TITLES = (
    "Category",
    "Drafter",
    "Replies",
    "Tokens/s",
    "Speed-up (range)",
    "With prefill",
    "First token",
    "Tokens/pass",
    "Same text",
)


def table_rows(report: Record) -> list[list[str]]:
    rows, previous = [], None
    for row in report["summary"]:
        group = row["scope"], row["category"]
        spread = " ({:.2f}-{:.2f})".format(*row["speedup_range"]) if row["speedup_range"] and row["replies"] > 1 else ""
        rows.append(
            [
                printable(row["category"]) if group != previous else "",
                printable(row["name"]),
                str(row["replies"]),
                _figure(row["tokens_per_second"], "{:.1f}"),
                _figure(row["speedup"], "{:.2f}x") + spread,
                _figure(row["total_speedup"], "{:.2f}x"),
                _figure(row["prefill_seconds"], "{:.2f} s"),
                _figure(row["tokens_per_pass"], "{:.2f}"),
                "yes" if row["same_text"] == row["replies"] else f"{row['same_text']} of {row['replies']}",
            ]
        )
        previous = group
    return rows


def notes(report: Record) -> list[str]:
    lines = ["Medians over replies, on {processor} with {threads} threads.".format(**report["machine"])]
    if "index" in report:
        lines.append(f"The drafters' indexes and the prefix cache were {report['index']}.")
    if not all(run["exact"] for run in report.get("runs", ())):
        lines.append("These settings keep the distribution and are not bit-exact, so the text may differ.")
    for row in report["summary"]:
        if row["scope"] == "all" and len(row["accepted_by_source"]) > 1:
            counts = ", ".join(f"{count} from {source}" for source, count in row["accepted_by_source"].items())
            lines.append(f"Accepted tokens, {row['name']}: {counts}")
    lines += [f"Peak memory, {name}: {peak / 1e9:.2f} GB" for name, peak in report["peak_memory_bytes"].items()]
    return list(map(printable, lines))


def print_report(report: Record) -> None:
    # No markup: categories and names are the user's text. A file gets lines as long as they need to be.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for number, title in enumerate(TITLES):
        table.add_column(title, justify="left" if number < 2 else "right", overflow="fold")
    for row in table_rows(report):
        table.add_row(*row)
    console.print(table, *notes(report), sep="\n")


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)
