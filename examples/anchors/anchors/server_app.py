"""Trains with several values of K in turn, and collects the sites' audits after each round."""

import json
from pathlib import Path

import numpy as np
from flwr.app import Context
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp

from flwr_scaffold import ScaffoldStrategy


def server_fn(context: Context):
    config, audits = context.run_config, []
    if not (folder := Path(config["output"])).is_absolute():
        raise ValueError("Set output to an absolute path: the sites keep their anchors there.")
    folder.mkdir(parents=True, exist_ok=True)
    # Each K comes up throughout the run, because σ² falls as the model learns.
    steps = [int(count) for count in config["steps"].split(",")] * config["rounds-per-setting"]

    def collect(replies):
        audits.extend(dict(audit) for _, audit in replies)
        (folder / "audits.json").write_text(json.dumps(audits))
        return {"L5 error": strategy.check_control()}

    model = [np.zeros((10, 64), np.float32), np.zeros(10, np.float32)]
    strategy = ScaffoldStrategy(
        initial_parameters=ndarrays_to_parameters(model),
        on_fit_config_fn=lambda number: {"round": number, "steps": steps[number - 1]},
        evaluate_metrics_aggregation_fn=collect,
        min_available_clients=config["sites"],
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(len(steps)))


app = ServerApp(server_fn=server_fn)
