"""The server, which imports no torch and sees no record."""

import json
from pathlib import Path

import numpy as np
from flwr.app import Context
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp

from flwr_scaffold import ScaffoldStrategy

from .records import COLUMNS, FEATURES


def server_fn(context: Context):
    config = context.run_config
    if not (folder := Path(config["output"])).is_absolute():
        raise ValueError("Set output to an absolute path: the checkpoint and the model go there.")

    def save(server_round, arrays, _):
        weights = dict(zip([*COLUMNS[:FEATURES], "bias"], np.append(*arrays).tolist(), strict=True))
        (folder / "model.json").write_text(json.dumps(weights, indent=2))

    strategy = ScaffoldStrategy(
        initial_parameters=ndarrays_to_parameters([np.zeros((1, FEATURES)), np.zeros(1)]),
        min_available_clients=4,  # a study of four hospitals waits for all four
        fraction_evaluate=0.0,
        evaluate_fn=save,
        state_dir=folder / "state",
        bind_nodes=config["authenticated"],
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(config["rounds"], 600))


app = ServerApp(server_fn=server_fn)
