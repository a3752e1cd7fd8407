"""The time of a whole `flwr run` round on examples/fashion, over that without controls."""

import re
import statistics
from itertools import pairwise
from pathlib import Path

from examples.launch import Flower

from .images import parser

APP = Path(__file__).parents[1] / "examples" / "fashion"


def round_times(log):
    """Seconds for each round but the first, which holds the start of Ray and the enrolment."""
    stamps = re.findall(r"^round \d+.* at ([\d.]+) s", log, re.MULTILINE)
    return [later - earlier for earlier, later in pairwise(map(float, stamps[1:]))]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0])
    given, times = arguments.parse_args(), {"fedavg": [], "scaffold": []}
    with Flower() as flower:
        for seed in given.seeds:
            for strategy, seconds in times.items():
                config = {"strategy": strategy, "rounds": 7, "data": given.data}
                seconds += round_times(flower.run(APP, {**config, "seed": seed}, 40))
    medians = {strategy: statistics.median(seconds) for strategy, seconds in times.items()}
    for strategy, seconds in medians.items():
        print(f"{strategy:9}{seconds:.2f} s a round, {seconds / medians['fedavg']:.2f}× FedAvg's")


if __name__ == "__main__":
    main()
