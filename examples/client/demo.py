"""Fit a logistic regression to the digits with ScaffoldClient, and compare it with FedAvg."""

from pathlib import Path

from examples.comparison import compare
from examples.launch import demonstrate, parse_config

APP = Path(__file__).parent


def main() -> None:
    config = parse_config(APP, __doc__, without=["strategy"])
    runs = {name: (APP, config | {"strategy": name.lower()}) for name in ("SCAFFOLD", "FedAvg")}
    title = f"Digits over {config['sites']} sites, {config['skew']:.0%} sorted by label"
    compare(runs, title, Path(config["output"]))


if __name__ == "__main__":
    demonstrate(main)
