"""An ordinary server. The strategy is all that is new, and it takes FedAvg's arguments."""

import json
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from safetensors.torch import save_file

from flwr_scaffold import Scaffold

from .task import accuracy, make_model

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    torch.manual_seed(0)  # every run starts from the same model
    model, accuracies = make_model(), []

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        accuracies.append(accuracy(model))
        print(f"round {server_round}/{config['rounds']}: accuracy {accuracies[-1]:.1%}")
        return MetricRecord({"accuracy": accuracies[-1]})

    strategy = Scaffold(
        fraction_train=config["sites-per-round"] / config["sites"],
        fraction_evaluate=0.0,
        min_train_nodes=config["sites-per-round"],
        min_available_nodes=config["sites"],
    )
    initial = ArrayRecord(model.state_dict())
    result = strategy.start(grid, initial, config["rounds"], evaluate_fn=evaluate)

    if config["output"]:
        folder = Path(config["output"])
        folder.mkdir(parents=True, exist_ok=True)
        save_file(result.arrays.to_torch_state_dict(), folder / "model.safetensors")
        (folder / "accuracy.json").write_text(json.dumps(accuracies))
