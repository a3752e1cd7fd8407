"""Train a Keras network on the digits. KERAS_BACKEND picks the back end. Running again resumes."""

from pathlib import Path

from examples.launch import Flower, demonstrate, parse_config, show

APP = Path(__file__).parent


def main() -> None:
    config = parse_config(APP, __doc__)
    folder = Path(config["output"]) / ("scaffold" if config["controls"] else "fedavg")
    with Flower() as flower:
        print(f"Starting {config['sites']} simulated sites...", flush=True)
        progress = show(r"federated evaluation|Resuming")
        flower.run(APP, config | {"output": str(folder)}, config["sites"], progress)
    print(f"For each site's results: flwr-scaffold report {folder}")


if __name__ == "__main__":
    demonstrate(main)
