"""The report's tables: the runs side by side, each site's results, and each run's sites."""

import math
from collections import Counter
from itertools import chain

from .._core.errors import printable
from .._server.reported.report import OUTCOMES, RATIO
from .metric import Metric, spread
from .stored import StoredRun, in_natural_order


def compare(runs: list[StoredRun], metric: Metric) -> str | None:
    """Each run's result, and the rounds, bytes and time that it took to reach the first run's."""
    if len(runs) == 1 or not (first := metric.result(runs[0])):
        return None
    target = first[1]
    goal = {"max": ">=", "min": "<=", None: "reach"}[metric.mode]
    rows = [["run", "result", f"rounds to {goal} {target:.4g}", "MB to it", "seconds to it"]]
    notes = []
    for run in runs:
        result, costs = metric.result(run), ["-", "-", "-"]
        partial = run.partial_evaluations(metric.kind)
        has_full_evaluation = run.series(metric.kind, metric.name).keys() - partial
        if has_full_evaluation and metric.mode and math.isfinite(target):
            costs = _costs(run, metric.first_round_with(run, target))
        rows.append([run.name, _cell(result[1] if result else None), *costs])
        if partial:
            notes.append(f"{run.name}: {len(partial)} evaluations left sites out, and do not count")
    return "\n".join([f"{metric.title}: {metric.which_is_better}", *_aligned(rows), *notes])


def by_site(runs: list[StoredRun], metric: Metric) -> str | None:
    """Each site's latest value in each run, with the worst site and the spread."""
    values_by_run = list(map(metric.by_site, runs))
    if not (sites := in_natural_order(chain(*values_by_run))):
        return None
    summary = "worst site", "worst value", "largest", "spread (max - min)"
    columns = [["site", *map(printable, sites), *summary]]
    for run, values in zip(runs, values_by_run, strict=True):
        cells = [_marked(_cell(values.get(site)), run.status(site)) for site in sites]
        worst = metric.worst_site(values)
        cells += ["-", "-"] if worst is None else [printable(worst), _cell(values[worst])]
        cells += [_cell(max(values.values())), _cell(spread(values))] if values else ["-", "-"]
        columns.append([run.name, *cells])
    rows = [list(row) for row in zip(*columns, strict=True)]
    return "\n".join([f"{metric.title} by site: {metric.which_is_better}", *_aligned(rows)])


def describe(run: StoredRun) -> str:
    """A run's sites, and whether its controls add up."""
    members, entries = run.state.members.sites, run.state.controls.entries
    ratios = run.by_site("train", RATIO, run.state.round)
    counts = [Counter(site for _, site in run.events(outcome)) for outcome in OUTCOMES]
    rows = [["site", "status", "weight", "control norm", "last trained", *OUTCOMES, "top ratio"]]
    for site in run.sites():
        entry, member = entries.get(site), members.get(site)
        row = [printable(site), run.status(site)]
        row += [f"{entry.weight:.10g}", f"{entry.sizes.control:.3g}"] if entry else ["-", "-"]
        row += [f"round {member.last_heard}" if member and member.last_heard else "-"]
        row += [str(count[site]) for count in counts]
        rows.append([*row, _cell(max(ratios.get(site, []), default=None), ",.1f")])
    title = f"{run.name}: {run.state.round} rounds, {len(members)} members"
    check = f"Check that the global control is the mean of the sites' controls: {run.check}"
    return "\n".join([title, *_aligned(rows), check])


def _costs(run: StoredRun, rounds: int | None) -> list[str]:
    if rounds is None:
        return ["never", "-", "-"]
    traffic = run.total(rounds, "bytes-sent", "bytes-received")
    seconds = run.total(rounds, "seconds")
    return [str(rounds), _cell(traffic and traffic / 1e6, ",.2f"), _cell(seconds, ",.1f")]


def _marked(cell: str, status: str) -> str:
    return cell if status == "active" else f"({status}) {cell}"


def _cell(value: float | None, form: str = ".4g") -> str:
    return "-" if value is None else format(value, form)


def _aligned(rows: list[list[str]]) -> list[str]:
    """The rows as lines, with the first column flush left and the others flush right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows]
