"""The server, which imports no torch and sees no record."""

import json
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import Grid, ServerApp

from flwr_scaffold import ScaffoldStrategy
from flwr_scaffold.serverapp import Scaffold

from .records import COLUMNS, FEATURES, HOSPITALS

TIMEOUT = 600  # seconds

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    if not (folder := Path(config["output"])).is_absolute():
        raise ValueError("Set output to an absolute path: the checkpoint and the model go there.")
    options = {"state_dir": folder / "state", "bind_nodes": config["authenticated"]}

    def save(arrays: NDArrays) -> None:
        values = np.concatenate([array.ravel() for array in arrays]).tolist()
        weights = dict(zip([*COLUMNS[:FEATURES], "bias"], values, strict=True))
        (folder / "model.json").write_text(json.dumps(weights, indent=2))

    # A study of four hospitals waits for all four.
    if config["secure"]:
        Scaffold(secure_aggregation=True, min_available_nodes=len(HOSPITALS), **options).start(
            grid,
            ArrayRecord([np.zeros(FEATURES + 1)]),
            config["rounds"],
            TIMEOUT,
            evaluate_fn=lambda _, arrays: save(arrays.to_numpy_ndarrays()),
        )
        return
    strategy = ScaffoldStrategy(
        initial_parameters=ndarrays_to_parameters([np.zeros((1, FEATURES)), np.zeros(1)]),
        min_available_clients=len(HOSPITALS),
        fraction_evaluate=0.0,
        evaluate_fn=lambda _, arrays, __: save(arrays),
        **options,
    )
    parts = ServerAppComponents(strategy=strategy, config=ServerConfig(config["rounds"], TIMEOUT))
    ServerApp(server_fn=lambda _: parts)(grid, context)
