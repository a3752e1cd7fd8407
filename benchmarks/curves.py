"""The table and the figure for the runs of `neural`."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .neural import RESULTS

Runs = list[dict[str, Any]]
DRAWN = {
    "fedavg": ("FedAvg", "0.45"),
    "fedavg-recipe": ("FedAvg with the recipe", "C1"),
    "recipe": ("SCAFFOLD with the recipe", "C0"),
}


def mean(runs: Runs, key: str) -> np.ndarray:
    return np.mean([run[key] for run in runs], 0)


def row(runs: Runs, fedavg: Runs) -> str:
    """The final accuracy is the mean of the last three checks."""
    finals = [100 * np.mean(run["accuracy"][-3:]) for run in runs]
    text = f"{np.mean(finals):.1f} ({', '.join(f'{each:.1f}' for each in finals)})"
    if "recalibrated" in runs[0]:
        text += f", {100 * mean(runs, 'recalibrated'):.1f} with pooled statistics"
    if fedavg and fedavg is not runs:
        reached = np.flatnonzero(mean(runs, "accuracy") >= mean(fedavg, "accuracy")[-3:].mean())
        for check in reached[:1]:
            share = mean(runs, "bytes")[check] / mean(fedavg, "bytes")[-1]
            number = runs[0]["rounds"][check]
            text += f"; passes FedAvg's in round {number}, on {share:.2f} of its bytes"
    return text


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--results", type=Path, default=RESULTS)
    arguments.add_argument("--output", type=Path, default=Path("results/neural.png"))
    given = arguments.parse_args()
    cases: dict[str, dict[str, Runs]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(
        map(json.loads, given.results.read_text().splitlines()), key=lambda k: k["seed"]
    ):
        if run["seed"]:  # seed 0 is for choosing the step
            cases[run["case"]][run["method"]].append(run)
    for case, methods in cases.items():
        for method, runs in methods.items():
            print(f"{case}, {method} at {runs[0]['rate']}: {row(runs, methods.get('fedavg', []))}")

    drawn = {case: methods for case, methods in cases.items() if "recipe" in methods}
    figure = Figure(figsize=(2.9 * len(drawn), 3.3), layout="constrained")
    for axes, case in zip(figure.subplots(1, len(drawn), squeeze=False)[0], drawn, strict=True):
        for method, (label, colour) in DRAWN.items():
            if runs := drawn[case].get(method):
                axes.plot(runs[0]["rounds"], mean(runs, "accuracy"), color=colour, label=label)
        axes.set(title=case, xlabel="Round", ylim=(0.3, 0.9))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Test accuracy")
    figure.legend(handles=figure.axes[0].lines, loc="outside lower center", ncols=len(DRAWN))
    figure.savefig(given.output, dpi=100)


if __name__ == "__main__":
    main()
