"""Accuracy by round when some sites are broken, beside Flower's robust strategies."""

import logging
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from examples.launch import demonstrate, parse_config
from flwr_scaffold.testing import InProcessGrid

from .broken import client_app, server_app

APP = Path(__file__).parent
RUNS = {
    "SCAFFOLD with outlier_limit": {"strategy": "Scaffold"},
    "SCAFFOLD without": {"strategy": "Scaffold", "outlier-limit": 0.0},
    **{name: {"strategy": name} for name in ("FedAvg", "FedMedian", "FedTrimmedAvg", "MultiKrum")},
}


def curve(config: dict) -> list[float]:
    """The test accuracy after each round."""
    config = config | {"output": ""}
    result = server_app.run(InProcessGrid(client_app.app, config["sites"], config), config)
    return [metrics["accuracy"] for metrics in result.evaluate_metrics_serverapp.values()]


def main() -> None:
    config = parse_config(APP, __doc__, without=["strategy"])
    logging.getLogger("flwr").setLevel(logging.ERROR)
    logging.getLogger("flwr.scaffold").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    figure = Figure(figsize=(8.4, 3.6), layout="constrained")
    title = f"Digits over {config['sites']} sites, {config['broken-sites']} with unscaled pixels"
    axes = figure.add_subplot(title=title, xlabel="Round", ylabel="Test accuracy")
    for name, changes in RUNS.items():
        accuracies = curve(config | changes)
        print(f"  {name:<30}{accuracies[-1]:.1%}", flush=True)
        style = "-" if changes["strategy"] == "Scaffold" else "--"
        axes.plot(accuracies, style, label=f"{name}, {accuracies[-1]:.1%}")
    axes.set(xlim=(0, config["rounds"]), ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    (folder := Path(config["output"])).mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "accuracy.png", dpi=120)
    print(f"The figure is in {folder / 'accuracy.png'}")


if __name__ == "__main__":
    demonstrate(main)
