"""Accuracy against time when some sites are ten times slower, on a simulated clock."""

import json
import logging
import tempfile
from itertools import accumulate
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from examples.launch import demonstrate, parse_config
from flwr_scaffold.testing import InProcessGrid

from .slow import client_app, server_app

APP, SLOW = Path(__file__).parent, 10


def curve(config: dict) -> tuple[list[float], list[float]]:
    """The time at which each round ended, and the test accuracy then."""
    sites = config["sites"]
    seconds = dict.fromkeys(range(sites - config["slow-sites"], sites), SLOW)
    with tempfile.TemporaryDirectory() as folder:
        config = config | {"delay": 0.0, "output": folder}
        InProcessGrid(client_app.app, sites, config, seconds=seconds).serve(server_app.app)
        lines = Path(folder, "history.jsonl").read_text().splitlines()
    metrics = [json.loads(line)["metrics"] for line in lines]
    durations = (row["scaffold/seconds"] for row in metrics if "scaffold/seconds" in row)
    accuracies = [row["accuracy"] for row in metrics if "accuracy" in row]
    return list(accumulate(durations, initial=0)), accuracies


def main() -> None:
    config = parse_config(APP, __doc__, without=["controls", "delay"])
    logging.getLogger("flwr").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    print("Training three times. A usual site takes 1 second, and a slow one 10...", flush=True)
    scaffold = curve(config | {"controls": True})
    end = scaffold[0][-1]
    waiting = {"controls": False, "quorum": 1.0, "rounds": max(int(end // SLOW), 1)}
    curves = {
        "SCAFFOLD with a quorum": scaffold,
        "FedAvg that waits": curve(config | waiting),
        "FedAvg with a quorum": curve(config | {"controls": False}),
    }
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    title = f"Digits over {config['sites']} sites, {config['slow-sites']} of them ten times slower"
    axes = figure.add_subplot(title=title, xlabel="Simulated seconds", ylabel="Test accuracy")
    for name, (times, accuracies) in curves.items():
        print(f"  {name:<24}{accuracies[-1]:.1%} after {times[-1]:.0f} s")
        axes.step(times, accuracies, where="post", label=f"{name}, {accuracies[-1]:.1%}")
    axes.set(xlim=(0, end * 1.01), ylim=(0.5, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    (folder := Path(config["output"])).mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "accuracy.png", dpi=120)
    print(f"The figure is in {folder / 'accuracy.png'}")


if __name__ == "__main__":
    demonstrate(main)
