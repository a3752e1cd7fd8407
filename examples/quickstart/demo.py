"""Train on the digits with SCAFFOLD and with FedAvg, and compare them."""

import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from examples.launch import Flower, demonstrate, parse_config, show

APP = Path(__file__).parent
STRATEGIES = {"scaffold": "SCAFFOLD", "fedavg": "FedAvg"}


def main():
    config = parse_config(APP, __doc__, without=["strategy"])
    folder, curves = Path(config["output"]), {}
    with Flower() as flower:
        for strategy, name in STRATEGIES.items():
            print(f"Starting {name} on {config['sites']} simulated sites...", flush=True)
            progress = show(r"^round \d*[05]/", f"  {name} ")
            flower.run(APP, {**config, "strategy": strategy}, config["sites"], progress)
            curves[name] = json.loads((folder / f"{strategy}.json").read_text())

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    title = f"Digits over {config['sites']} sites, {config['skew']:.0%} sorted by label"
    axes = figure.add_subplot(title=title, xlabel="Round", ylabel="Test accuracy", ylim=(0, 1))
    print(f"\nTest accuracy after {config['rounds']} rounds")
    for name, curve in curves.items():
        print(f"  {name:<9}{curve[-1]:.1%}")
        axes.plot(curve, label=f"{name}, {curve[-1]:.1%}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(folder / "accuracy.png", dpi=120)
    print(f"The models and accuracy.png are in {folder}")


if __name__ == "__main__":
    demonstrate(main)
