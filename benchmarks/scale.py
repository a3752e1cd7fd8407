"""100 sites against 1,000, with 20 a round and a 1 MB model, on the real simulation engine."""

import re
import statistics
from pathlib import Path

from examples.launch import Flower

from .rounds import round_times

APP = Path(__file__).parent / "app"


def main():
    print(
        f"{'':26}{'sites':>6}{'s/round':>9}{'strategy MB':>13}{'process MB':>12}{'ledger MB':>11}"
    )
    for name in "SCAFFOLD", "FedAvg", "SCAFFOLD, sites on disk":
        for sites in 100, 1000:
            with Flower() as flower:
                config = {"size": 250_000, "sites": sites, "sites-per-round": 20, "rounds": 12}
                config["api"] = "fedavg" if name == "FedAvg" else "message"
                config["state-dir"] = str(flower.home / "state")
                config["site-dir"] = str(flower.home / "sites") if "disk" in name else ""
                log = flower.run(APP, config, sites)
                disk = sum(path.stat().st_size for path in flower.home.glob("state/**/*.*")) / 1e6
            held, resident = (
                int(size) / 1e6 for size in re.findall(r"memory: (\d+) (\d+)", log)[0]
            )
            seconds = statistics.median(round_times(log))
            print(
                f"{name:26}{sites:6}{seconds:9.2f}{held:13.1f}{resident:12.0f}{disk:11.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
