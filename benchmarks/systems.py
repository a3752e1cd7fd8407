"""Sites whose systems differ: slow ones, ones that are not always there, and uneven steps.

Given several learning rates, each method takes its best on seed 0. Each run adds a line to a file,
and `--summary` prints the table. Time is simulated.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import nn

from examples.client.digits import task as digits
from examples.fashion.fashion import data
from flwr_scaffold import ScaffoldError
from flwr_scaffold.clientapp import ScaffoldMod
from flwr_scaffold.testing import InProcessGrid

from .images import Data, accuracy, classification, halved, neighbours, parser
from .networks import small
from .sites import Task

SLOW, STEPS = 10, 20  # a slow site's time for a round of so many steps; a usual site takes 1
CHECKS = 0.25, 0.5, 1.0  # shares of a case's length at which the table gives the accuracy
RESULTS = Path("results/systems.jsonl")


@dataclass(frozen=True)
class Case:
    """A federation. Its odd sites are those with the highest labels."""

    model: str  # "digits" or "network"
    sites: int
    cohort: int
    odd: int  # how many sites are odd, and in what way
    kind: str  # "slow", "night", "seldom", "fewer steps" or "broken"
    length: int  # in units of time
    quorum: float = 1.0
    warm_start: bool = False  # under `correct_drift`, in place of the mod


CASES = {
    "digits": Case("digits", 20, 20, 5, "slow", 160, quorum=0.75),
    "digits-warm": Case("digits", 20, 20, 5, "slow", 160, quorum=0.75, warm_start=True),
    "slow-100": Case("network", 100, 10, 30, "slow", 100, quorum=0.7),
    "slow-10": Case("network", 10, 10, 3, "slow", 100, quorum=0.7),
    "night": Case("network", 100, 10, 50, "night", 48),
    "seldom": Case("network", 100, 10, 30, "seldom", 48),
    "fewer-steps": Case("network", 100, 10, 30, "fewer steps", 48),
    "digits-fewer-steps": Case("digits", 20, 20, 5, "fewer steps", 40),
}
METHODS = "fedavg", "fedavg-drops", "fedavg-quorum", "scaffold", "scaffold-quorum"


def make_task(case: Case, rate: float, seed: int, folder: str) -> tuple[Task, Data]:
    """The task, with its sites in the order of their mean label, and the test set."""
    if case.model == "digits":
        training, test = (split.tensors for split in digits.load_data(seed))
        shares = np.array_split(np.argsort(training[1].numpy(), kind="stable"), case.sites)
        network, batch_size = partial(nn.Linear, 64, 10), 16
    else:
        training, test = halved(data.load(folder, "train")), halved(data.load(folder, "test"))
        labels = training[1].numpy()
        shares = neighbours(labels) if case.sites == 10 else data.shards(labels, case.sites, seed)
        shares.sort(key=lambda rows: labels[rows].mean())
        network, batch_size = small, 32
    optimizer = partial(torch.optim.SGD, lr=rate)
    options = {"steps": STEPS, "batch_size": batch_size, "replacement": True, "seed": seed}
    task = classification(network, training, shares, optimizer, **options)
    if case.kind != "fewer steps":
        return task, test

    def losses(site: int) -> Iterator[torch.Tensor]:
        return islice(task.losses(site), STEPS // SLOW if is_odd(case, site) else STEPS)

    return replace(task, losses=losses), test


def is_odd(case: Case, site: int) -> bool:
    return site >= case.sites - case.odd


def is_there(case: Case, site: int, next_round: int, random: np.random.Generator) -> bool:
    """Day and night last 8 rounds each. A site that is seldom there is so in one round of five."""
    if case.kind == "night":
        return is_odd(case, site) == bool((next_round - 1) // 8 % 2)
    return case.kind != "seldom" or not is_odd(case, site) or random.random() < 0.2


def run(name: str, method: str, rate: float, seed: int, folder: str) -> dict[str, Any]:
    case, random = CASES[name], np.random.default_rng(seed)
    task, test = make_task(case, rate, seed, folder)
    seconds = [SLOW if case.kind == "slow" and is_odd(case, k) else 1 for k in range(case.sites)]
    app = task.app_with_init() if case.warm_start else task.app(ScaffoldMod(anchors="off"))
    grid = InProcessGrid(app, case.sites, seconds=seconds)
    away: dict[int, Any] = {}
    models: dict[float, ArrayRecord] = {}  # by the time at which the server had each

    def after_round(number: int, arrays: ArrayRecord) -> bool:
        models[grid.clock.now()] = arrays
        for site in range(case.sites):
            if not is_there(case, site, number + 1, random):
                away[site] = away.get(site) or grid.disconnect(site)
            elif site in away:
                grid.reconnect(away.pop(site))
        return grid.clock.now() >= case.length

    options = {"controls": "scaffold" in method, "average": True, "min_train_nodes": case.cohort}
    options |= {"quorum": case.quorum} if "quorum" in method else {}
    timeout = 1 if "drops" in method else 1000
    with suppress(ScaffoldError):  # a run that diverges keeps its last model
        task.run(10**6, after_round, grid, timeout=timeout, fraction_train=1e-9, **options)

    def accuracy_at(time: float) -> float:
        return accuracy(task.model, models[max(k for k in models if k <= time)], test)

    line = {"case": name, "method": method, "rate": rate, "seed": seed}
    line["accuracy"] = [accuracy_at(share * case.length) for share in CHECKS]
    if case.model == "digits":
        line["time to 90%"] = next((time for time in models if accuracy_at(time) >= 0.9), None)
    return line


def summarise(results: Path) -> None:
    """The means over the seeds. Seed 0 is for choosing the learning rate."""
    groups = defaultdict(list)
    for line in map(json.loads, results.read_text().splitlines()):
        if line["seed"]:
            groups[line["case"], line["method"], line["rate"]].append(line)
    for (name, method, rate), lines in sorted(groups.items()):
        scores = 100 * np.array([line["accuracy"] for line in lines])
        text = f"{name}, {method} at {rate}: {scores.mean(0).round(1)}"
        text += f", last by seed {scores[:, -1].round(1)}"
        if "time to 90%" in lines[0]:
            text += f", 90% at {[line['time to 90%'] for line in lines]}"
        print(text)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=[])
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments.add_argument("--rates", nargs="+", type=float, default=[0.2], help="learning rates")
    arguments.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    arguments.add_argument("--results", type=Path, default=RESULTS)
    arguments.add_argument("--summary", action="store_true")
    given = arguments.parse_args()
    given.results.parent.mkdir(parents=True, exist_ok=True)

    def final_accuracy(name: str, method: str, rate: float, seed: int = 0) -> float:
        line = run(name, method, rate, seed, given.data)
        print(line, flush=True)
        with given.results.open("a") as file:
            file.write(json.dumps(line) + "\n")
        return line["accuracy"][-1]

    for name, method in product(given.cases, given.methods):
        if CASES[name].kind == "slow" or method in ("fedavg", "scaffold"):
            best = given.rates[0]
            if len(given.rates) > 1:
                best = max(given.rates, key=partial(final_accuracy, name, method))
            for seed in given.seeds:
                final_accuracy(name, method, best, seed)
    if given.summary:
        summarise(given.results)


if __name__ == "__main__":
    main()
