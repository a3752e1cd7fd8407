"""One figure: the runs' curves, each site's results, and who took part in each run."""

import math
import textwrap
from itertools import chain

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .._core.errors import printable
from .metric import Metric, spread
from .stored import EVENTS, StoredRun, in_natural_order

_MARKERS = "s", "s", "D", "x", "s", "_"  # for each of the EVENTS
_COLOURS = "0.55", "mediumorchid", "darkorange", "crimson", "crimson", "black"
_MOST_LABELS = 12  # of sites, along one axis


def draw(runs: list[StoredRun], metrics: list[Metric], title: str) -> Figure:
    """The figure, with at most two of the user's metrics in a row."""
    curves = [
        *((metric.kind, metric.name, metric.title) for metric in metrics[:2]),
        ("train", "scaffold/client-drift", "Drift: how far the sites moved"),
    ]
    if any(run.series("train", "scaffold/control-lag") for run in runs):
        curves.append(("train", "scaffold/control-lag", "Lag: how stale the controls are"))
    of_sites = [metric for metric in metrics if any(map(metric.by_site, runs))][:2]
    names, rows = [run.name[-40:] for run in runs], 3 if of_sites else 2
    with rc_context({"text.parse_math": False}):  # names may hold dollar signs
        size = 3.4 * max(len(curves), len(runs), 3), 3.3 * rows
        figure = Figure(figsize=size, layout="constrained")
        figure.suptitle("\n".join(textwrap.fill(line, 110) for line in title.splitlines()))
        top, *middle, bottom = figure.subfigures(rows, 1, squeeze=False).flat
        for axes, curve in zip(top.subplots(1, len(curves), squeeze=False)[0], curves, strict=True):
            _curves(axes, runs, *curve)
        lines = [line for line in axes.lines if line.get_linestyle() == "-"]
        top.legend(lines, names, loc="outside upper center", ncols=len(runs))
        for place, metric in enumerate(of_sites, 1):
            _sites(middle[0].add_subplot(1, len(of_sites), place), runs, metric)
        for place, (run, name) in enumerate(zip(runs, names, strict=True), 1):
            _attendance(axes := bottom.add_subplot(1, len(runs), place), run)
            axes.set_title(f"Who took part: {name}", fontsize="medium")
        bottom.legend(axes.lines, EVENTS, loc="outside lower center", ncols=len(EVENTS))
    return figure


def _curves(axes: Axes, runs: list[StoredRun], kind: str, metric: str, title: str) -> None:
    """A metric by round. Evaluations that lack some sites get a dotted line of their own."""
    finite = []
    for index, run in enumerate(runs):
        series, colour = run.series(kind, metric), f"C{index}"
        finite += [value for value in series.values() if math.isfinite(value)]
        partial = sorted(run.partial_evaluations(kind) & series.keys())
        heights = [series.pop(number) for number in partial]
        size = 8 if partial else 3
        axes.plot(list(series), list(series.values()), ".-", color=colour, markersize=size)
        if partial:
            axes.plot(partial, heights, ":", color=colour, label="without some sites")
            axes.legend(fontsize="small")
    if finite and max(finite) > 30 * min(finite) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params("y", which="minor", labelleft=False)
    axes.set(title=title, xlabel="Round")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(alpha=0.3)


def _sites(axes: Axes, runs: list[StoredRun], metric: Metric) -> None:
    """A dot for each site and run, side by side, and a ring around each run's worst."""
    values_by_run = list(map(metric.by_site, runs))
    sites = in_natural_order(chain(*values_by_run))
    for index, values in enumerate(values_by_run):
        heights, colour = [values.get(site, math.nan) for site in sites], f"C{index}"
        label = f"spread {spread(values):.3g}" if values else "not recorded"
        places = [place + 0.15 * (index - (len(runs) - 1) / 2) for place in range(len(sites))]
        axes.plot(places, heights, "o", color=colour, markersize=5, label=label)
        if (worst := metric.worst_site(values)) is not None:
            ring = places[sites.index(worst)], values[worst]
            axes.plot(*ring, "o", color=colour, markersize=12, fillstyle="none")
    axes.set_xticks(*_ticks(sites), rotation=30 if max(map(len, sites)) > 4 else 0)
    note = ", with the worst ringed" if metric.mode else ""
    axes.set(title=f"{metric.title} by site{note}", xlabel="Site")
    axes.margins(0.05, 0.12)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def _attendance(axes: Axes, run: StoredRun) -> None:
    """A row for each site, with a mark for what it did in each round."""
    rows = {site: row for row, site in enumerate(run.sites())}
    size = min(max(130 / max(len(rows), run.state.round), 1.5), 6)
    for event, marker, colour in zip(EVENTS, _MARKERS, _COLOURS, strict=True):
        events = run.events(event)
        points = [number for number, _ in events], [rows[site] for _, site in events]
        axes.plot(*points, marker, color=colour, markersize=size if marker == "s" else max(size, 4))
    axes.set_yticks(*_ticks(list(rows)))
    axes.set(xlabel="Round", ylabel="Site", ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))


def _ticks(sites: list[str]) -> tuple[range, list[str]]:
    places = range(0, len(sites), math.ceil(len(sites) / _MOST_LABELS) or 1)
    return places, [printable(sites[place])[:20] for place in places]
