"""The server, which sees no record."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from flwr_scaffold import Scaffold

from .records import CENTRE, FEATURES, HOSPITALS, SCALE, TERMS

TIMEOUT = 600  # seconds
TOLERANCE = 1e-4  # of each component of the pooled gradient

app = ServerApp()


def pooled_scales(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation over all hospitals, from one query."""
    while len(nodes := list(grid.get_node_ids())) < len(HOSPITALS):
        time.sleep(1)
    queries = [Message(RecordDict(), node, "query") for node in nodes]
    replies = list(grid.send_and_receive(queries, timeout=TIMEOUT))
    errors = [reply.error.reason for reply in replies if reply.has_error()]
    if errors or len(replies) < len(nodes):
        raise RuntimeError(f"Not every hospital answered the query. {' '.join(errors)}")
    summaries = [reply.content["summary"].to_numpy_ndarrays() for reply in replies]
    counts, means, variances = map(np.array, zip(*summaries, strict=True))
    mean = np.average(means, 0, counts[:, 0])
    scale = np.sqrt(np.average(variances + (means - mean) ** 2, 0, counts[:, 0]))
    scale[scale <= 1e-12 * abs(mean)] = 1  # a constant column
    return mean, scale


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    if not (folder := Path(config["output"])).is_absolute():
        raise ValueError("Set output to an absolute path: the checkpoint and the model go there.")
    # The query would show each hospital's own means, which a secure study must not.
    mean, scale = (CENTRE, SCALE) if config["secure"] else pooled_scales(grid)

    def after_round(number: int, metrics: dict[str, float], arrays: ArrayRecord) -> None:
        """Save the model in the columns' own units, and stop once it has converged."""
        (weights,) = arrays.to_numpy_ndarrays()
        slopes = weights[:-1] / scale
        model = dict(zip(TERMS, [*slopes, weights[-1] - slopes @ mean], strict=True))
        (folder / "model.json").write_text(json.dumps(model, indent=2))
        if metrics["scaffold/accepted"] < len(HOSPITALS):
            return  # the mean of the others' gradients is not the pooled one
        gradient = max(abs(metrics[f"train/gradient/{index}"]) for index in range(len(TERMS)))
        with (folder / "rounds.jsonl").open("a") as file:
            print(json.dumps({"round": number, "gradient": gradient, "model": model}), file=file)
        if gradient < TOLERANCE:
            strategy.stop()

    strategy = Scaffold(
        server_momentum="auto",
        secure_aggregation=config["secure"],
        fraction_evaluate=0.0,
        min_available_nodes=len(HOSPITALS),
        bind_nodes=config["authenticated"],
        state_dir=folder / "state",
        on_round=after_round,
    )
    scaling = ConfigRecord({"mean": mean.tolist(), "scale": scale.tolist()})
    strategy.start(grid, ArrayRecord([np.zeros(FEATURES + 1)]), config["rounds"], TIMEOUT, scaling)
