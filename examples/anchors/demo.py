"""Audit the controls on the digits, and plot the measured residual against σ²/K."""

import json
import shutil
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from examples.launch import Flower, demonstrate, parse_config, show

APP = Path(__file__).parent


def main():
    config = parse_config(APP, __doc__)
    folder = Path(config["output"])
    with Flower() as flower:
        flower.run(APP, config, config["sites"], show(r"\[ROUND"))
    for run in folder.glob("sites/run-*"):
        shutil.rmtree(run)
    audits = json.loads((folder / "audits.json").read_text())
    steps = sorted({audit["steps"] for audit in audits})

    def average(name):
        return [mean(audit[name] for audit in audits if audit["steps"] == k) for k in steps]

    residuals, bounds = average("squared_residual"), average("noise_bound")
    print(f"\n{'K':>4}  mean ‖e‖²  mean σ²/K")
    for row in zip(steps, residuals, bounds, strict=True):
        print("{:4}  {:9.2e}  {:9.2e}".format(*row))
    for name, what in (
        ("mean_error", "mean draw (L1)"),
        ("displacement_gap", "displacement formula"),
    ):
        print(f"Largest distance from the {what}: {max(audit[name] for audit in audits):.1e}")

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="Local steps K", ylabel="‖e‖²")
    points = [audit["steps"] for audit in audits], [audit["squared_residual"] for audit in audits]
    axes.plot(*points, ".", alpha=0.25, color="C0", label="one audit")
    axes.plot(steps, residuals, "o-", color="C0", label="mean of the audits")
    axes.plot(steps, bounds, "--", color="C1", label="σ²/K, estimated")
    axes.set_xticks(steps, map(str, steps))
    axes.set_xticks([], minor=True)
    axes.set_title("A control's distance from the true mean gradient")
    axes.legend()
    figure.savefig(folder / "residual.png", dpi=120)
    print(f"The audits and residual.png are in {folder}")


if __name__ == "__main__":
    demonstrate(main)
