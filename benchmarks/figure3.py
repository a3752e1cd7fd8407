"""The paper's Figure 3: two sites, f_1 = x² + Gx and f_2 = −Gx, whose mean is x²/2."""

import logging
import sys
from dataclasses import dataclass

import torch
from matplotlib.figure import Figure
from torch.utils.data import DataLoader, TensorDataset

from tests.fedavg import fedavg
from tests.federation import train
from tests.problems import Point, Problem

ROUNDS = 120


@dataclass(kw_only=True)
class Pair(Problem):
    gap: float
    sites: int = 2
    rate: float = 0.1

    def model(self):
        return Point(value=1.0)

    def loader(self, site):
        coefficients = torch.tensor([[1, self.gap], [0, -self.gap]], dtype=torch.float64)
        return DataLoader(TensorDataset(*coefficients[site, :, None]))

    @staticmethod
    def loss(outputs, slope):
        curvature, x = outputs
        return (curvature * x**2 + slope * x).sum()


def losses(method, gap, steps):
    problem, points = Pair(gap=gap, steps=steps), []
    if method == "SCAFFOLD":
        run = train(
            "message", problem.federation("message"), problem.initial(), ROUNDS, init="zeros"
        )
        points = [model["x"] for model in run.models.values()]
    else:
        fedavg(problem, ROUNDS, evaluate_fn=lambda _, arrays: points.append(arrays["x"].numpy()))
    return [x.item() ** 2 / 2 for x in points]


def main(output="figure3.png"):
    logging.disable(logging.WARNING)
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    curves = {("SGD", 1): "k:", ("FedAvg", 2): "C1--", ("FedAvg", 10): "C1-"}
    curves |= {("SCAFFOLD", 2): "C0--", ("SCAFFOLD", 10): "C0-"}
    for axes, gap in zip(figure.subplots(1, 3, sharey=True), (1, 10, 100), strict=True):
        for (method, steps), style in curves.items():
            curve, name = losses(method, gap, steps), f"{method}, K = {steps}"
            axes.semilogy(curve, style, label=name)
            last_above = max(number for number, loss in enumerate(curve) if loss >= 1e-10)
            result = f"stalls at {curve[-1]:.3g}" if last_above == ROUNDS else last_above + 1
            print(f"G = {gap}, {name}: {result}")
        axes.set(title=f"G = {gap}", xlabel="Round", ylim=(1e-12, 1e4))
    figure.axes[0].set_ylabel("f(x)")
    figure.legend(handles=axes.lines, loc="outside right center")
    figure.savefig(output, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
