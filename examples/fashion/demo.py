"""Train a BatchNorm CNN on Fashion-MNIST. Running again resumes from the output folder."""

from pathlib import Path

from examples.launch import Flower, demonstrate, parse_config, show

APP = Path(__file__).parent


def main():
    config = parse_config(APP, __doc__)
    with Flower() as flower:
        print(f"Starting {config['sites']} simulated sites...", flush=True)
        flower.run(APP, config, config["sites"], show(r"^round |Resuming"))
    print(f"The results are in {Path(config['output']) / config['strategy']}")


if __name__ == "__main__":
    demonstrate(main)
