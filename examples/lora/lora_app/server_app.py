from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from flwr_scaffold.serverapp import Scaffold

from .task import adapters, load, load_adapters

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context):
    config = context.run_config
    model, _ = load(config["model"])
    result = Scaffold(controls=config["controls"]).start(grid, adapters(model), config["rounds"])
    if config["output"]:
        load_adapters(model, result.arrays)
        model.save_pretrained(config["output"], save_embedding_layers=False)
