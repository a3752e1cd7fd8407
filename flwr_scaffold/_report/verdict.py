"""The report's first lines: which run won, by how much, and in how many rounds."""

import math

from .._core.errors import naming, printable
from .metric import Metric
from .stored import StoredRun


def verdict(runs: list[StoredRun], metrics: list[Metric]) -> str:
    """The verdict by the first metric that can give one, and what a reader must know beside it."""
    shared = [metric for metric in metrics if all(metric.result(run) for run in runs)]
    # A site's training loss is lowest when it drifts to its own data, so that names no winner.
    usable = [metric for metric in shared if metric.kind != "train" or metric.is_monitored]
    if known := [metric for metric in usable if metric.mode]:
        lines = _winner(runs, known[0])
    elif usable:
        lines = [f"No verdict on {usable[0].title}: {usable[0].which_is_better}."]
    else:
        lines = ["No verdict: it needs an evaluation of every run, central or federated."]
    kind = known[0].kind if known else ""
    notes = [note for run in runs for note in _notes(run, kind)]
    return "\n".join([*lines, " ".join(notes)]).strip()


def _notes(run: StoredRun, kind: str) -> list[str]:
    notes = []
    for status in "left out", "dormant":
        if sites := [site for site in run.sites() if run.status(site) == status]:
            notes.append(f"{status.capitalize()} in {run.name}: {naming(sites)}.")
    if not notes and run.result_round in run.partial_evaluations(kind):
        notes.append(f"The result of {run.name} is not from all its sites.")
    if best := run.state.best:
        which = f"{best.round} of {run.state.round}, by {printable(best.monitor)}"
        notes.append(f"{run.name} returns its best round, {which}.")
    return notes


def _winner(runs: list[StoredRun], metric: Metric) -> list[str]:
    results = [(run, *result) for run in runs if (result := metric.result(run))]
    results.sort(key=lambda result: metric.merit(result[2]), reverse=True)
    winner, rounds, value = results[0]
    if len(runs) == 1:
        return [f"{winner.name} has {metric.title} {value:.4g} after {rounds} rounds."]
    second, its_rounds, its_value = results[1]
    figures = (
        f"{metric.title} is {value:.4g} after {rounds} rounds, "
        f"against {its_value:.4g} after {its_rounds}."
    )
    if metric.merit(value) == metric.merit(its_value):
        return [f"{winner.name} ties with {second.name}: {figures}"]
    if not math.isfinite(margin := abs(value - its_value)):
        return [f"{winner.name} beats {second.name}: {figures}"]
    lines = [f"{winner.name} beats {second.name} by {margin:.3g}: {figures}"]
    if reached := metric.first_round_with(winner, its_value):
        lines.append(f"It reached the result of {second.name} in round {reached}.")
    return lines
