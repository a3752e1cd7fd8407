import numpy as np
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp

from flwr_scaffold.serverapp import Scaffold

from .task import DEGREE, pooled_fit

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    best = pooled_fit(config["sites"])

    def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord:
        distance = float(np.linalg.norm(arrays.to_numpy_ndarrays()[0] - best))
        print(f"round {number}: {distance:.1e} from the pooled fit")
        return MetricRecord({"distance": distance})

    strategy = Scaffold(
        controls=config["controls"],
        min_available_nodes=config["sites"],
        fraction_evaluate=0.0,
        state_dir=config["output"] or None,
    )
    strategy.start(
        grid, ArrayRecord([np.zeros(DEGREE + 1)]), config["rounds"], evaluate_fn=evaluate
    )
