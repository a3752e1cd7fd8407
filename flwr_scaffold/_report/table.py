"""The report's text: a run's sites, and several runs side by side."""

import math
from collections import Counter

from .._core.errors import printable
from .stored import OUTCOMES, StoredRun

SOURCES = {"central": "central", "federated": "federated", "train": "training"}


def describe(run: StoredRun) -> str:
    state = run.state
    counts = [Counter(site for _, site in run.events(outcome)) for outcome in OUTCOMES]
    entries = state.controls.metadata().get("entries", {})
    rows = [["site", "status", "weight", "control norm", "last heard", *OUTCOMES]]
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
            cells[1:3] = f"{entry['weight']:.10g}", f"{math.sqrt(entry['squared_norm']):.3g}"
        rows.append([printable(site), *cells, *(str(count[site]) for count in counts)])
    title = f"{name_of(run)}: {state.round} rounds, {len(state.members.sites)} members"
    check = f"Check that the global control is the mean of the sites' controls: {run.verdict}"
    return "\n".join([title, *_aligned(rows), check])


def compare(runs: list[StoredRun]) -> str:
    """Each run's final metrics, and what it took to reach the first run's."""
    blocks = []
    for kind, metric in runs[0].own_metrics():
        first = list(runs[0].series(kind, metric).values())
        if (target := first[-1]) == first[0]:
            continue
        rising = "loss" not in metric.lower() and target > first[0]
        goal = f"{'≥' if rising else '≤'} {target:.4g}"
        rows = [
            [f"{printable(metric)} ({SOURCES[kind]})", "final", f"rounds to {goal}", "MB to it"]
        ]
        for run in runs:
            series = run.series(kind, metric)
            reached = [
                k for k, value in series.items() if (value >= target if rising else value <= target)
            ]
            traffic = run.traffic(reached[0]) if reached else None
            rows.append(
                [
                    name_of(run),
                    f"{series[max(series)]:.4g}" if series else "-",
                    str(reached[0]) if reached else "never",
                    "-" if traffic is None else f"{traffic / 1e6:,.2f}",
                ]
            )
        blocks.append("\n".join(_aligned(rows)))
    return (
        "\n\n".join(blocks) or "The first run has no metric to compare by. Give it an evaluate_fn."
    )


def name_of(run: StoredRun) -> str:
    return printable(str(run.folder))


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows]
