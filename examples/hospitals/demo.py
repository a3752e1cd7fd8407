"""Train across four hospitals, each a real SuperNode, and compare with pooling their records."""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.linear_model import LogisticRegression

from examples.deployment import Deployment
from examples.hospitals.hospitals import records
from examples.hospitals.hospitals.server_app import TOLERANCE
from examples.launch import Flower, demonstrate, parse_config, show

APP = Path(__file__).parent
PROGRESS = show(r"Round \d+/|Resuming")


def node_config(hospital: str, deployment: Deployment, config: dict) -> dict:
    return {
        "site-id": hospital,
        "data-file": str(records.file_of(hospital, config["data"])),
        "state-dir": str(deployment.home / hospital),
        "secure": config["secure"],
    }


def start(deployment: Deployment, config: dict) -> dict:
    """Start the SuperLink and the four SuperNodes. Return the run config for them."""
    print("Starting the SuperLink and four SuperNodes...", flush=True)
    deployment.start_superlink()
    for hospital in records.HOSPITALS:
        deployment.start_supernode(hospital, node_config(hospital, deployment, config))
    return {**config, "data": "", "authenticated": True}


def deploy(config: dict) -> None:
    with Deployment() as deployment:
        deployment.run(APP, start(deployment, config), on_line=PROGRESS)


def pooled_fit(folder: str) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients and their standard errors on all records, which a real study cannot pool."""
    tables = [records.read(records.file_of(hospital, folder)) for hospital in records.HOSPITALS]
    features, labels = map(np.concatenate, zip(*tables, strict=True))
    model = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(features, labels)
    rows, variances = np.c_[features, np.ones(len(labels))], model.predict_proba(features).prod(1)
    covariance = np.linalg.inv(rows.T * variances @ rows)
    return np.append(model.coef_, model.intercept_), np.sqrt(covariance.diagonal())


def compare(folder: Path, pooled: np.ndarray, errors: np.ndarray) -> None:
    """Print the two fits side by side, and draw how the federated one got there."""
    rounds = [json.loads(line) for line in (folder / "rounds.jsonl").read_text().splitlines()]
    models = np.array([list(line["model"].values()) for line in rounds])
    distances = (np.abs(models - pooled) / errors).max(1)
    print(f"\n{'':10}{'federated':>12}{'pooled':>12}{'std. error':>12}")
    for name, *values in zip(records.TERMS, models[-1], pooled, errors, strict=True):
        print(f"{name:10}" + "".join(f"{value:12.5f}" for value in values))
    ending = "Converged" if rounds[-1]["gradient"] < TOLERANCE else "Not yet converged"
    summary = (
        f"{ending} after {rounds[-1]['round']} rounds, "
        f"within {distances[-1]:.2g} standard errors of the pooled fit"
    )
    print(summary)

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes, numbers = figure.subplots(), [line["round"] for line in rounds]
    axes.semilogy(numbers, distances, ".-", label="Distance to the pooled fit, in standard errors")
    gradients = [line["gradient"] for line in rounds]
    axes.semilogy(numbers, gradients, ".-", label="Pooled gradient, which the server can see")
    axes.axhline(TOLERANCE, color="C1", linestyle="--", label="Where the server stops")
    axes.set(title=summary, xlabel="Round", ylabel="Largest of the coefficients")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(folder / "convergence.png", dpi=120)


def main() -> None:
    simulate = "use the simulation engine, which is much quicker"
    config = parse_config(APP, __doc__, without=["authenticated"], simulate=simulate)
    folder = Path(config["output"])
    try:
        pooled, errors = pooled_fit(config["data"])
    except OSError as error:
        sys.exit(f"{error}\nName the folder with --data. {APP / 'README.md'} says where to get it.")
    except ValueError as error:
        sys.exit(str(error))
    if (folder / "state").exists():  # its sites are bound to keys that this script threw away
        sys.exit(f"{folder} holds an earlier run. Delete it, or name another --output.")

    if config.pop("simulate"):
        with Flower() as flower:
            flower.run(APP, config, len(records.HOSPITALS), PROGRESS)
    else:
        deploy(config)

    compare(folder, pooled, errors)
    print(f"The results are in {folder}")
    print("Data: Janosi, Steinbrunn, Pfisterer and Detrano (1988), Heart Disease, UCI, CC BY 4.0")


if __name__ == "__main__":
    demonstrate(main)
