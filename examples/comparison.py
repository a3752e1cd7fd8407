"""Run apps one after the other, and draw their test accuracy by round."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from examples.launch import Flower, show

Run = tuple[Path, dict[str, Any]]  # an app, and its run config


def compare(runs: dict[str, Run], title: str, folder: Path) -> None:
    """Each app gets a folder of its own as `output`, and saves accuracy.json there."""
    curves = {}
    with Flower() as flower:
        for name, (app, config) in runs.items():
            print(f"Starting {name} on {config['sites']} simulated sites...", flush=True)
            output, progress = folder / name.lower(), show(r"^round \d*[05]/", f"  {name} ")
            flower.run(app, config | {"output": str(output)}, config["sites"], progress)
            curves[name] = json.loads((output / "accuracy.json").read_text())

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="Round", ylabel="Test accuracy", ylim=(0, 1))
    print("\nTest accuracy after the last round")
    for name, curve in curves.items():
        print(f"  {name:<9}{curve[-1]:.1%}")
        axes.plot(curve, label=f"{name}, {curve[-1]:.1%}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(folder / "accuracy.png", dpi=120)
    print(f"The models and accuracy.png are in {folder}")
