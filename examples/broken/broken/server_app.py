"""A server that leaves broken sites out, or runs one of Flower's strategies to compare with."""

from collections.abc import Mapping
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp import strategy as flowers

from flwr_scaffold.serverapp import Scaffold

from . import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    run(grid, context.run_config)


def run(grid: Grid, config: Mapping[str, Any]) -> flowers.Result:
    torch.manual_seed(config["seed"])
    model, test = task.make_model(), task.load(config["seed"], "test")

    def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        return MetricRecord({"accuracy": task.accuracy(model, test)})

    initial = ArrayRecord(model.state_dict())
    return strategy_of(config).start(grid, initial, config["rounds"], evaluate_fn=evaluate)


def strategy_of(config: Mapping[str, Any]) -> flowers.Strategy:
    options = {"min_available_nodes": config["sites"], "fraction_evaluate": 0.0}
    if config["strategy"] == "Scaffold":
        limit, folder = config["outlier-limit"] or None, config["output"] or None
        return Scaffold(outlier_limit=limit, state_dir=folder, **options)
    if config["strategy"] == "MultiKrum":
        options["num_malicious_nodes"] = config["broken-sites"]
        options["num_nodes_to_select"] = config["sites"] - config["broken-sites"]
    return getattr(flowers, config["strategy"])(**options)
