import time
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from safetensors.torch import save_file

from flwr_scaffold.serverapp import Scaffold

from . import data
from .task import accuracy, make_model

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, started = context.run_config, time.monotonic()
    torch.manual_seed(config["seed"])
    model, test = make_model(), data.load(config["data"], "test")
    folder = config["output"] and Path(config["output"]) / config["strategy"]

    def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        score = accuracy(model, *test)
        print(f"round {number}: accuracy {score:.1%} at {time.monotonic() - started:.2f} s")
        return MetricRecord({"accuracy": score})

    if config["strategy"] not in ("scaffold", "fedavg"):
        raise ValueError(f'strategy must be "scaffold" or "fedavg", not {config["strategy"]!r}.')
    strategy = Scaffold(
        controls=config["strategy"] == "scaffold",
        seed=config["seed"],
        state_dir=folder or None,
        fraction_train=config["sites-per-round"] / config["sites"],
        min_train_nodes=config["sites-per-round"],
        min_available_nodes=config["sites"],
        fraction_evaluate=0.0,
    )
    initial = ArrayRecord(model.state_dict())
    result = strategy.start(grid, initial, config["rounds"], evaluate_fn=evaluate)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(result.arrays.to_torch_state_dict(), folder / "model.safetensors")
