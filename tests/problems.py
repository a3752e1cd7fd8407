"""Small problems with known answers, and ClientApps of both APIs for them."""

import itertools
import zlib
from dataclasses import dataclass, field

import numpy as np
import torch
from flwr.app import Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from flwr_scaffold import ScaffoldClient
from flwr_scaffold.clientapp import ScaffoldMod, correct_drift, correct_gradients

from .fedavg import fedavg_app
from .federation import Federation, site_of


def arrays_of(model):
    return {name: each.detach().numpy().copy() for name, each in model.state_dict().items()}


@dataclass(kw_only=True)
class Problem:
    """Subclasses give `sites`, `model()`, `loader(site)` and `loss`."""

    steps: int = 10
    rate: float = 0.02
    sgd: dict = field(default_factory=dict)

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.rate, **self.sgd)

    def initial(self):
        return arrays_of(self.model())

    def seed(self, site, number):
        torch.default_generator.manual_seed(zlib.crc32(f"{site}/{number}".encode()))

    def loop(self, model, optimizer, loader):
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for inputs, targets in itertools.islice(batches, self.steps):
            optimizer.zero_grad()
            self.loss(model(inputs), targets).backward()
            optimizer.step()

    def client(self, context, **options):
        problem, site, model = self, site_of(context), self.model()

        class Seeded(ScaffoldClient):
            def train_loop(self, config):
                problem.seed(site, config["server-round"])
                return super().train_loop(config)

        optimizer = self.optimizer(model)
        return Seeded(
            context, model, self.loader(site), self.loss, optimizer, steps=self.steps, **options
        )

    def fit(self, site, number, arrays):
        """A plain FedAvg site's round."""
        model, loader = self.model(), self.loader(site)
        self.seed(site, number)
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))
        self.loop(model, self.optimizer(model), loader)
        return arrays_of(model), len(loader.dataset)

    def modded(self, api, sites=None, **options):
        app = fedavg_app(self.fit, api, [ScaffoldMod(**options)])
        return Federation(app, self.sites if sites is None else sites)

    def app(self, api, mods=None, **options):
        if api == "numpy-client":
            return ClientApp(lambda context: self.client(context, **options).to_client(), mods)
        app = ClientApp(mods=mods)

        @app.train()
        def train(message, context):
            site, model = site_of(context), self.model()
            optimizer, loader = self.optimizer(model), self.loader(site)
            self.seed(site, message.content["config"]["server-round"])
            with correct_drift(message, context, model, optimizer, **options) as local:
                self.loop(model, optimizer, loader)
            return local.reply(num_examples=len(loader.dataset))

        @app.evaluate()
        def evaluate(message, context):
            model, (inputs, targets) = self.model(), self.loader(site_of(context)).dataset[:]
            model.load_state_dict(message.content["arrays"].to_torch_state_dict())
            loss = self.loss(model.eval()(inputs), targets).item()
            metrics = MetricRecord({"loss": loss, "num-examples": len(inputs)})
            return Message(RecordDict({"metrics": metrics}), reply_to=message)

        return app

    def federation(self, api, sites=None, **options):
        return Federation(self.app(api, **options), self.sites if sites is None else sites)


class Point(nn.Module):
    """The model is x itself."""

    def __init__(self, size=1, dtype=torch.float64, value=0.0):
        super().__init__()
        self.x = nn.Parameter(torch.full((size,), value, dtype=dtype))

    def forward(self, inputs):
        return inputs, self.x


@dataclass(kw_only=True)
class Quadratic(Problem):
    """f_i = h_i (x − a_i)² / 2. The defaults are problem Q."""

    curvatures: tuple = (1, 2, 4, 8)
    centres: tuple = (-3, 1, 2, 5)
    examples: list = field(default_factory=lambda: [1, 1, 1, 1])
    sites: int = 4

    def model(self):
        return Point()

    def loader(self, site):
        index = site if isinstance(site, int) else zlib.crc32(site.encode()) % 4
        rows = torch.tensor([[self.curvatures[index], self.centres[index]]] * self.examples[index])
        return DataLoader(TensorDataset(*rows.double().T), batch_size=len(rows))

    @staticmethod
    def loss(outputs, centres):
        curvatures, x = outputs
        return (curvatures * (x - centres) ** 2).mean() / 2

    def fit_by_hand(self, site, number, arrays):
        """A site without torch."""
        (x,) = arrays
        for _ in range(self.steps):
            (gradient,) = correct_gradients([self.curvatures[site] * (x - self.centres[site])])
            x = x - self.rate * gradient
        return {"x": x}, self.examples[site]

    def in_numpy(self, api, sites=None, **options):
        app = fedavg_app(self.fit_by_hand, api, [ScaffoldMod(**options)])
        return Federation(app, self.sites if sites is None else sites)

    def optimum(self, sites=None, weighting="examples"):
        sites = list(range(self.sites) if sites is None else sites)
        weights = np.array(self.examples)[sites] if weighting == "examples" else 1
        pulls = weights * np.array(self.curvatures)[sites]
        return (pulls * np.array(self.centres)[sites]).sum() / pulls.sum()


@dataclass(kw_only=True)
class Slope(Problem):
    """f_i = ⟨g_i, x⟩, whose gradient is g_i = (i + 1)·(1, −2) everywhere."""

    sites: int = 3
    batch_size: int = 2
    dtype: torch.dtype = torch.float64

    def model(self):
        return Point(2, self.dtype)

    @staticmethod
    def gradient(site):
        return (site + 1) * np.array([1.0, -2.0])

    def loader(self, site):
        rows = torch.tensor(self.gradient(site), dtype=self.dtype).repeat(7, 1)
        return DataLoader(TensorDataset(rows, rows), self.batch_size)

    @staticmethod
    def loss(outputs, _):
        slopes, x = outputs
        return (slopes * x).sum(1).mean()


@dataclass(kw_only=True)
class Regression(Problem):
    """Least squares in float64, on data that differs from site to site in law and in amount."""

    sites: int = 6
    steps: int = 12  # whole passes for every site, so both APIs' warm starts are exact
    shuffle: bool = False
    batch_size: int = 4

    def model(self):
        model = nn.Linear(3, 1, dtype=torch.float64)
        nn.init.constant_(model.weight, 0.5), nn.init.constant_(model.bias, -0.5)
        return model

    def data(self, site):
        random = np.random.default_rng(site)
        inputs = random.normal(site % 3 - 1, 1, (4 * (1 + site % 4), 3))
        return inputs, inputs @ random.normal(size=(3, 1)) + random.normal(size=(len(inputs), 1))

    def loader(self, site):
        data = TensorDataset(*map(torch.tensor, self.data(site)))
        return DataLoader(data, self.batch_size, shuffle=self.shuffle)

    loss = staticmethod(nn.functional.mse_loss)

    def gradient(self, site, x, step=None):
        """By hand: on the batch of one unshuffled step, or on all the site's data."""
        inputs, targets = self.data(site)
        inputs = np.c_[inputs, np.ones(len(inputs))]
        if step is not None:
            rows = (step * self.batch_size + np.arange(self.batch_size)) % len(inputs)
            inputs, targets = inputs[rows], targets[rows]
        return 2 * inputs.T @ (inputs @ x - targets[:, 0]) / len(inputs)


@dataclass(kw_only=True)
class Network(Regression):
    """In float32, where the order of a sum shows, and with buffers and a frozen parameter."""

    shuffle: bool = True

    def model(self):
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
        model[0].bias.requires_grad_(False)
        return model

    def data(self, site):
        return tuple(map(np.float32, super().data(site)))


def flat(arrays):
    """A Regression's weight and bias as one vector."""
    return np.r_[arrays["weight"].ravel(), arrays["bias"]]


def evaluating(api):
    """Problem Q under the mod. Each site evaluates to its distance from its own centre."""
    problem = Quadratic()

    def distance(context, arrays):
        return abs(arrays[0].item() - problem.centres[site_of(context)])

    def client_fn(context):
        class Site(NumPyClient):
            def fit(self, parameters, config):
                return [problem.fit_by_hand(site_of(context), 0, parameters)[0]["x"]], 1, {}

            def evaluate(self, parameters, config):
                return distance(context, parameters), 1, {}

        return Site().to_client()

    if api == "numpy-client":
        return Federation(ClientApp(client_fn, [ScaffoldMod()]), 4)
    app = fedavg_app(problem.fit_by_hand, mods=[ScaffoldMod()])

    @app.evaluate()
    def evaluate(message, context):
        loss = distance(context, message.content["arrays"].to_numpy_ndarrays())
        metrics = MetricRecord({"loss": loss, "pair": [1, 2], "num-examples": 1})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return Federation(app, 4)
