"""A round's time and traffic under secure aggregation, over the plain mode's."""

import time
from typing import Any

import torch

from .networks import small
from .sites import Task, quiet, traffic


def last_round(sites: int, **options: Any) -> tuple[float, float]:
    """Seconds for the server and all sites on one core, and bytes. The first sum is wider."""
    model, images, labels, stamps = small(), torch.rand(32, 1, 14, 14), torch.randint(10, (32,)), []
    task = Task(
        model=model,
        sizes=[600] * sites,
        losses=lambda _: (
            torch.nn.functional.cross_entropy(model(images), labels) for _ in range(20)
        ),
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1),
    )
    result = task.run(2, lambda *_: stamps.append(time.perf_counter()), **options)
    return stamps[-1] - stamps[-2], traffic(result)[-1]


def main() -> None:
    quiet()
    for sites in 4, 20:
        plain, secure = last_round(sites), last_round(sites, secure_aggregation=True)
        for unit, scale, cost, base in zip(("s", "MB"), (1, 1e6), secure, plain, strict=True):
            figures = f"{cost / scale:.2f} {unit} against {base / scale:.2f}"
            print(f"{sites} sites: {figures}, {cost / base:.1f}×")


if __name__ == "__main__":
    main()
