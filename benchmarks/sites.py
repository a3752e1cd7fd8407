"""What the benchmarks share: a plain FedAvg site, and a run of it in one process."""

import logging
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import Result

from flwr_scaffold.clientapp import ScaffoldMod, correct_drift
from flwr_scaffold.serverapp import Scaffold
from flwr_scaffold.testing import InProcessGrid


def quiet() -> None:
    """One core, and a log with errors only."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    torch.set_num_threads(1)


@dataclass(kw_only=True)
class Task:
    model: torch.nn.Module  # shared by the sites: every message loads its own weights into it
    sizes: list[int]  # each site's examples
    losses: Callable[[int], Iterable[torch.Tensor]]  # a site's loss at each step of a round
    optimizer: Callable[[Iterable[torch.nn.Parameter]], torch.optim.Optimizer]
    seed: int = 0
    freeze_after: int | None = None  # the last round in which BatchNorm takes statistics

    def loop(self, optimizer: torch.optim.Optimizer, site: int, config: Any) -> None:
        """A site's round, under the config that the strategy sent."""
        server_round, proximal_mu = config["server-round"], config.get("proximal-mu")
        key = f"{self.seed}/{site}/{server_round}"
        torch.default_generator.manual_seed(zlib.crc32(key.encode()))
        # No model here has dropout, so `eval` only stops BatchNorm from using a batch's statistics.
        self.model.train(self.freeze_after is None or server_round <= self.freeze_after)
        received = {weight: weight.detach().clone() for weight in self.model.parameters()}
        for loss in self.losses(site):
            optimizer.zero_grad()
            loss.backward()
            if proximal_mu:  # Flower's FedProx leaves the gradient of its term to the site
                for weight, start in received.items():
                    weight.grad.add_(weight.detach() - start, alpha=proximal_mu)
            optimizer.step()

    def app(self, *mods: Any) -> ClientApp:
        """The FedAvg app, under any mods."""
        app = ClientApp(mods=list(mods))

        @app.train()
        def train(message: Message, context: Context) -> Message:
            site = int(context.node_config["partition-id"])
            self.model.load_state_dict(
                message.content.array_records["arrays"].to_torch_state_dict()
            )
            self.loop(self.optimizer(self.model.parameters()), site, message.content["config"])
            metrics = MetricRecord({"num-examples": self.sizes[site]})
            content = RecordDict(
                {"arrays": ArrayRecord(self.model.state_dict()), "metrics": metrics}
            )
            return Message(content, reply_to=message)

        return app

    def app_with_init(self) -> ClientApp:
        """The same under `correct_drift`, whose first control follows the strategy's `init`."""
        app = ClientApp()

        @app.train()
        def train(message: Message, context: Context) -> Message:
            site = int(context.node_config["partition-id"])
            optimizer = self.optimizer(self.model.parameters())
            with correct_drift(message, context, self.model, optimizer, anchors="off") as local:
                self.loop(optimizer, site, message.content["config"])
            return local.reply(self.sizes[site])

        return app

    def run(
        self,
        rounds: int,
        after_round: Callable[[int, ArrayRecord], bool | None] = lambda *_: None,
        grid: InProcessGrid | None = None,
        timeout: float = 3600,
        **options: Any,
    ) -> Result:
        """Train under the mod, unless `options` names an `init`. `after_round` may end the run."""
        if not grid:
            mod = ScaffoldMod(anchors="off", secure_aggregation="secure_aggregation" in options)
            app = self.app_with_init() if "init" in options else self.app(mod)
            grid = InProcessGrid(app, len(self.sizes))
        strategy = Scaffold(fraction_evaluate=0.0, seed=self.seed, **options)

        def evaluate(number: int, arrays: ArrayRecord) -> None:
            if after_round(number, arrays):
                strategy.stop()

        initial = ArrayRecord(self.model.state_dict())
        return strategy.start(grid, initial, rounds, timeout, evaluate_fn=evaluate)


class RunningAverage:
    """The average of a strategy's models that `average=True` takes, for Flower's strategies."""

    def __init__(self) -> None:
        self._weights: dict[str, torch.Tensor] = {}

    def add(self, number: int, arrays: ArrayRecord) -> None:
        share = 9 / (max(number, 1) + 8)
        for name, tensor in arrays.to_torch_state_dict().items():
            latest = tensor.float()
            self._weights[name] = self._weights.get(name, latest).lerp(latest, share)

    @property
    def arrays(self) -> ArrayRecord:
        return ArrayRecord(self._weights)


def traffic(result: Result) -> list[float]:
    """Each round's bytes, down and up."""
    rounds: Any = result.train_metrics_clientapp.values()
    return [row["scaffold/bytes-sent"] + row["scaffold/bytes-received"] for row in rounds]


def quadratics(
    curvatures: Iterable[float], slopes: Iterable[float], start: float, steps: int, **sgd: Any
) -> Task:
    """f_i = h_i·x²/2 + b_i·x, with exact gradients."""
    model, terms = torch.nn.Module(), list(zip(curvatures, slopes, strict=True))
    x = model.x = torch.nn.Parameter(torch.tensor([start], dtype=torch.float64))
    return Task(
        model=model,
        sizes=[1] * len(terms),
        losses=lambda i: ((terms[i][0] * x**2 / 2 + terms[i][1] * x).sum() for _ in range(steps)),
        optimizer=lambda parameters: torch.optim.SGD(parameters, **sgd),
    )
