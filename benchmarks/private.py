"""DP-SGD with Opacus at ten sites of two labels each: SCAFFOLD against FedAvg, by budget.

Each method takes the learning rate that is best on seed 0, at the middle budget.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizer
from torch import nn

from examples.fashion.fashion import data

from .images import accuracy, halved, neighbours, parser
from .networks import small
from .sites import Task

ROUNDS, STEPS, BATCH, DELTA, BUDGETS = 15, 20, 64, 1e-5, (1, 3, 8)
MODELS = {  # each with the learning rates to try
    "linear": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(196, 10)), (3, 10, 30)),
    "network": (small, (0.5, 1, 2, 4)),
}
METHODS = "fedavg", "scaffold"


def run(name: str, method: str, budget: float, rate: float, seed: int, folder: str) -> list[float]:
    """The test accuracy, and the mean share of the correction that the guard kept."""
    network, _ = MODELS[name]
    (images, labels), test = halved(data.load(folder, "train")), halved(data.load(folder, "test"))
    shares = [torch.as_tensor(rows) for rows in neighbours(labels.numpy())]
    chance = BATCH / len(shares[0])
    noise = get_noise_multiplier(
        target_epsilon=budget, target_delta=DELTA, sample_rate=chance, steps=ROUNDS * STEPS
    )
    torch.manual_seed(seed)
    model = GradSampleModule(network())

    def losses(site: int) -> Iterator[torch.Tensor]:
        for _ in range(STEPS):
            rows = shares[site][torch.rand(len(shares[site])) < chance]
            yield nn.functional.cross_entropy(model(images[rows]), labels[rows])

    def optimizer(weights: Iterable[nn.Parameter]) -> DPOptimizer:
        settings = {"noise_multiplier": noise, "max_grad_norm": 1.0, "expected_batch_size": BATCH}
        return DPOptimizer(torch.optim.SGD(weights, rate), **settings)

    sizes = list(map(len, shares))
    task = Task(model=model, sizes=sizes, losses=losses, optimizer=optimizer, seed=seed)
    result = task.run(ROUNDS, controls=method == "scaffold", average=True)
    rounds = list(result.train_metrics_clientapp.values())[1:]
    kept = np.mean([metrics.get("scaffold/correction-kept", np.nan) for metrics in rounds])
    return [100 * accuracy(model, result.arrays, test), 100 * kept]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments.add_argument("--budgets", nargs="+", type=float, default=BUDGETS)
    arguments.add_argument("--rate", type=float, help="a learning rate, in place of the search")
    given = arguments.parse_args()
    for name, method in product(given.models, given.methods):
        trial = partial(run, name, method, folder=given.data)
        if not (rate := given.rate):
            tried = {rate: trial(BUDGETS[1], rate, 0)[0] for rate in MODELS[name][1]}
            rate = max(tried, key=tried.__getitem__)
            print(f"{name}, {method}, seed 0 by learning rate: {tried}", flush=True)
        for budget in given.budgets:
            scores, kept = np.transpose([trial(budget, rate, seed) for seed in (1, 2, 3)])
            seeds = f"{scores.mean():.1f} {scores.round(1)}, kept {kept.mean():.0f}%"
            print(f"{name}, {method} at {rate}, ε = {budget}: {seeds}", flush=True)


if __name__ == "__main__":
    main()
