"""The report's plots, each as an SVG image."""

import io
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from forerun.bench.runs import Record
from forerun.bench.tables import printable
from forerun.tree import ROOT, children_of, depths

# Names and categories are the user's text, and never a formula. The browser draws them, in fonts that it has.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}


def draw(report: Record) -> dict[str, bytes]:
    """By caption."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        plots = {"Decode speed over plain, by category: the median and the range": _speedups(report["summary"])}
        for number, (name, trace) in enumerate(report["traces"].items()):
            if number == 0:
                plots["The cost of a pass of the target"] = _costs(trace["pass_seconds"])
            uses = f"{trace['commonest_tree']['passes']} of {trace['passes']} passes"
            plots[f"{name}: the commonest tree, in {uses}"] = _tree(trace["commonest_tree"]["parents"])
            plots[f"{name}: accepted tokens by depth and source"] = _acceptance(trace)
        return {caption: _svg(axes) for caption, axes in plots.items()}


def _new_axes(x_label: str, y_label: str, height: float = 3.2) -> Axes:
    axes = Figure(figsize=(6, height), layout="constrained").add_subplot()
    axes.set(xlabel=x_label, ylabel=y_label)
    return axes


def _svg(axes: Axes) -> bytes:
    figure = axes.get_figure(root=True)
    assert figure
    figure.savefig(buffer := io.BytesIO(), format="svg")
    return buffer.getvalue()


def _short(text: str) -> str:
    text = printable(text).lstrip("_")  # a legend leaves out labels that start so
    return text if len(text) <= 44 else f"{text[:21]}…{text[-22:]}"


def _speedups(summary: Sequence[Record]) -> Axes:
    rows = [row for row in summary if row["speedup"] and row["name"] != summary[0]["name"]]
    groups = list(dict.fromkeys((row["scope"], row["category"]) for row in rows))
    names = list(dict.fromkeys(row["name"] for row in rows))
    axes = _new_axes("Times plain", "", min(1.4 + 0.22 * len(groups) * (len(names) + 0.5), 60))
    for number, name in enumerate(names):
        own = [row for row in rows if row["name"] == name]
        places = [
            groups.index((row["scope"], row["category"])) + 0.8 * ((number + 0.5) / len(names) - 0.5) for row in own
        ]
        spread = [[abs(row["speedup"] - row["speedup_range"][end]) for row in own] for end in (0, 1)]
        axes.barh(places, [row["speedup"] for row in own], 0.8 / len(names), xerr=spread, label=_short(name))
    axes.set_yticks(range(len(groups)), [_short(category) for _, category in groups])
    axes.invert_yaxis()
    axes.axvline(1, color="grey", linestyle=":")
    if names:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
    return axes


def _costs(seconds: dict[int, float]) -> Axes:
    axes = _new_axes("Rows", "Milliseconds")
    axes.plot(list(seconds), [1000 * value for value in seconds.values()], marker="o")
    axes.set_ylim(bottom=0)
    return axes


def _tree(parents_with_root: list[int]) -> Axes:
    parents = [parent - 1 for parent in parents_with_root[1:]]
    children, levels = children_of(parents), {ROOT: 0} | dict(enumerate(depths(parents)))
    lanes, stack, next_lane = {}, [ROOT], 0
    while stack:  # a first child stays in its parent's lane
        node = stack.pop()
        lanes[node] = next_lane
        next_lane += not children[node]
        stack += reversed(children[node])
    axes = _new_axes("Depth", "")
    for node, parent in enumerate(parents):
        axes.plot([levels[parent], levels[node]], [-lanes[parent], -lanes[node]], color="grey", zorder=1)
    axes.scatter([levels[node] for node in lanes], [-lane for lane in lanes.values()], zorder=2)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return axes


def _acceptance(trace: Record) -> Axes:
    axes, offered = _new_axes("Depth", "Passes"), trace["offered_by_depth"]
    levels, below = range(1, len(offered) + 1), [0] * len(offered)
    axes.bar(levels, offered, color="gainsboro", label="reached, with a draft token")
    for source, counts in trace["accepted_by_depth"].items():
        axes.bar(levels, counts, bottom=below, label=f"accepted from {_short(source)}")
        below = [a + b for a, b in zip(below, counts, strict=True)]
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(frameon=False)
    return axes
