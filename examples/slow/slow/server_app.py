"""A server that waits for a quorum of its sites."""

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp

from flwr_scaffold.serverapp import Scaffold

from . import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    torch.manual_seed(config["seed"])
    model, test = task.make_model(), task.load(config["seed"], "test")

    def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        return MetricRecord({"accuracy": task.accuracy(model, test)})

    strategy = Scaffold(
        quorum=config["quorum"],
        controls=config["controls"],
        average=True,
        min_available_nodes=config["sites"],
        fraction_evaluate=0.0,
        state_dir=config["output"] or None,
    )
    strategy.start(grid, ArrayRecord(model.state_dict()), config["rounds"], evaluate_fn=evaluate)
