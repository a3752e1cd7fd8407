import gc
import sys
import time
import types
from pathlib import Path

import numpy as np
import psutil
from flwr.app import Array, ArrayRecord
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from flwr_scaffold import ScaffoldStrategy
from flwr_scaffold.serverapp import Scaffold

app = ServerApp()


@app.main()
def main(grid, context):
    config, started = context.run_config, time.monotonic()
    x, cohort = np.zeros(config["size"], np.float32), config["sites-per-round"]
    options = {
        "seed": 0,
        "state_dir": config["state-dir"] or None,
        "bind_nodes": config["bind-nodes"],
    }
    shared = {"fraction_evaluate": 0.0}

    def stamp(number, *_):
        print(f"round {number} at {time.monotonic() - started:.3f} s")
        if config["stop"] and Path(config["stop"]).exists():
            strategy.stop()

    if config["api"] == "numpy-client":
        strategy = ScaffoldStrategy(
            initial_parameters=ndarrays_to_parameters([x]),
            fraction_fit=cohort / config["sites"],
            min_available_clients=config["sites"],
            evaluate_fn=stamp,
            **options | shared,
        )
        components = ServerAppComponents(strategy=strategy, config=ServerConfig(config["rounds"]))
        ServerApp(server_fn=lambda _: components)(grid, context)
        return
    shared |= {"fraction_train": cohort / config["sites"], "min_available_nodes": config["sites"]}
    options["quorum"] = config["quorum"]
    strategy = FedAvg(**shared) if config["api"] == "fedavg" else Scaffold(**options | shared)
    arrays = ArrayRecord({"x": Array(x)})
    strategy.start(grid, arrays, config["rounds"], config["timeout"], evaluate_fn=stamp)
    print(f"memory: {held_by(strategy)} {psutil.Process().memory_info().rss}")


def held_by(root):
    """The bytes of all the data that can be reached from an object, short of Flower's Grid."""
    sizes, queue = {}, [root]
    while queue:
        thing = queue.pop()
        if id(thing) not in sizes and not isinstance(thing, Grid | type | types.FunctionType):
            sizes[id(thing)] = sys.getsizeof(thing)
            queue += [thing.base] if isinstance(thing, np.ndarray) else gc.get_referents(thing)
    return sum(sizes.values())
