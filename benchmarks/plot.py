"""Draws the README's plot from runs that peers.py saved, each of some peers and then Forerun."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from forerun.bench.runs import summarise

STYLE = {"svg.fonttype": "none", "svg.hashsalt": "forerun", "axes.spines.top": False, "axes.spines.right": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="LABEL=FILE")
    parser.add_argument("--peer", default="The best peer", help="the peer's name in the legend")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent.parent / "docs/speed.svg")
    options = parser.parse_args()
    files = dict(run.rsplit("=", 1) for run in options.runs)
    summaries = (summarise(json.loads(Path(file).read_text())) for file in files.values())
    speeds_of = [[row["tokens_per_second"] for row in rows if row["scope"] == "all"] for rows in summaries]
    theirs, ours = [max(speeds[:-1]) for speeds in speeds_of], [speeds[-1] for speeds in speeds_of]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(7, 0.8 + 0.42 * len(files)), layout="constrained")
        axes, places = figure.add_subplot(), range(len(files))
        for name, speeds, shift, colour in (("Forerun", ours, -0.2, "#1f6feb"), (options.peer, theirs, 0.2, "#9aa4ae")):
            bars = axes.barh([place + shift for place in places], speeds, 0.4, label=name, color=colour)
            axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
        axes.set_yticks(places, list(files))
        axes.invert_yaxis()
        axes.set_xlabel("Decoded tokens a second, median over prompts")
        axes.legend(frameon=False, loc="upper right")
        figure.savefig(options.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
