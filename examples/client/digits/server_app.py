"""A server for Flower's NumPyClient API, which scores each round's model on the test set."""

import json
from pathlib import Path

from flwr.app import Context
from flwr.common import Metrics, NDArrays, ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from flwr_scaffold import ScaffoldStrategy

from .task import get_weights, load_data, make_model, set_weights


def server_fn(context: Context) -> ServerAppComponents:
    config = context.run_config
    model, accuracies = make_model(config["seed"]), []
    images, labels = load_data(config["seed"])[1].tensors

    def evaluate(server_round: int, weights: NDArrays, _: object) -> tuple[float, Metrics]:
        set_weights(model, weights)
        outputs = model(images)
        accuracies.append((outputs.argmax(1) == labels).float().mean().item())
        print(f"round {server_round}/{config['rounds']}: accuracy {accuracies[-1]:.1%}")
        if config["output"] and server_round == config["rounds"]:
            folder = Path(config["output"])
            folder.mkdir(parents=True, exist_ok=True)
            save_file(model.state_dict(), folder / "model.safetensors")
            (folder / "accuracy.json").write_text(json.dumps(accuracies))
        return cross_entropy(outputs, labels).item(), {"accuracy": accuracies[-1]}

    if config["strategy"] not in ("scaffold", "fedavg"):
        raise ValueError(f'strategy must be "scaffold" or "fedavg", not {config["strategy"]!r}.')
    strategy = ScaffoldStrategy(
        initial_parameters=ndarrays_to_parameters(get_weights(model)),
        controls=config["strategy"] == "scaffold",  # without them it is FedAvg, on the same cohorts
        fraction_fit=config["sites-per-round"] / config["sites"],
        fraction_evaluate=0.0,
        evaluate_fn=evaluate,
        seed=config["seed"],
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(config["rounds"]))


app = ServerApp(server_fn=server_fn)
