"""One figure: the runs' curves, each site's results, and who took part in each run."""

import math
from statistics import median

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .._core.errors import printable
from .._server.reported.report import OUTCOMES
from .metric import Metric, finite, spread
from .stored import StoredRun, in_natural_order

_STYLES = ("s", "0.45"), ("s", "mediumorchid"), ("D", "darkorange"), ("x", "crimson")
_MOST_LABELS = 12  # of sites, along one axis


def draw(runs: list[StoredRun], metrics: list[Metric]) -> Figure:
    """It shows at most two of the user's metrics, evaluations before training."""
    panels = [
        *((each.kind, each.name, each.title) for each in metrics[:2]),
        ("train", "scaffold/client-drift", "Client drift ‖y − x‖²"),
        ("train", "scaffold/control-lag", "Control lag, mean ‖α − x‖²"),
    ]
    of_sites = [m for m in metrics if any(run.by_site(m.kind, m.name) for run in runs)][:2]
    columns = len(of_sites) + any(run.ratios() for run in runs)
    names, rows = [run.name[-40:] for run in runs], 3 if columns else 2
    with rc_context({"text.parse_math": False}):  # names may hold dollar signs
        size = 3.4 * max(len(panels), len(runs), 3), 3.3 * rows
        figure = Figure(figsize=size, layout="constrained")
        grid = figure.add_gridspec(rows, 1)
        top, *middle, bottom = (figure.add_subfigure(grid[row]) for row in range(rows))
        for axes, panel in zip(top.subplots(1, len(panels)), panels, strict=True):
            _curves(axes, runs, *panel)
        top.legend(axes.lines[: len(runs)], names, loc="outside upper center", ncols=len(runs))
        for part in middle:
            for place, metric in enumerate(of_sites, 1):
                _sites(part.add_subplot(1, columns, place), runs, metric)
            if columns > len(of_sites):
                _ratios(part.add_subplot(1, columns, columns), runs)
        row = bottom.subplots(1, len(runs), squeeze=False)[0]
        for axes, run, name in zip(row, runs, names, strict=True):
            _attendance(axes, run)
            axes.set_title(f"Who took part: {name}", fontsize="medium")
        bottom.legend(axes.lines, OUTCOMES, loc="outside lower center", ncols=len(OUTCOMES))
    return figure


def _sites(axes: Axes, runs: list[StoredRun], metric: Metric) -> None:
    """A dot for each site and run, side by side, and a ring around each run's worst."""
    columns = [run.by_site(metric.kind, metric.name) for run in runs]
    sites = in_natural_order({site for each in columns for site in each})
    for index, values in enumerate(columns):
        heights, colour = [values.get(site, math.nan) for site in sites], f"C{index}"
        label = f"spread {spread(values):.3g}" if values else "not recorded"
        places = [place + 0.15 * (index - (len(runs) - 1) / 2) for place in range(len(sites))]
        axes.plot(places, heights, "o", color=colour, markersize=5, label=label)
        if (worst := metric.worst(values)) is not None:
            ring = places[sites.index(worst)], values[worst]
            axes.plot(*ring, "o", color=colour, markersize=12, fillstyle="none")
    axes.set_xticks(*_ticks(sites), rotation=30 * (max(map(len, sites)) > 4))
    axes.set(title=f"{metric.title_by_site}\n(the worst is ringed)", xlabel="Site")
    axes.margins(0.05, 0.12)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def _ratios(axes: Axes, runs: list[StoredRun]) -> None:
    """For each site and run, a line from its median ratio up to its largest."""
    columns = [run.ratios() for run in runs]
    sites = in_natural_order({site for each in columns for site in each})
    for index, ratios in enumerate(columns):
        shift, colour = 0.15 * (index - (len(runs) - 1) / 2), f"C{index}"
        places = [place + shift for place, site in enumerate(sites) if site in ratios]
        values = [ratios[site] for site in sites if site in ratios]
        axes.vlines(places, list(map(median, values)), list(map(max, values)), colour)
        axes.plot(places, list(map(max, values)), "o", color=colour, markersize=4)
        if limit := runs[index].state.settings.outlier_limit:
            axes.axhline(limit, color=colour, linestyle="--", label=f"outlier_limit={limit:g}")
            axes.legend(fontsize="small")
    axes.set_yscale("symlog", linthresh=1)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylim(0, max(2 * axes.get_ylim()[1], 12))
    axes.set_xticks(*_ticks(sites), rotation=30 * (max(map(len, sites)) > 4))
    axes.set(title="A reply's size over the usual\n(median to largest)", xlabel="Site")
    axes.grid(alpha=0.3)


def _curves(axes: Axes, runs: list[StoredRun], kind: str, metric: str, title: str) -> None:
    everything = [run.series(kind, metric) for run in runs]
    for index, (run, series) in enumerate(zip(runs, everything, strict=True)):
        partial = sorted(run.partial_evaluations(kind) & series.keys())
        whole = {number: value for number, value in series.items() if number not in partial}
        size = 8 if partial else 3
        axes.plot(list(whole), list(whole.values()), ".-", color=f"C{index}", markersize=size)
        if partial:
            heights = [series[number] for number in partial]
            axes.plot(partial, heights, ":", color=f"C{index}", label="without some sites")
            axes.legend(fontsize="small")
    values = [value for series in everything for value in finite(series)]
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
    for outcome, (marker, colour) in zip(OUTCOMES, _STYLES, strict=True):
        events = run.events(outcome)
        points = [number for number, _ in events], [rows[site] for _, site in events]
        axes.plot(*points, marker, color=colour, markersize=size if marker == "s" else max(size, 4))
    axes.set_yticks(*_ticks(list(rows)))
    axes.set(xlabel="Round", ylabel="Site", ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))


def _ticks(sites: list[str]) -> tuple[range, list[str]]:
    places = range(0, len(sites), math.ceil(len(sites) / _MOST_LABELS) or 1)
    return places, [printable(sites[place])[:20] for place in places]
