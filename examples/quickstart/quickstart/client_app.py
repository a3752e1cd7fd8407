from itertools import chain, islice, repeat

import torch
from flwr.app import Context
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from torch.nn.functional import cross_entropy

from flwr_scaffold import ScaffoldClient

from .task import get_weights, load_site, make_model, set_weights

STEPS = 20


def client_fn(context: Context):
    config, sites = context.run_config, context.run_config["sites"]
    if context.node_config["num-partitions"] != sites:
        raise ValueError(
            f"Run with --federation-config 'num-supernodes={sites}', one for each site."
        )
    loader = load_site(context.node_config["partition-id"], sites, config["skew"], config["seed"])
    model = make_model(config["seed"])
    optimizer = torch.optim.SGD(model.parameters(), lr=config["learning-rate"])
    if config["strategy"] == "fedavg":
        return FedAvgClient(model, loader, optimizer).to_client()
    return ScaffoldClient(context, model, loader, cross_entropy, optimizer, steps=STEPS).to_client()


class FedAvgClient(NumPyClient):
    """Only here for the comparison."""

    def __init__(self, model, loader, optimizer):
        self.model, self.loader, self.optimizer = model, loader, optimizer

    def fit(self, parameters, config):
        set_weights(self.model, parameters)
        for images, labels in islice(chain.from_iterable(repeat(self.loader)), STEPS):
            self.optimizer.zero_grad()
            cross_entropy(self.model(images), labels).backward()
            self.optimizer.step()
        return get_weights(self.model), len(self.loader.dataset), {}


app = ClientApp(client_fn)
