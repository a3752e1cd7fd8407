"""Ours with no options against Flower's strategies, each tuned on seed 0, on neural networks.

Each run adds a line to a file, which `curves` summarises. A run that is there is not repeated.
"""

import json
import time
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from . import methods
from .cases import CASES, VARIANTS, Folders
from .images import parser
from .methods import METHODS, OURS, Settings

Run = dict[str, Any]

RESULTS = Path("results/neural.jsonl")
TUNING_SEED = 0
# The argument of each strategy that is tuned: its name, its first value, and its grid.
ARGUMENTS = {
    "FedAvgM": ("server_momentum", 0.7, (0.1, 0.3, 0.5, 0.7, 0.9, 0.95)),
    "FedProx": ("proximal_mu", 0.01, (0.0001, 0.001, 0.01, 0.1, 1.0, 10.0)),
    "FedAdam": ("eta", 0.03, (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)),
}


def read(results: Path) -> list[Run]:
    lines = results.read_text().splitlines() if results.exists() else []
    return [json.loads(line) for line in lines]


def final_accuracy(run: Run) -> float:
    """The mean over the last quarter of the rounds, since accuracy swings from round to round."""
    rounds = np.array(run["rounds"])
    return float(np.mean(run["accuracy"], where=rounds > 0.75 * rounds[-1]))


class Comparison:
    """The runs of one case."""

    def __init__(self, name: str, folders: Folders, results: Path) -> None:
        self._name, self._case = name, (CASES | VARIANTS)[name]
        self._folders, self._results = folders, results

    def score(self, method: str, settings: Settings, seed: int) -> float:
        """The final accuracy of a run, from the file if it is there."""
        key = {"case": self._name, "method": method, "settings": settings, "seed": seed}
        for run in read(self._results):
            if key.items() <= run.items():
                return final_accuracy(run)
        started = time.process_time()
        run = key | methods.run(self._case, method, settings, seed, self._folders)
        run["seconds"] = time.process_time() - started
        with self._results.open("a") as file:
            file.write(json.dumps(run) + "\n")
        print(f"{self._name}, {method} {settings}, seed {seed}: {final_accuracy(run):.1%}")
        return final_accuracy(run)

    def tune(self, method: str) -> Settings:
        """A method's settings. Ours is not tuned: it takes FedAvg's learning rate."""
        rates = self._case.rates
        fedavg = self._climb("FedAvg", {"rate": self._case.first_rate}, "rate", rates)
        if method == "Scaffold-third":
            return {"rate": fedavg["rate"] / 3}
        if method == "FedAvg" or method in OURS:
            return fedavg
        if method == "pooled":
            return self._climb(method, fedavg, "rate", rates)
        name, first, grid = ARGUMENTS[method]
        settings = self._climb(method, fedavg | {name: first}, name, grid)
        if method == "FedProx":
            return settings
        # Momentum lengthens the step, so the sites may now do better with a shorter one.
        return self._climb(method, settings, "rate", rates[: rates.index(fedavg["rate"]) + 1])

    def _climb(self, method: str, start: Settings, name: str, grid: Sequence[float]) -> Settings:
        """Move one setting down its grid while that helps, or else up."""
        best, index = start, grid.index(start[name])
        for values in (reversed(grid[:index]), grid[index + 1 :]):
            for value in values:
                trial = start | {name: value}
                if self.score(method, trial, TUNING_SEED) <= self.score(method, best, TUNING_SEED):
                    break
                best = trial
            if best != start:
                break
        return best


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--intents", type=Path, help="CLINC150's folder, for the two heads")
    arguments.add_argument("--cases", nargs="+", choices=CASES | VARIANTS, default=list(CASES))
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    arguments.add_argument("--results", type=Path, default=RESULTS)
    given = arguments.parse_args()
    given.results.parent.mkdir(parents=True, exist_ok=True)
    for name, method in product(given.cases, given.methods):
        if (CASES | VARIANTS)[name].inputs == "intents" and not given.intents:
            print(f"{name}, {method}: left out, as it needs --intents")
            continue
        comparison = Comparison(name, Folders(given.data, given.intents), given.results)
        settings = comparison.tune(method)
        for seed in given.seeds:
            comparison.score(method, settings, seed)


if __name__ == "__main__":
    main()
