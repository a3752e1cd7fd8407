"""Linear models: SCAFFOLD beside FedAvg and FedAvgM, and the rounds that momentum saves."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp

from examples.client.digits import client_app, task
from flwr_scaffold import ScaffoldStrategy
from flwr_scaffold.testing import InProcessGrid

from . import hospitals, momentum
from .sites import quiet

METHODS: dict[str, dict[str, Any]] = {
    "SCAFFOLD": {},
    "SCAFFOLD, 4 bits": {"bits": 4},
    "SCAFFOLD, auto momentum": {"server_momentum": "auto"},
    "FedAvg": {"controls": False},
    "FedAvgM": {"controls": False, "server_momentum": 0.7},
}
PARTS = "methods", "momentum"


def on_digits(options: dict[str, Any]) -> float:
    """The test accuracy of examples/client."""
    config = {"sites": 20, "skew": 1.0, "seed": 0, "learning-rate": 0.3}
    model, (images, labels) = task.make_model(0), task.load_data(0)[1].tensors
    models: list[NDArrays] = []
    strategy = ScaffoldStrategy(
        initial_parameters=ndarrays_to_parameters(task.get_weights(model)),
        fraction_fit=0.25,
        fraction_evaluate=0.0,
        evaluate_fn=lambda _, arrays, __: models.append(arrays),
        seed=0,
        **options,
    )
    parts = ServerAppComponents(strategy=strategy, config=ServerConfig(40))
    InProcessGrid(client_app.app, 20, config).serve(ServerApp(server_fn=lambda _: parts))
    task.set_weights(model, models[-1])
    return float(torch.mean((model(images).argmax(1) == labels).double()))


def on_hospitals(folder: Path, options: dict[str, Any]) -> float:
    """The relative distance to the pooled fit, with an L2 penalty."""
    study, decay = hospitals.load(folder, indicators=False), 0.01
    result = study.task(steps=50, rate=0.1, decay=decay).run(60, init="gradient", **options)
    coefficients, (pooled, _) = result.arrays.to_numpy_ndarrays()[0], study.pooled_fit(decay)
    return float(np.linalg.norm(coefficients - pooled) / np.linalg.norm(pooled))


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--hospitals", type=Path, help="the folder of their four files")
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments.add_argument("--quadratics", type=int, default=10, help="how many to draw")
    given = arguments.parse_args()
    folder = given.hospitals
    quiet()
    if "methods" in given.parts:
        for name, options in METHODS.items():
            distance = f", hospitals {on_hospitals(folder, options):.2g}" if folder else ""
            print(f"{name}: digits {on_digits(options):.1%}{distance}", flush=True)
    if "momentum" in given.parts:
        momentum.report("No momentum", folder, given.quadratics)
        momentum.report("Auto momentum", folder, given.quadratics, server_momentum="auto")


if __name__ == "__main__":
    main()
