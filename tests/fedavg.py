"""The same problems under Flower's own FedAvg, with no code of ours."""

from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from .federation import Federation, site_of


def fedavg_app(problem, api="message"):
    if api == "numpy-client":

        class Plain(NumPyClient):
            def fit(self, parameters, config):
                return parameters, 1, {}

        return ClientApp(lambda context: Plain().to_client())
    app = ClientApp()

    @app.train()
    def train(message, context):
        site, model = site_of(context), problem.model()
        optimizer, loader = problem.optimizer(model), problem.loader(site)
        problem.seed(site, message.content["config"]["server-round"])
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        problem.loop(model, optimizer, loader)
        metrics = MetricRecord({"num-examples": len(loader.dataset)})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    return app


def fedavg(problem, rounds, fraction=1.0, evaluate_fn=None):
    """The final model."""
    initial = ArrayRecord({name: Array(array) for name, array in problem.initial().items()})
    strategy = FedAvg(fraction_train=fraction, fraction_evaluate=0.0)
    federation = Federation(fedavg_app(problem), problem.sites)
    result = strategy.start(federation, initial, rounds, evaluate_fn=evaluate_fn)
    return {name: array.numpy() for name, array in result.arrays.items()}
