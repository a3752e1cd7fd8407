"""The digits of examples/quickstart, and the hospitals, beside FedAvg and FedAvgM."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp

from examples.hospitals.demo import pooled_fit
from examples.hospitals.hospitals import plain
from examples.quickstart.quickstart import client_app, task
from flwr_scaffold import ScaffoldStrategy
from flwr_scaffold.testing import InProcessGrid

from .sites import quiet

METHODS: dict[str, dict[str, Any]] = {
    "SCAFFOLD": {},
    "SCAFFOLD, 4 bits": {"bits": 4},
    "SCAFFOLD, auto momentum": {"server_momentum": "auto"},
    "FedAvg": {"controls": False},
    "FedAvgM": {"controls": False, "server_momentum": 0.7},
}


def train(
    app: ClientApp, sites: int, config: Any, start: NDArrays, rounds: int, **options: Any
) -> NDArrays:
    models: list[NDArrays] = []
    strategy = ScaffoldStrategy(
        initial_parameters=ndarrays_to_parameters(start),
        fraction_evaluate=0.0,
        evaluate_fn=lambda _, arrays, __: models.append(arrays),
        **options,
    )
    parts = ServerAppComponents(strategy=strategy, config=ServerConfig(rounds))
    InProcessGrid(app, sites, config).serve(ServerApp(server_fn=lambda _: parts))
    return models[-1]


def digits(seed: int, options: dict[str, Any]) -> float:
    config = {"sites": 20, "skew": 1.0, "seed": seed, "learning-rate": 0.3}
    model, (images, labels) = task.make_model(seed), task.load_data(seed)[1].tensors
    options = {"fraction_fit": 0.25, "seed": seed, **options}
    task.set_weights(
        model, train(client_app.app, 20, config, task.get_weights(model), 40, **options)
    )
    return float(torch.mean((model(images).argmax(1) == labels).double()))


def hospitals(folder: Path, options: dict[str, Any]) -> float:
    start, pooled = [np.zeros((1, 10)), np.zeros(1)], pooled_fit(str(folder))
    model = np.append(*train(plain.app, 4, {"data": str(folder)}, start, 60, **options))
    return float(np.linalg.norm(model - pooled) / np.linalg.norm(pooled))


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--hospitals", type=Path, help="the folder of their four files")
    folder = arguments.parse_args().hospitals
    quiet()
    for name, options in METHODS.items():
        distance = f", hospitals {hospitals(folder, options):.2g}" if folder else ""
        print(f"{name}: digits {digits(0, options):.1%}{distance}", flush=True)


if __name__ == "__main__":
    main()
