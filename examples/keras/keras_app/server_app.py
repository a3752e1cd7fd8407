"""A server for the Keras sites. It needs nothing of Keras but the first weights."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from flwr_scaffold.serverapp import Scaffold

from .task import load_model

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    strategy = Scaffold(
        controls=config["controls"],
        min_available_nodes=config["sites"],
        state_dir=config["output"] or None,
    )
    weights = load_model(config["learning-rate"]).get_weights()
    strategy.start(grid, ArrayRecord(weights), config["rounds"])
