"""Train with DP-SGD until a site has spent its privacy budget. Running again resumes."""

from pathlib import Path

from examples.launch import Flower, demonstrate, parse_config, show

APP = Path(__file__).parent


def main() -> None:
    config = parse_config(APP, __doc__)
    folder = Path(config["output"], "scaffold" if config["controls"] else "fedavg")
    with Flower() as flower:
        print(f"Starting {config['sites']} simulated sites...", flush=True)
        lines = show(r"Round \d+, central|Resuming|has spent")
        flower.run(APP, config | {"output": str(folder)}, config["sites"], lines)
    print(f"For more: .venv/bin/flwr-scaffold report {folder / 'server'} --lower epsilon")


if __name__ == "__main__":
    demonstrate(main)
