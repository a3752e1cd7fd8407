"""Train across four hospitals, each a real SuperNode, and compare with pooling their records."""

import json
import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from examples.deployment import Deployment
from examples.hospitals.hospitals import records
from examples.launch import Flower, demonstrate, parse_config, show

APP = Path(__file__).parent
PROGRESS = show(r"\[ROUND|Resuming")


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


def pooled_fit(folder: str) -> np.ndarray:
    """The yardstick, which a real study could not compute."""
    tables = [records.read(records.file_of(hospital, folder)) for hospital in records.HOSPITALS]
    features, labels = map(np.concatenate, zip(*tables, strict=True))
    strength = 1 / (records.DECAY * len(labels))
    model = LogisticRegression(C=strength, fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    return model.fit(np.c_[features, np.ones(len(labels))], labels).coef_[0]


def main():
    simulate = "use the simulation engine, which is much quicker"
    config = parse_config(APP, __doc__, without=["authenticated"], simulate=simulate)
    folder = Path(config["output"])
    try:
        pooled = pooled_fit(config["data"])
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

    federated = json.loads((folder / "model.json").read_text())
    print(f"\n{'':9}{'federated':>10}{'pooled':>10}")
    for (name, ours), theirs in zip(federated.items(), pooled, strict=True):
        print(f"{name:9}{ours:10.4f}{theirs:10.4f}")
    distance = np.linalg.norm(list(federated.values()) - pooled) / np.linalg.norm(pooled)
    print(f"Relative distance to the pooled fit: {distance:.1e}\nThe results are in {folder}")
    print("Data: Janosi, Steinbrunn, Pfisterer and Detrano (1988), Heart Disease, UCI, CC BY 4.0")


if __name__ == "__main__":
    demonstrate(main)
