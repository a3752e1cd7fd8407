"""The same problems under Flower's own FedAvg, with no code of ours."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from .federation import Federation, site_of


def fedavg_app(fit, api="message", mods=None):
    """An app around `fit(site, round, arrays)`, which returns named arrays and their examples."""

    def client_fn(context):
        class Plain(NumPyClient):
            def fit(self, parameters, config):
                arrays, examples = fit(site_of(context), config["server-round"], parameters)
                return list(arrays.values()), examples, {}

        return Plain().to_client()

    if api == "numpy-client":
        return ClientApp(client_fn, mods)
    app = ClientApp(mods=mods)

    @app.train()
    def train(message, context):
        number, received = message.content["config"]["server-round"], message.content["arrays"]
        arrays, examples = fit(site_of(context), number, received.to_numpy_ndarrays())
        record = ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})
        metrics = MetricRecord({"num-examples": examples})
        return Message(RecordDict({"arrays": record, "metrics": metrics}), reply_to=message)

    return app


def fedavg(problem, rounds, fraction=1.0, evaluate_fn=None):
    """The final model."""
    initial = ArrayRecord({name: Array(array) for name, array in problem.initial().items()})
    strategy = FedAvg(fraction_train=fraction, fraction_evaluate=0.0)
    federation = Federation(fedavg_app(problem.fit), problem.sites)
    result = strategy.start(federation, initial, rounds, evaluate_fn=evaluate_fn)
    return {name: array.numpy() for name, array in result.arrays.items()}
