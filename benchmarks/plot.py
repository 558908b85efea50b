"""One picture of Oarlock's speed over each workload's main peer."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.report import Outcome

_MET, _MISSED, _INK = "#4a90c2", "#e8923a", "#222222"
_STYLE = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "svg.fonttype": "none",  # as text, which is far smaller than outlines
    "svg.hashsalt": "oarlock",  # the same figures then give the same file
}


@matplotlib.rc_context(_STYLE)
def draw(outcomes: Mapping[str, Outcome], path: Path) -> None:
    lines: list[str] = []  # of the labels at the left: a heading, and then its cases
    standings = {}  # by line
    for title, outcome in outcomes.items():
        if outcome.standings:
            lines.append(f"{title}, against {outcome.peer}")
        for standing in outcome.standings:
            standings[len(lines)] = standing
            lines.append(standing.case)

    figure = Figure((8.5, 0.9 + 0.21 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for met, colour, label in [(True, _MET, "Target met"), (False, _MISSED, "Target missed")]:
        bars = {y: s.ratio - 1 for y, s in standings.items() if (s.ratio >= s.target) == met}
        if bars:
            axes.barh(list(bars), list(bars.values()), 0.7, left=1, color=colour, label=label)
    targets = [standing.target for standing in standings.values()]
    axes.scatter(targets, list(standings), 110, _INK, "|", label="Target", zorder=3)
    for y, (_, ratio, target) in standings.items():
        text = f"{ratio:.0f}" if ratio >= 100 else f"{ratio:#.3g}"
        axes.annotate(text, (max(ratio, target, 1), y), (5, -3), textcoords="offset points")

    ends = [1, *targets, *(standing.ratio for standing in standings.values())]
    axes.set(xscale="log", xlim=(min(ends) / 1.2, max(ends) * 1.5), ylim=(len(lines) - 0.3, -0.7))
    axes.set_xlabel("Oarlock is this many times as fast")
    axes.xaxis.set(major_locator=LogLocator(subs=[1, 2, 5]), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    for y, label in enumerate(axes.set_yticks(range(len(lines)), lines)):
        label.label1.set_fontweight("normal" if y in standings else "bold")
    axes.tick_params(length=0)
    axes.axvline(1, color="#888888", linewidth=0.8)
    axes.grid(axis="x", color="#e4e4e4")
    axes.set(axisbelow=True, frame_on=False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})
