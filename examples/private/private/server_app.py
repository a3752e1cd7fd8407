"""A server that stops when any site has spent its privacy budget."""

import json
import tempfile
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp

from flwr_scaffold.serverapp import Scaffold

from . import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    folder = Path(config["output"] or tempfile.mkdtemp(), "server")
    torch.manual_seed(0)
    model, (images, labels) = task.make_model(), task.load().tensors
    strategy = Scaffold(
        controls=config["controls"],
        average=True,
        state_dir=folder,
        min_available_nodes=config["sites"],
        fraction_evaluate=0.0,
    )

    def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord:
        """It is also called before the first round, so a run that is resumed stops too."""
        if any(site["next-epsilon"] > config["budget"] for site in latest(folder).values()):
            strategy.stop()
        model.load_state_dict(arrays.to_torch_state_dict())
        return MetricRecord(
            {"accuracy": (model(images).argmax(1) == labels).double().mean().item()}
        )

    strategy.start(grid, ArrayRecord(model.state_dict()), config["rounds"], evaluate_fn=evaluate)
    for site, metrics in latest(folder).items():
        print(f"Site {site} has spent ε = {metrics['epsilon']:.2f} of {config['budget']:g}.")


def latest(folder: Path) -> dict[str, dict[str, float]]:
    """Each site's last training metrics, from the run's history."""
    lines = map(json.loads, (folder / "history.jsonl").read_text(encoding="utf-8").splitlines())
    training = (line["sites"] for line in lines if line["kind"] == "train")
    return {site: metrics for sites in training for site, metrics in sites.items()}
