"""Fit a calibration curve across devices that have NumPy and no torch. Running again resumes."""

from pathlib import Path

from examples.launch import Flower, demonstrate, parse_config, show

APP = Path(__file__).parent


def main() -> None:
    config = parse_config(APP, __doc__)
    config["output"] = str(
        Path(config["output"]) / ("scaffold" if config["controls"] else "fedavg")
    )
    with Flower() as flower:
        print(f"Starting {config['sites']} simulated devices...", flush=True)
        flower.run(APP, config, config["sites"], show(r"^round \d*[05]:|Resuming"))
    print(f"The results are in {config['output']}")


if __name__ == "__main__":
    demonstrate(main)
