"""The paper's Figure 3: two sites, f_1 = x² + Gx and f_2 = −Gx, whose mean is x²/2."""

import sys

from matplotlib.figure import Figure

from .sites import quadratics, quiet

ROUNDS = 120


def losses(method: str, gap: float, steps: int) -> list[float]:
    task, points = quadratics([2, 0], [gap, -gap], start=1.0, steps=steps, lr=0.1), []
    options = {"init": "zeros"} if method == "SCAFFOLD" else {"controls": False}
    task.run(ROUNDS, lambda _, arrays: points.append(arrays["x"].numpy().item()), **options)
    return [x**2 / 2 for x in points]


def main(output: str = "figure3.png") -> None:
    quiet()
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
