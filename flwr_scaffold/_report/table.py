"""The report's text: a run's sites, and several runs side by side."""

import math
from collections import Counter

from .._core.errors import printable
from .._server.reported.report import OUTCOMES
from .metric import Metric, finite, spread
from .stored import StoredRun, in_natural_order


def describe(run: StoredRun) -> str:
    """A run's sites, and whether its controls add up."""
    state = run.state
    counts = [Counter(site for _, site in run.events(outcome)) for outcome in OUTCOMES]
    entries, ratios = state.controls.entries, run.ratios()
    rows = [["site", "status", "weight", "control norm", "last heard", *OUTCOMES, "top ratio"]]
    for site in run.sites():
        cells = ["retired", "-", "-", "-"]
        if member := state.members.sites.get(site):
            cells = [
                "dormant" if member.dormant else "active",
                "-",
                "-",
                f"round {member.last_heard}",
            ]
        if entry := entries.get(site):
            cells[1:3] = f"{entry.weight:.10g}", f"{math.sqrt(entry.squared_norm):.3g}"
            cells[0] = "left out" if entry.counted and not entry.trust else cells[0]
        top = _cell(max(ratios.get(site, []), default=None), ",.1f")
        rows.append([printable(site), *cells, *(str(count[site]) for count in counts), top])
    title = f"{run.name}: {state.round} rounds, {len(state.members.sites)} members"
    check = f"Check that the global control is the mean of the sites' controls: {run.verdict}"
    return "\n".join([title, *_aligned(rows), check])


def compare(runs: list[StoredRun], metrics: list[Metric]) -> list[str]:
    """For each metric, each run's final value and what it took to reach the first run's."""
    blocks = []
    for metric in metrics:
        if not (metric.sign and (first := finite(metric.of(runs[0])))):
            continue
        target = first[-1]
        goal = f"{'>=' if metric.sign > 0 else '<='} {target:.4g}"
        rows = [["run", "final", f"rounds to {goal}", "MB to it", "seconds to it"]]
        notes = []
        for run in runs:
            series = metric.of(run)
            # The fast sites alone may well reach a result that the model does not.
            partial = run.partial_evaluations(metric.kind)
            if partial:
                notes.append(
                    f"{run.name}: {len(partial)} evaluations left sites out, and do not count"
                )
            reached = [k for k, value in series.items() if metric.sign * (value - target) >= 0]
            reached = [number for number in reached if number not in partial]
            costs = ["-" if partial >= series.keys() else "never", "-", "-"]
            if reached:
                traffic = run.total(reached[0], "bytes-sent", "bytes-received")
                megabytes = None if traffic is None else traffic / 1e6
                seconds = run.total(reached[0], "seconds")
                costs = [str(reached[0]), _cell(megabytes, ",.2f"), _cell(seconds, ",.1f")]
            rows.append([run.name, _cell(series[max(series)] if series else None), *costs])
        blocks.append("\n".join([f"{metric.title}: {metric.direction}", *_aligned(rows), *notes]))
    return blocks or ["The first run has no metric to compare by. Give it an evaluate_fn."]


def by_site(runs: list[StoredRun], metrics: list[Metric]) -> list[str]:
    """For each metric that the sites report, each one's latest value, the worst and the spread."""
    blocks = []
    for metric in (each for each in metrics if each.kind != "central"):
        columns = [run.by_site(metric.kind, metric.name) for run in runs]
        if not (sites := in_natural_order({site for each in columns for site in each})):
            continue
        worst = [metric.worst(each) for each in columns]
        spreads = (spread(each) if each else None for each in columns)
        rows = [
            ["site", *(run.name for run in runs)],
            *([printable(site), *(_cell(each.get(site)) for each in columns)] for site in sites),
            ["worst site", *("-" if site is None else printable(site) for site in worst)],
            ["worst value", *(_cell(c.get(k or "")) for c, k in zip(columns, worst, strict=True))],
            ["largest", *(_cell(max(each.values(), default=None)) for each in columns)],
            ["spread (max - min)", *map(_cell, spreads)],
        ]
        title = f"{metric.title_by_site}: {metric.direction}"
        blocks.append("\n".join([title, *_aligned(rows)]))
    return blocks


def _cell(value: float | None, form: str = ".4g") -> str:
    return "-" if value is None else format(value, form)


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows]
