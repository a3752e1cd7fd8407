"""Every kind of site, on quadratic losses. Each counts its rounds in its own state."""

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from flwr_scaffold import ScaffoldClient
from flwr_scaffold.clientapp import ScaffoldMod, correct_drift, correct_gradients

from .federation import site_of
from .oracle import Trained

KINDS = {
    "message": ["numpy", "torch", "correct_drift"],
    "numpy-client": ["numpy", "torch", "ScaffoldClient"],
}
STEPS, RATE = 4, 0.1


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


class Sites:
    """f_i = h_i‖x − a_i‖² / 2. After a handler has trained, `trained` says what it did."""

    def __init__(self, random, count, shapes):
        self.shapes, size = shapes, sum(map(np.prod, shapes))
        self.curvatures = random.uniform(1, 2.5, count)
        self.centres = random.normal(3, 1, (count, size))
        self.examples = random.choice([1, 2, 3, 20], count, p=[0.4, 0.3, 0.2, 0.1]).tolist()
        self.without_rows, self.trained = set(), {}

    def initial(self):
        return {f"p{place}": np.zeros(shape) for place, shape in enumerate(self.shapes)}

    def split(self, vector):
        pieces = np.split(vector, np.cumsum(list(map(np.prod, self.shapes)))[:-1])
        return [piece.reshape(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def model(self, arrays):
        model = torch.nn.Module()
        for name, array in zip(self.initial(), arrays, strict=True):
            model.register_parameter(name, torch.nn.Parameter(torch.tensor(array)))
        return model, torch.optim.SGD(model.parameters(), RATE)

    def descend(self, context, read, step, count):
        """`read()` gives the arrays and `step(gradients)` moves them. `count` is the new one."""
        site, draws = site_of(context), []
        if site in self.without_rows:
            return
        for _ in range(STEPS):
            draws.append(self.curvatures[site] * (flat(read()) - self.centres[site]))
            step(self.split(draws[-1].copy()))
        if count:
            context.state["own"] = ConfigRecord({"rounds": count})
        self.trained[site] = Trained(0, np.mean(draws, 0), self.examples[site], count)

    def in_torch(self, context, model, optimizer, count):
        def read():
            return [parameter.detach().numpy() for parameter in model.parameters()]

        def step(gradients):
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = torch.from_numpy(gradient)
            optimizer.step()

        self.descend(context, read, step, count)
        return read()

    def fit(self, kind, context, arrays):
        if kind == "torch":
            return self.in_torch(context, *self.model(arrays), next_count(context))

        def step(gradients):
            pairs = zip(arrays, correct_gradients(gradients), strict=True)
            arrays[:] = [array - RATE * gradient for array, gradient in pairs]

        self.descend(context, lambda: arrays, step, next_count(context))
        return arrays

    def loss(self, context, arrays):
        return float(np.square(flat(arrays) - self.centres[site_of(context)]).sum())

    def app(self, api, kind, **options):
        return (self.message_app if api == "message" else self.legacy_app)(kind, options)

    def message_app(self, kind, options):
        app = ClientApp(mods=[] if kind == "correct_drift" else [ScaffoldMod(**options)])

        @app.train()
        def train(message, context):
            examples = self.examples[site_of(context)]
            if kind == "correct_drift":
                count, (model, sgd) = next_count(context), self.model(self.initial().values())
                with correct_drift(message, context, model, sgd, **options) as local:
                    self.in_torch(context, model, sgd, None if local.enrolling else count)
                return local.reply(examples)
            arrays = self.fit(kind, context, message.content["arrays"].to_numpy_ndarrays())
            record = ArrayRecord(dict(zip(self.initial(), map(Array, arrays), strict=True)))
            content = {"arrays": record, "metrics": MetricRecord({"num-examples": examples})}
            return Message(RecordDict(content), reply_to=message)

        @app.evaluate()
        def evaluate(message, context):
            loss = self.loss(context, message.content["arrays"].to_numpy_ndarrays())
            metrics = MetricRecord({"loss": loss, "num-examples": 1})
            return Message(RecordDict({"metrics": metrics}), reply_to=message)

        return app

    def legacy_app(self, kind, options):
        sites = self

        def client_fn(context):
            count, examples = next_count(context), self.examples[site_of(context)]

            class Plain(NumPyClient):
                def fit(self, parameters, config):
                    return sites.fit(kind, context, list(parameters)), examples, {}

                def evaluate(self, parameters, config):
                    return sites.loss(context, parameters), 1, {}

            class Ready(ScaffoldClient):
                evaluate = Plain.evaluate

                def train_loop(self, config):
                    sites.in_torch(context, model, sgd, None if self.enrolling else count)

            if kind != "ScaffoldClient":
                return Plain().to_client()
            model, sgd = self.model(self.initial().values())
            return Ready(
                context, model, [], None, sgd, num_examples=examples, **options
            ).to_client()

        return ClientApp(client_fn, [] if kind == "ScaffoldClient" else [ScaffoldMod(**options)])


def next_count(context):
    return context.state.get("own", {"rounds": 0})["rounds"] + 1
