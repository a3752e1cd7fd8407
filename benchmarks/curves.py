"""The tables and the figures for the runs of `neural`."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .cases import CASES
from .methods import FLOWERS, METHODS
from .neural import RESULTS, TUNING_SEED, Run, final_accuracy, read

Methods = dict[str, list[Run]]  # a case's runs on the seeds that were not used for tuning

PATIENCES = 3, 5, 10, 15, 20
STYLES = {
    "Scaffold": {"label": "Scaffold, no options", "color": "C0", "linewidth": 2.6, "zorder": 3},
    "FedAvg": {"label": "FedAvg", "color": "0.35"},
    "FedAvgM": {"label": "FedAvgM", "color": "C1"},
    "FedProx": {"label": "FedProx", "color": "C4"},
    "FedAdam": {"label": "FedAdam", "color": "C2"},
}


def final(runs: list[Run]) -> float:
    return 100 * np.mean([final_accuracy(run) for run in runs])


def curve(runs: list[Run]) -> np.ndarray:
    return np.mean([run["accuracy"] for run in runs], 0)


def describe(runs: list[Run], fedavg: list[Run]) -> str:
    """A method's settings, its accuracy by seed, and when it passes FedAvg's final accuracy."""
    rounds, accuracies = runs[0]["rounds"], 100 * curve(runs)
    seeds = ", ".join(f"{final([run]):.1f}" for run in runs)
    text = f"{runs[0]['settings']}: {final(runs):.1f} ({seeds})"
    if len(rounds) == 1:
        return text
    text += f", peak {accuracies.max():.1f} in round {rounds[accuracies.argmax()]}"
    text += f", last {accuracies[-1]:.1f}"
    if "averaged" in runs[0]:
        text += f", averaged {100 * np.mean([run['averaged'] for run in runs]):.1f}"
    if fedavg and len(passed := np.flatnonzero(accuracies >= final(fedavg))):
        text += f", passes FedAvg in round {rounds[passed[0]]} of {rounds[-1]}"
    return text


def print_table(cases: dict[str, Methods]) -> None:
    print("| Case |", " | ".join(METHODS), "|")
    for name, methods in cases.items():
        cells = [f"{final(methods[method]):.1f}" if method in methods else "" for method in METHODS]
        print(f"| `{name}` |", " | ".join(cells), "|")


def print_patience(runs: list[Run]) -> None:
    """What stopping early loses against a run's best round, and the rounds that it saves."""
    for patience in PATIENCES:
        losses, saved = [], []
        for run in runs:
            scores = 100 * np.array(run["by round"][1:])
            since_best = [last - scores[: last + 1].argmax() for last in range(len(scores))]
            played = since_best.index(patience) + 1 if patience in since_best else len(scores)
            losses.append(scores.max() - scores[:played].max())
            saved.append(len(scores) - played)
        print(
            f"Patience {patience} stops {np.count_nonzero(saved)} of {len(runs)} runs, saves "
            f"{sum(saved)} rounds in all, and loses at most {max(losses):.1f} points."
        )


def draw(axes: Axes, methods: Methods) -> None:
    for method, style in STYLES.items():
        if runs := methods.get(method):
            axes.plot(runs[0]["rounds"], curve(runs), **style)
    if runs := methods.get("pooled"):
        axes.axhline(final(runs) / 100, color="black", linestyle=":", label="All data in one place")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 4, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)


def draw_all(cases: dict[str, Methods], path: Path) -> None:
    figure = Figure(figsize=(12, 5.2), layout="constrained")
    for axes, name in zip(figure.subplots(2, 5).flat, CASES, strict=True):
        draw(axes, cases.get(name, {}))
        axes.set_title(name)
    figure.supxlabel("Round", fontsize="medium")
    figure.supylabel("Test accuracy", fontsize="medium")
    figure.legend(handles=figure.axes[0].lines, loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path, dpi=100)


def draw_lenet(methods: Methods, path: Path) -> None:
    """The README's figure."""
    figure = Figure(figsize=(8.6, 2.9), layout="constrained")
    title = "A small LeNet on Fashion-MNIST, at ten sites with two labels each"
    axes = figure.add_subplot(title=title, xlabel="Round", ylabel="Test accuracy")
    draw(axes, methods)
    drawn = [method for method in (*STYLES, "pooled") if method in methods]
    lines = dict(zip(drawn, axes.lines, strict=True))
    for method in lines.keys() & FLOWERS.keys():
        lines[method].set_label(f"{method}, tuned")
    drawn.sort(key=lambda method: -curve(methods[method])[-1])  # as the lines end
    handles = [lines[method] for method in drawn]
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--results", type=Path, default=RESULTS)
    arguments.add_argument("--output", type=Path, default=RESULTS.parent, help="for the figures")
    given = arguments.parse_args()
    runs = read(given.results)
    cases: dict[str, Methods] = defaultdict(dict)
    for run in runs:
        if run["seed"] != TUNING_SEED:
            cases[run["case"]].setdefault(run["method"], []).append(run)
    for name, methods in cases.items():
        for method in methods:
            print(f"{name}, {method} {describe(methods[method], methods.get('FedAvg', []))}")
    print_table(cases)
    print_patience([run for run in runs if run["method"].startswith("Scaffold")])
    print(f"{len(runs)} runs took {sum(run['seconds'] for run in runs) / 60:.0f} minutes of CPU.")
    draw_all(cases, given.output / "neural.png")
    draw_lenet(cases["lenet"], given.output / "network.png")


if __name__ == "__main__":
    main()
