"""Train a small network on the digits with SCAFFOLD and with Flower's FedAvg, and compare them."""

import shutil
import tempfile
from pathlib import Path

from examples.comparison import compare
from examples.launch import demonstrate, parse_config

APP = Path(__file__).parent
# The README's change with its imports, and what a FedAvg app has in its place.
TO_FEDAVG = {
    "from flwr_scaffold import ScaffoldMod": "",
    "from flwr_scaffold import Scaffold": "from flwr.serverapp.strategy import FedAvg",
    "ClientApp(mods=[ScaffoldMod()])": "ClientApp()",
    "strategy = Scaffold(": "strategy = FedAvg(",
}


def copy_as_fedavg(folder: Path) -> Path:
    """A copy of the app with the README's change undone, so that nothing else differs."""
    app = shutil.copytree(APP, folder / "fedavg")
    for path in app.glob("quickstart/*_app.py"):
        source = path.read_text(encoding="utf-8")
        for scaffold, fedavg in TO_FEDAVG.items():
            source = source.replace(scaffold, fedavg)
        path.write_text(source, encoding="utf-8")
    return app


def main() -> None:
    config = parse_config(APP, __doc__)
    title = f"A small network on the digits, sorted by label over {config['sites']} sites"
    with tempfile.TemporaryDirectory() as folder:
        runs = {"SCAFFOLD": (APP, config), "FedAvg": (copy_as_fedavg(Path(folder)), config)}
        compare(runs, title, Path(config["output"]))


if __name__ == "__main__":
    demonstrate(main)
