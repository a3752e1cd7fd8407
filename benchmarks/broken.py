"""A tenth of the sites are broken: ours with and without `outlier_limit`, beside Flower's own.

Each run adds a line to a file, and `--summary` prints the table. Every method is scored on the
running average of its models, which is the one server option that Flower's strategies can take.
"""

import json
import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flowers

from flwr_scaffold import ScaffoldError
from flwr_scaffold.clientapp import ScaffoldMod
from flwr_scaffold.serverapp import Scaffold
from flwr_scaffold.testing import InProcessGrid

from .images import accuracy, parser
from .sites import RunningAverage, Task
from .systems import Case, make_task

Weights = dict[str, torch.Tensor]

CASES = {  # each with its learning rate under SGD, and under Adam
    "digits": (Case("digits", 20, 10, 2, "broken", 40), 0.3, 0.01),
    "device": (Case("network", 100, 10, 10, "broken", 60), 0.2, 0.003),
}
FLOWERS: dict[str, Callable[..., flowers.Strategy]] = {
    "FedAvg": flowers.FedAvg,
    "FedMedian": flowers.FedMedian,
    "FedTrimmedAvg": lambda **given: flowers.FedTrimmedAvg(beta=0.2, **given),
    "MultiKrum": lambda **given: flowers.MultiKrum(
        num_malicious_nodes=2, num_nodes_to_select=8, **given
    ),
}
OURS: dict[str, dict[str, Any]] = {
    "fedavg-limit": {"controls": False, "outlier_limit": 5},
    "scaffold": {},
    "scaffold-limit": {"outlier_limit": 5},
}
METHODS = *FLOWERS, *OURS
ACCIDENTS = "none", "step", "loss", "features", "random"
FAULTS = *ACCIDENTS, "labels", "reversed", "push"
RESULTS = Path("results/broken.jsonl")


class BrokenSites:
    """A FedAvg handler in which the sites of one set have a fault."""

    def __init__(self, task: Task, fault: str, sites: set[int], adam_rate: float) -> None:
        self._task, self._fault, self._sites, self._adam_rate = task, fault, sites, adam_rate
        self._push = {name: torch.randn_like(x) for name, x in task.model.state_dict().items()}

    def __call__(
        self, message: Message, context: Context, sound: Callable[..., Message]
    ) -> Message:
        """A mod, which lets a broken site train in place of the sound handler."""
        if context.node_config["partition-id"] not in self._sites:
            return sound(message, context)
        task, fault, model = self._task, self._fault, self._task.model
        start = message.content.array_records["arrays"].to_torch_state_dict()
        optimizer, losses = task.optimizer, task.losses
        hooks = []
        if fault == "step":
            task.optimizer = lambda weights: _hastened(optimizer(weights))
        elif fault == "loss":
            task.optimizer = lambda weights: torch.optim.Adam(weights, self._adam_rate)
            task.losses = lambda site: (100 * loss for loss in losses(site))
        elif fault == "features":  # raw pixels, from 0 to 255
            hooks.append(model.register_forward_pre_hook(lambda _, inputs: 255 * inputs[0]))
        elif fault == "labels":  # to the loss, this is label 9 − y
            hooks.append(model.register_forward_hook(lambda *call: call[2].flip(1)))
        reply = sound(message, context)
        task.optimizer, task.losses = optimizer, losses
        for hook in hooks:
            hook.remove()
        reply.content["arrays"] = ArrayRecord(self._returned(start, model.state_dict()))
        return reply

    def _returned(self, start: Weights, end: Weights) -> Weights:
        if self._fault == "random":
            return {name: torch.randn_like(x) for name, x in start.items()}
        if self._fault == "reversed":
            return {name: x - (end[name] - x) for name, x in start.items()}
        if self._fault == "push":  # always the same way, and three times as far as it trained
            scale = (
                3 * _norm({name: end[name] - x for name, x in start.items()}) / _norm(self._push)
            )
            return {name: x + scale * self._push[name] for name, x in start.items()}
        return end


def _hastened(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    optimizer.param_groups[0]["lr"] *= 100
    return optimizer


def _norm(weights: Weights) -> float:
    return float(torch.cat([tensor.ravel() for tensor in weights.values()]).norm())


def run(name: str, method: str, fault: str, seed: int, folder: str) -> float:
    """The test accuracy at the end. A run that stops at NaN keeps its last model."""
    case, rate, adam_rate = CASES[name]
    task, test = make_task(case, rate, seed, folder)
    sites = np.random.default_rng(seed).choice(case.sites, case.odd, replace=False)
    broken = BrokenSites(task, fault, set(sites.tolist()), adam_rate)
    options: dict[str, Any] = {"fraction_train": case.cohort / case.sites, "fraction_evaluate": 0.0}
    if method in FLOWERS:
        app: ClientApp = task.app(broken)
        strategy = FLOWERS[method](**options)
        random.seed(seed)  # Flower samples with it
    else:
        app = task.app(ScaffoldMod(anchors="off"), broken)
        strategy = Scaffold(average=True, seed=seed, **options, **OURS[method])
    initial = latest = ArrayRecord(task.model.state_dict())
    average = RunningAverage()

    def keep(number: int, arrays: ArrayRecord) -> None:
        nonlocal latest
        latest = arrays
        average.add(number, arrays)

    with suppress(ScaffoldError):
        strategy.start(InProcessGrid(app, case.sites), initial, case.length, evaluate_fn=keep)
    return accuracy(task.model, average.arrays if method in FLOWERS else latest, test)


def summarise(results: Path) -> None:
    """For each case, the mean accuracy over the seeds, by method and fault."""
    scores = defaultdict(list)
    for line in map(json.loads, results.read_text().splitlines()):
        scores[line["case"], line["method"], line["fault"]].append(100 * line["accuracy"])
    for name in CASES:
        print(f"\n{name:<16}", *(f"{fault:>9}" for fault in FAULTS))
        for method in METHODS:
            means = [np.mean(scores[name, method, fault] or np.nan) for fault in FAULTS]
            print(f"{method:<16}", *(f"{mean:9.1f}" for mean in means))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=[])
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    arguments.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    arguments.add_argument("--results", type=Path, default=RESULTS)
    arguments.add_argument("--summary", action="store_true")
    given = arguments.parse_args()
    given.results.parent.mkdir(parents=True, exist_ok=True)
    for name, seed, fault, method in product(given.cases, given.seeds, given.faults, given.methods):
        line = {"case": name, "method": method, "fault": fault, "seed": seed}
        line["accuracy"] = run(name, method, fault, seed, given.data)
        print(line, flush=True)
        with given.results.open("a") as file:
            file.write(json.dumps(line) + "\n")
    if given.summary:
        summarise(given.results)


if __name__ == "__main__":
    main()
