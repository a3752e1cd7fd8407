"""One figure: the runs' curves together, and below them who took part in each."""

import math

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .._core.errors import printable
from .stored import OUTCOMES, StoredRun
from .table import SOURCES, name_of

_MARKS = dict(zip(OUTCOMES, [("s", "0.45"), ("D", "darkorange"), ("x", "crimson")], strict=True))


def draw(runs: list[StoredRun]) -> Figure:
    panels = [
        *_learning_curves(runs),
        ("train", "scaffold/client-drift", "Client drift ‖y − x‖²"),
        ("train", "scaffold/control-lag", "Control lag, mean ‖α − x‖²"),
    ]
    with rc_context({"text.parse_math": False}):  # names may hold dollar signs
        figure = Figure(figsize=(3.4 * max(len(panels), len(runs), 3), 6.6), layout="constrained")
        halves = figure.add_gridspec(2, 1)
        top, bottom = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
        for axes, panel in zip(top.subplots(1, len(panels)), panels, strict=True):
            _curves(axes, runs, *panel)
        names = [name_of(run)[-40:] for run in runs]
        top.legend(axes.lines[: len(runs)], names, loc="outside upper center", ncols=len(runs))
        row = bottom.subplots(1, len(runs), squeeze=False)[0]
        for axes, run, name in zip(row, runs, names, strict=True):
            _attendance(axes, run)
            axes.set_title(f"Who took part: {name}", fontsize="medium")
        bottom.legend(axes.lines, OUTCOMES, loc="outside lower center", ncols=len(OUTCOMES))
    return figure


def _learning_curves(runs: list[StoredRun]) -> list[tuple[str, str, str]]:
    """At most two of the user's own metrics, evaluations before training."""
    found = dict.fromkeys(each for run in runs for each in run.own_metrics())
    return [(kind, name, f"{printable(name)} ({SOURCES[kind]})") for kind, name in found][:2]


def _curves(axes: Axes, runs: list[StoredRun], kind: str, metric: str, title: str) -> None:
    everything = [run.series(kind, metric) for run in runs]
    for series in everything:
        axes.plot(list(series), list(series.values()), marker=".", markersize=3)
    values = [value for series in everything for value in series.values()]
    if not values:
        axes.text(0.5, 0.5, "not recorded", ha="center", transform=axes.transAxes)
    elif min(values) > 0 and max(values) > 30 * min(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params("y", which="minor", labelleft=False)
    axes.set(title=title, xlabel="Round")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(alpha=0.3)


def _attendance(axes: Axes, run: StoredRun) -> None:
    rows = {site: row for row, site in enumerate(run.sites())}
    size = min(max(130 / max(len(rows), run.state.round), 1.5), 6)
    for outcome, (marker, colour) in _MARKS.items():
        events = run.events(outcome)
        points = [number for number, _ in events], [rows[site] for _, site in events]
        axes.plot(*points, marker, color=colour, markersize=size if marker == "s" else max(size, 4))
    named = list(rows)[:: math.ceil(len(rows) / 12) or 1]
    axes.set_yticks([rows[site] for site in named], [printable(site)[:20] for site in named])
    axes.set(xlabel="Round", ylabel="Site", ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
